//! A compiled kernel as it is stored. docs/cache.md gives the format.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::Id;
use crate::{compiler::Resources, template::Value};

const MAGIC: &[u8; 8] = b"WSKERNEL";
const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Description {
    pub id: Id,
    pub kernel: String,
    pub parameters: IndexMap<String, Value>,
    pub target: String,
    pub compiler: String,
    pub compiler_fingerprint: String,
    /// The oldest driver that loads it, as 1000 major + 10 minor.
    pub min_driver: u32,
    pub dynamic_shared_bytes: u32,
    pub resources: Resources,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Entry {
    pub description: Description,
    pub binary: Vec<u8>,
}

impl Entry {
    pub fn encode(&self) -> Vec<u8> {
        let description = serde_json::json!(self.description).to_string();
        let length = (description.len() as u32).to_le_bytes();
        let body = [&length, description.as_bytes(), &self.binary].concat();
        [MAGIC, &VERSION.to_le_bytes()[..], blake3::hash(&body).as_bytes(), &body].concat()
    }

    /// The entry, or what is wrong with the bytes.
    pub fn decode(bytes: &[u8]) -> Result<Self, &'static str> {
        const SHORT: &str = "it is cut short";
        let rest = bytes.strip_prefix(MAGIC).ok_or("it is not a kernel entry")?;
        let (version, rest) = rest.split_first_chunk().ok_or(SHORT)?;
        if u32::from_le_bytes(*version) != VERSION {
            return Err("it has another format version");
        }
        let (checksum, body) = rest.split_first_chunk::<32>().ok_or(SHORT)?;
        if blake3::hash(body) != *checksum {
            return Err("its checksum is wrong");
        }
        let (length, rest) = body.split_first_chunk().ok_or(SHORT)?;
        let (description, binary) =
            rest.split_at_checked(u32::from_le_bytes(*length) as usize).ok_or(SHORT)?;
        let description =
            serde_json::from_slice(description).map_err(|_| "its description is malformed")?;
        Ok(Self { description, binary: binary.to_vec() })
    }
}
