//! A variant's identity: a hash of what it is made from.

use std::fmt;

use crate::{
    platform::{Output, Platform},
    template::Source,
};

/// No path, time, order of building or compiler enters it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Id(String);

impl Id {
    /// `kernel` and `shared_bytes` are hashed because an entry hands them to the driver.
    pub fn of(
        source: &Source,
        kernel: &str,
        shared_bytes: u32,
        options: &[&str],
        platform: Platform,
    ) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("warpsmith variant id, version 1");
        // Lengths and counts keep one field from passing for the start of the next.
        let mut section = |fields: &[&str]| {
            hasher.update(&(fields.len() as u64).to_le_bytes());
            for field in fields {
                hasher.update(&(field.len() as u64).to_le_bytes()).update(field.as_bytes());
            }
        };
        let output = if platform.output == Output::Bitcode { "bitcode" } else { "machine code" };
        section(&[output, platform.target.name(), kernel, &shared_bytes.to_string()]);
        section(options);
        section(&[&source.text]);
        for (name, text) in &source.headers {
            section(&[name, text]);
        }
        Self(hasher.finalize().to_hex().to_string())
    }

    /// An id becomes a file's name, so no other text may pass for one.
    pub fn parse(text: &str) -> Option<Self> {
        (text.len() == 64 && is_hexadecimal(text)).then(|| Self(text.into()))
    }

    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(blake3::Hash::from_bytes(bytes).to_hex().to_string())
    }

    pub fn to_bytes(&self) -> [u8; 32] {
        blake3::Hash::from_hex(&self.0).map_or([0; 32], Into::into)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

pub(super) fn is_hexadecimal(text: &str) -> bool {
    text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

impl TryFrom<String> for Id {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(&text).ok_or("an id is 64 hexadecimal digits in lower case")
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
