//! The line of a user's source that an instruction came from.

use std::{cell::RefCell, iter, slice};

use inkwell::llvm_sys::{debuginfo::*, prelude::*};

/// An instruction that was inlined from these counts as at the line that called it.
const BUILT_IN: [&str; 2] = ["include/", "language/"];

/// As "file, line N", numbered from 1.
#[derive(Default)]
pub struct Lines(pub RefCell<Vec<String>>);

impl Lines {
    /// Its number, or 0 if it has none.
    ///
    /// # Safety
    /// `instruction` belongs to a live module.
    pub unsafe fn of(&self, instruction: LLVMValueRef) -> u64 {
        let present = |it: LLVMMetadataRef| (!it.is_null()).then_some(it);
        // SAFETY: each handle comes from the one before and is not null, and LLVM gives a name's length.
        let own = unsafe {
            let innermost = present(LLVMInstructionGetDebugLoc(instruction));
            iter::successors(innermost, |&it| present(LLVMDILocationGetInlinedAt(it))).find_map(
                |place| {
                    let (file, mut length) =
                        (present(LLVMDIScopeGetFile(LLVMDILocationGetScope(place)))?, 0);
                    let start = LLVMDIFileGetFilename(file, &mut length);
                    let path = String::from_utf8_lossy(slice::from_raw_parts(
                        start.cast(),
                        length as usize,
                    ));
                    // hipRTC has the files in a temporary folder, under input/ or include/.
                    let name = path.split_once("comgr-").and_then(|it| it.1.splitn(3, '/').nth(2));
                    let (name, line) = (
                        name.unwrap_or(&path).trim_start_matches("./"),
                        LLVMDILocationGetLine(place),
                    );
                    (line > 0 && !BUILT_IN.iter().any(|it| name.starts_with(it)))
                        .then(|| format!("{name}, line {line}"))
                },
            )
        };
        let Some(own) = own else { return 0 };
        let mut all = self.0.borrow_mut();
        let known = all.iter().rposition(|it| *it == own);
        1 + known.unwrap_or_else(|| {
            all.push(own);
            all.len() - 1
        }) as u64
    }
}
