//! Remembers the launches of a thread's recent GEMMs. An eager model repeats the same few calls
//! on the same memory, and checking and planning one takes a fifth of its host time.

use std::cell::RefCell;

use foldhash::HashMap;

use super::{Gemm, Groups, epilogue::Epilogue};
use crate::{
    Operand, Result, Target, TensorView,
    ops::{Work, packed::Packed},
    runtime::{Launch, Step, Verdict},
    view::{DeviceId, Identity},
};

/// About 5 MB. All are forgotten when one more comes.
const CAPACITY: usize = 1024;

/// All that a plan depends on.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    machine: (DeviceId, Target, usize, bool),
    implementation: (Option<&'static str>, Vec<Verdict>),
    epilogue: Option<Epilogue>,
    /// Of `b` and `up`.
    formats: [Option<Packed>; 2],
    expected_rows: Option<u32>,
    /// A bit for each tensor that a GEMM can have, and then those that this one has.
    present: u32,
    tensors: Vec<Identity>,
}

impl Key {
    /// `None` for a GEMM that is not worth remembering.
    fn of(gemm: &Gemm<'_>, work: &Work) -> Option<Self> {
        // Only messages use the names, and only layers set a role and a counter.
        let Gemm {
            a,
            b,
            up,
            activation,
            biases,
            out,
            groups,
            expected_rows,
            names: _,
            tiling: None,
            role: _,
            tile_counter: None,
        } = gemm
        else {
            return None;
        };
        if b.is_interleaved {
            return None;
        }
        let (mut present, mut tensors) = (0, Vec::with_capacity(8));
        let mut add = |tensor: Option<&TensorView<'_>>| {
            present = present << 1 | u32::from(tensor.is_some());
            tensors.extend(tensor.map(TensorView::identity));
        };
        for operand in [Some(a), Some(b), up.as_ref(), Some(out)] {
            add(operand.map(|Operand { values, scales: _, packed: _, is_interleaved: _ }| values));
            add(operand.and_then(|operand| operand.scales.as_ref()));
            add(operand.and_then(|operand| operand.packed.as_ref().map(|(_, memory)| memory)));
        }
        biases.iter().for_each(|bias| add(bias.as_ref()));
        let groups = match groups {
            None => [None; 3],
            Some(Groups::Ends(ends)) => [Some(ends), None, None],
            Some(Groups::RowIds(ids)) => [None, Some(ids), None],
            Some(Groups::Counts(counts)) => [None, None, Some(counts)],
        };
        groups.into_iter().for_each(add);
        let epilogue = activation.map(|it| Epilogue::new(it, up.is_some())).transpose().ok()?;
        Some(Self {
            machine: (work.device(), work.target, work.sms, work.is_batch_invariant),
            implementation: (work.forced, work.verdicts.clone()),
            epilogue,
            formats: [Some(b), up.as_ref()].map(|it| Some(it?.packed?.0)),
            expected_rows: expected_rows.map(f32::to_bits),
            present,
            tensors,
        })
    }
}

thread_local! {
    static RECENT: RefCell<HashMap<Key, Launch>> = RefCell::default();
}

/// As `Gemm::plan`, into an empty `work`.
pub(super) fn plan(gemm: &Gemm<'_>, work: &mut Work) -> Result<()> {
    let key = Key::of(gemm, work).filter(|_| !work.is_listing());
    let Some(key) = key else { return gemm.plan(work) };
    // A thread that is ending has no memory.
    if let Ok(Some(launch)) = RECENT.try_with(|recent| recent.borrow().get(&key).cloned()) {
        work.steps.push(Step::Launch(launch));
        return Ok(());
    }
    gemm.plan(work)?;
    if let ([Step::Launch(launch)], []) = (&work.steps[..], &work.assumed[..]) {
        let _ = RECENT.try_with(|recent| {
            let mut recent = recent.borrow_mut();
            if recent.len() == CAPACITY {
                recent.clear();
            }
            recent.insert(key, launch.clone());
        });
    }
    Ok(())
}
