//! A compiled kernel as it is stored. docs/formats.md gives the format.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::{Id, id::is_hexadecimal};
use crate::{
    compiler::Resources,
    template::{Value, is_identifier},
};

const MAGIC: &[u8; 8] = b"WSKERNEL";
const VERSION: u32 = 1;
/// Where the checksummed part starts.
const BODY: usize = 44;
/// Some thousand times a GEMM's.
pub(super) const MAX_BYTES: usize = 64 << 20;
/// Holds the description of any built-in variant.
pub(super) const HEAD_BYTES: usize = 2048;
const SHORT: &str = "it is cut short";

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

impl Description {
    /// The `compiler` of an entry that holds a choice of parameters, and no code.
    pub const AUTOTUNER: &str = "autotuner";

    /// From the first bytes of an entry, whose checksum is therefore not checked.
    pub(super) fn peek(head: &[u8]) -> Option<Self> {
        Some(Self::split(head.get(BODY..)?).ok()?.0)
    }

    /// The description, and the binary after it.
    fn split(body: &[u8]) -> Result<(Self, &[u8]), &'static str> {
        let (length, rest) = body.split_first_chunk().ok_or(SHORT)?;
        let (json, binary) =
            rest.split_at_checked(u32::from_le_bytes(*length) as usize).ok_or(SHORT)?;
        let description = serde_json::from_slice(json).ok().filter(Self::is_harmless);
        Ok((description.ok_or("its description is malformed")?, binary))
    }

    /// Whoever made the entry chose these texts, which go into file names and onto terminals.
    fn is_harmless(&self) -> bool {
        let words = self.parameters.values().filter_map(|value| match value {
            Value::Word(word) => Some(word.as_ref()),
            _ => None,
        });
        let names = self.parameters.keys().chain([&self.kernel, &self.target]);
        let is_printable = |text: &String| !text.contains(char::is_control);
        (1..=64).contains(&self.compiler_fingerprint.len())
            && is_hexadecimal(&self.compiler_fingerprint)
            && names.map(String::as_str).chain(words).all(is_identifier)
            && self.warnings.iter().chain([&self.compiler]).all(is_printable)
    }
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
        let rest = bytes.strip_prefix(MAGIC).ok_or("it is not a kernel entry")?;
        let (version, rest) = rest.split_first_chunk().ok_or(SHORT)?;
        if u32::from_le_bytes(*version) != VERSION {
            return Err("it has another format version");
        }
        let (checksum, body) = rest.split_first_chunk::<32>().ok_or(SHORT)?;
        if blake3::hash(body) != *checksum {
            return Err("its checksum is wrong");
        }
        let (description, binary) = Description::split(body)?;
        Ok(Self { description, binary: binary.to_vec() })
    }
}
