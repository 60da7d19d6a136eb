//! What a compiler must make for a device to load it.

use serde::{Deserialize, Serialize};

use crate::Target;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Output {
    MachineCode,
    Bitcode,
}

/// Where code must run.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Platform {
    pub target: Target,
    pub output: Output,
    /// The CUDA driver's version, if there is one that the code has to suit.
    pub driver: Option<u32>,
}

impl Platform {
    pub fn loads(&self, min_driver: u32) -> bool {
        self.driver.is_none_or(|driver| driver >= min_driver)
    }
}
