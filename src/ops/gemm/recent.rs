//! Remembers the launches of a thread's recent GEMMs. An eager model repeats the same few calls
//! on the same memory, and checking and planning one takes a fifth of its host time.

use std::{cell::RefCell, rc::Rc};

use foldhash::HashMap;

use super::{Gemm, Groups, epilogue::Epilogue};
use crate::{
    Operand, Result, Stream, Target, TensorView,
    ops::{Work, packed::Packed},
    runtime::{Step, Verdict},
    view::DeviceId,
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
    /// A bit for each tensor that a GEMM can have.
    present: u32,
    /// The identities of those that this one has, end to end, which hash in one pass.
    tensors: Vec<u64>,
}

impl Key {
    /// `None` for a GEMM that is not worth remembering.
    fn of(gemm: &Gemm<'_>, stream: &Stream) -> Option<Self> {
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
        let (device, facts) = (stream.device(), stream.device().facts());
        if b.is_interleaved {
            return None;
        }
        let (mut present, mut tensors, mut is_on_device) = (0, Vec::with_capacity(64), true);
        let mut add = |tensor: Option<&TensorView<'_>>| {
            present = present << 1 | u32::from(tensor.is_some());
            if let Some(tensor) = tensor {
                is_on_device &= tensor.device == facts.id;
                tensors.extend(tensor.identity());
            }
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
        is_on_device.then(|| Self {
            machine: (facts.id, facts.platform.target, stream.sms(), stream.is_batch_invariant()),
            implementation: (stream.forced(), device.verdicts()),
            epilogue,
            formats: [Some(b), up.as_ref()].map(|it| Some(it?.packed?.0)),
            expected_rows: expected_rows.map(f32::to_bits),
            present,
            tensors,
        })
    }
}

thread_local! {
    static RECENT: RefCell<HashMap<Key, Rc<[Step]>>> = RefCell::default();
}

/// What `Gemm::plan` gives on this stream.
pub(super) fn steps(gemm: &Gemm<'_>, stream: &Stream) -> Result<Rc<[Step]>> {
    let plan = || Ok(Work::planned(stream, |work| gemm.plan(work))?.steps.into());
    let Some(key) = Key::of(gemm, stream) else { return plan() };
    // A thread that is ending has no memory.
    match RECENT.try_with(|recent| recent.borrow().get(&key).cloned()) {
        Ok(Some(steps)) => Ok(steps),
        _ => Ok(remember(key, plan()?)),
    }
}

#[cold]
fn remember(key: Key, steps: Rc<[Step]>) -> Rc<[Step]> {
    let _ = RECENT.try_with(|recent| {
        let mut recent = recent.borrow_mut();
        if recent.len() == CAPACITY {
            recent.clear();
        }
        recent.insert(key, steps.clone());
    });
    steps
}
