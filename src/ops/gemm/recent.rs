//! Remembers the launches of a thread's recent GEMMs. An eager model repeats the same few calls
//! on the same memory, and checking and planning one takes a fifth of its host time.

use std::{cell::RefCell, rc::Rc};

use foldhash::HashMap;

use super::{Gemm, Groups, epilogue::Epilogue};
use crate::{
    Operand, Result, Stream, Target, TensorView,
    ops::{Work, packed::Packed},
    runtime::{Step, Verdict},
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
        if b.is_interleaved || facts.id == DeviceId::Imaginary || stream.is_preloading() {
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

pub(super) fn run(gemm: &Gemm<'_>, stream: &Stream) -> Result<()> {
    let Some(key) = Key::of(gemm, stream) else { return Work::run(stream, |work| gemm.plan(work)) };
    // A thread that is ending has no memory.
    let steps = match RECENT.try_with(|recent| recent.borrow().get(&key).cloned()) {
        Ok(Some(steps)) => steps,
        _ => remember(key, Work::planned(stream, |work| gemm.plan(work))?.steps.into()),
    };
    // SAFETY: as in `Work::run_once`. An equal key means that the views which were borrowed for this
    // call are the very ones that the plan was checked with.
    unsafe { stream.submit(&steps) }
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
