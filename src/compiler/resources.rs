//! What a compiled kernel uses, read from the assembler's report or the code object.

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

    /// The same from an AMD code object, whose notes hold each kernel's figures as MessagePack
    /// pairs in alphabetical order.
    pub(super) fn of_code_object(code: &[u8], kernel: &str) -> Option<Self> {
        let find = |bytes: &[u8], text: &str| {
            bytes.windows(text.len()).position(|window| window == text.as_bytes())
        };
        let notes = &code[find(code, "amdhsa.kernels")?..];
        let mut maps = std::iter::successors(find(notes, ".agpr_count"), |&at| {
            Some(at + 1 + find(&notes[at + 1..], ".agpr_count")?)
        });
        let is_wanted = |map: &&[u8]| {
            let name = find(map, ".symbol").map(|at| &map[at + ".symbol".len()..]);
            // A string's length takes one byte, or two from 32 characters on.
            name.is_some_and(|name| {
                [1, 2].iter().any(|&skip| {
                    name.get(skip..)
                        .is_some_and(|name| name.starts_with(format!("{kernel}.kd").as_bytes()))
                })
            })
        };
        let map = maps.by_ref().map(|at| &notes[at..]).find(is_wanted)?;
        let number = |key: &str| match map[find(map, key)? + key.len()..] {
            [small @ ..0x80, ..] | [0xcc, small, ..] => Some(u32::from(small)),
            [0xcd, high, low, ..] => Some(u16::from_be_bytes([high, low]).into()),
            [0xce, a, b, c, d, ..] => Some(u32::from_be_bytes([a, b, c, d])),
            _ => None,
        };
        let stack_bytes = number(".private_segment_fixed_size")?;
        Some(Self {
            registers: number(".vgpr_count")?,
            // Without a stack, what is counted as spilled has only moved to accumulator registers.
            spill_bytes: if stack_bytes == 0 { 0 } else { 4 * number(".vgpr_spill_count")? },
            stack_bytes,
            static_shared_bytes: number(".group_segment_fixed_size")?,
        })
    }
}

/// What the pipelines of a kernel of format 2 need. Each leaves a symbol whose name has its bytes,
/// as only C++ knows them and NVRTC 12 allows no more than 48 KiB to be declared.
pub(crate) fn dynamic_shared_bytes(binary: &[u8]) -> u32 {
    const MARK: &[u8] = b"ws_dynamic_sharedILi";
    let marks = binary.windows(MARK.len()).enumerate().filter(|(_, window)| *window == MARK);
    let bytes = |(at, _)| {
        let digits = binary[at + MARK.len()..].split(|byte| !byte.is_ascii_digit()).next()?;
        str::from_utf8(digits).ok()?.parse().ok()
    };
    marks.filter_map(bytes).max().unwrap_or(0)
}

/// The lines of a successful compile's log that an author should see.
pub(super) fn warnings(log: &str) -> Vec<String> {
    let matters = |line: &&str| {
        (line.contains("warning") && !line.starts_with("Remark"))
            || line.contains("Performance Loss")
    };
    log.lines().filter(matters).map(|line| line.replace(char::is_control, " ")).collect()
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
