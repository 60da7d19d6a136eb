//! What a compiled kernel uses, read from the assembler's report.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Resources {
    /// For each thread at launch.
    pub registers: u32,
    /// Stored plus loaded.
    pub spill_bytes: u32,
    pub stack_bytes: u32,
    pub static_shared_bytes: u32,
}

impl Resources {
    /// `None` if the log does not report on `kernel`, which means that it was not compiled.
    pub(super) fn parse(log: &str, kernel: &str) -> Option<Self> {
        let (_, report) = log.split_once(&format!("Compiling entry function '{kernel}'"))?;
        let report = report.split("Compiling entry function").next()?;
        let before = |label| {
            let number = report.split_once(label)?.0.split_whitespace().next_back()?;
            number.parse::<u32>().ok()
        };
        Some(Self {
            registers: before(" registers")?,
            spill_bytes: before(" bytes spill stores")? + before(" bytes spill loads")?,
            stack_bytes: before(" bytes stack frame")?,
            static_shared_bytes: before(" bytes smem").unwrap_or(0),
        })
    }
}

/// The lines of a successful compile's log that an author should see.
pub(super) fn warnings(log: &str) -> Vec<String> {
    let matters = |line: &&str| line.contains("warning") || line.contains("Performance Loss");
    log.lines().filter(matters).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOG: &str = "ptxas info    : Compiling entry function 'other' for 'sm_90a'
    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 8 registers
ptxas info    : Compiling entry function 'sort' for 'sm_90a'
    16 bytes stack frame, 12 bytes spill stores, 20 bytes spill loads
ptxas info    : Used 40 registers, used 1 barriers, 11268 bytes smem";

    #[test]
    fn each_kernel_gets_its_own_figures() {
        let expected = Resources {
            registers: 40,
            spill_bytes: 32,
            stack_bytes: 16,
            static_shared_bytes: 11268,
        };
        assert_eq!(Resources::parse(LOG, "sort"), Some(expected));
        assert_eq!(
            Resources::parse(LOG, "other"),
            Some(Resources { registers: 8, ..Default::default() })
        );
        assert_eq!(Resources::parse(LOG, "missing"), None);
    }
}
