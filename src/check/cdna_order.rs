//! Follows every path of a CDNA kernel's machine code, for what orders memory between running kernels.

use std::collections::{BTreeSet, HashMap, HashSet};

pub(super) struct Instruction<'c> {
    pub text: &'c str,
    /// The indices of those that can come next.
    pub next: Vec<usize>,
}

impl Instruction<'_> {
    pub fn is(&self, name: &str) -> bool {
        self.text.starts_with(name)
    }

    fn writes_memory(&self) -> bool {
        let is_vector = ["global_", "flat_", "buffer_"].iter().any(|kind| self.is(kind));
        is_vector && ["_store_", "_atomic_"].iter().any(|it| self.text.contains(it))
    }
}

/// From llvm-objdump's lines, such as `s_cbranch_execz 12  // 000000001A34: BF88000C`.
pub(super) fn parse(code: &str) -> Vec<Instruction<'_>> {
    let lines = Vec::from_iter(code.lines().filter_map(|line| {
        let (text, comment) = line.split_once("//")?;
        Some((text.trim(), i64::from_str_radix(comment.split(':').next()?.trim(), 16).ok()?))
    }));
    let at: HashMap<_, _> = lines.iter().enumerate().map(|(index, it)| (it.1, index)).collect();
    let instruction = |(index, &(text, address)): (usize, &(_, i64))| {
        let (name, operand) = str::split_once(text, ' ').unwrap_or((text, ""));
        assert!(name != "s_setpc_b64", "an indirect branch cannot be followed");
        let goes_on = !matches!(name, "s_branch" | "s_endpgm") && index + 1 < lines.len();
        // The operand counts words from the next instruction, in 16 bits with a sign.
        let target = || at[&(address + 4 + 4 * i64::from(operand.parse::<u16>().unwrap() as i16))];
        let next =
            goes_on.then_some(index + 1).into_iter().chain(name.contains("branch").then(target));
        Instruction { text, next: next.collect() }
    };
    lines.iter().enumerate().map(instruction).collect()
}

/// What one path of a wave has left unfinished.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Pending {
    stores: bool,
    /// At its last barrier, where another wave may since have released for the block.
    stores_at_barrier: bool,
    write_back: bool,
    /// The index of an invalidation since its last barrier.
    invalidation: Option<usize>,
}

const EARLY_FLAG: &str = "a flag can be raised before the cache has been written back";
const EARLY_RELEASE: &str =
    "a release can follow a barrier that a wave passed with stores in flight";
const POLLED_INVALIDATION: &str = "a loop without a barrier invalidates the cache";

pub(crate) fn flaws(code: &str) -> BTreeSet<&'static str> {
    let (code, mut flaws) = (parse(code), BTreeSet::new());
    let (mut seen, mut open) = (HashSet::new(), vec![(0, Pending::default())]);
    while let Some((index, mut pending)) = open.pop() {
        if !seen.insert((index, pending)) {
            continue;
        }
        let it = &code[index];
        if it.is("s_waitcnt") && it.text.contains("vmcnt(0)") {
            (pending.stores, pending.write_back) = (false, false);
        } else if it.is("s_barrier") {
            (pending.stores_at_barrier, pending.invalidation) = (pending.stores, None);
        } else if it.is("buffer_wbl2") {
            flaws.extend(pending.stores_at_barrier.then_some(EARLY_RELEASE));
            pending.write_back = true;
        } else if it.is("buffer_inv") {
            flaws.extend((pending.invalidation == Some(index)).then_some(POLLED_INVALIDATION));
            pending.invalidation = Some(index);
        } else if it.writes_memory() {
            flaws.extend(pending.write_back.then_some(EARLY_FLAG));
            pending.stores = true;
        }
        open.extend(it.next.iter().map(|&next| (next, pending)));
    }
    flaws
}

#[test]
fn each_flaw_is_found_on_whichever_path_has_it() {
    let (store, wait) = ("global_store_dword v0, v1, s[0:1]", "s_waitcnt vmcnt(0)");
    let (skip, back) = ("s_cbranch_execz 1", "s_cbranch_vccz 65534");
    for (program, expected) in [
        (&[store, wait, "s_barrier", "buffer_wbl2", wait, store, "buffer_inv"][..], None),
        (&["buffer_wbl2", "s_waitcnt lgkmcnt(0)", store], Some(EARLY_FLAG)),
        (&["buffer_wbl2", skip, wait, store], Some(EARLY_FLAG)),
        (&[store, skip, wait, "s_barrier", wait, "buffer_wbl2"], Some(EARLY_RELEASE)),
        (&["buffer_inv", back], Some(POLLED_INVALIDATION)),
        (&["s_barrier", back, "buffer_inv"], None),
    ] {
        let lines = program.iter().enumerate().map(|(i, it)| format!("\t{it} // {:X}: 0\n", 4 * i));
        assert_eq!(
            Vec::from_iter(flaws(&String::from_iter(lines))),
            Vec::from_iter(expected),
            "{program:?}"
        );
    }
}
