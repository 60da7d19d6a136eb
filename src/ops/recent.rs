//! Remembers the launches of a thread's recent calls. An eager model repeats the same few on the same
//! memory, and checking and planning a layer takes longer than launching it.

use std::{
    cell::RefCell,
    hash::{Hash, Hasher},
    rc::Rc,
};

use foldhash::HashMap;

use super::{Operand, Work};
use crate::{Result, Stream, TensorView, runtime::Step, view::DeviceId};

/// Launches, which take about 5 MB. All are forgotten when more come.
const CAPACITY: usize = 1024;

/// All that a plan depends on, end to end. Each op takes itself apart into this without `..`, so
/// that a new field cannot be forgotten.
pub(crate) struct Key {
    words: Vec<u64>,
    device: DeviceId,
}

impl Key {
    /// Its whole value is kept, so no two can collide.
    #[inline]
    pub fn value(&mut self, value: impl Hash) {
        value.hash(self);
    }

    #[inline]
    pub fn tensor(&mut self, tensor: Option<&TensorView<'_>>) {
        match tensor {
            None => self.words.push(0),
            Some(tensor) if tensor.device == self.device => {
                self.words.push(1);
                self.words.extend(tensor.identity());
            }
            Some(tensor) => self.value((2, tensor.device, tensor.identity())),
        }
    }

    pub fn operand(&mut self, operand: Option<&Operand<'_>>) {
        self.tensor(operand.map(|it| &it.values));
        if let Some(Operand { values: _, scales, packed, is_interleaved }) = operand {
            self.tensor(scales.as_ref());
            self.tensor(packed.as_ref().map(|(_, memory)| memory));
            self.value((packed.map(|(format, _)| format), is_interleaved));
        }
    }
}

impl Hasher for Key {
    fn write(&mut self, bytes: &[u8]) {
        let (words, rest) = bytes.as_chunks();
        self.words.extend(words.iter().copied().map(u64::from_le_bytes));
        let last = rest.iter().fold(bytes.len() as u64, |word, &byte| word << 8 | u64::from(byte));
        self.words.push(last);
    }

    fn write_u8(&mut self, number: u8) {
        self.words.push(number.into());
    }

    fn write_u32(&mut self, number: u32) {
        self.words.push(number.into());
    }

    fn write_usize(&mut self, number: usize) {
        self.words.push(number as u64);
    }

    fn finish(&self) -> u64 {
        unreachable!("a key is compared, and hashed as its words")
    }
}

#[derive(Default)]
struct Recent {
    plans: HashMap<Vec<u64>, Rc<[Step]>>,
    launches: usize,
}

thread_local! {
    static RECENT: RefCell<Recent> = RefCell::default();
}

impl Work {
    /// As [`run`](Self::run). `describe` must give the key all that `plan` reads of the call.
    pub(crate) fn run_remembered(
        stream: &Stream,
        describe: impl FnOnce(&mut Key),
        plan: impl Fn(&mut Self) -> Result<()>,
    ) -> Result<()> {
        if stream.is_preloading() {
            return Self::preload(stream, plan);
        }
        // SAFETY: as in `run_once`. Remembered steps were planned with the very views that are
        // borrowed for this call.
        unsafe { stream.submit(&Self::remembered(stream, describe, plan)?) }
    }

    /// What `plan` gives on this stream.
    pub(super) fn remembered(
        stream: &Stream,
        describe: impl FnOnce(&mut Key),
        plan: impl Fn(&mut Self) -> Result<()>,
    ) -> Result<Rc<[Step]>> {
        let (device, facts) = (stream.device(), stream.device().facts());
        let mut key = Key { words: Vec::with_capacity(120), device: facts.id };
        key.value((facts.id, facts.platform.target, stream.sms(), stream.is_batch_invariant()));
        key.value((stream.forced(), device.verdicts()));
        describe(&mut key);
        // A thread that is ending has no memory.
        match RECENT.try_with(|recent| recent.borrow().plans.get(&key.words).cloned()) {
            Ok(Some(steps)) => Ok(steps),
            _ => Ok(remember(key, Self::planned(stream, plan)?.steps.into())),
        }
    }
}

#[cold]
fn remember(key: Key, steps: Rc<[Step]>) -> Rc<[Step]> {
    let _ = RECENT.try_with(|recent| {
        let mut recent = recent.borrow_mut();
        if recent.launches >= CAPACITY {
            *recent = Recent::default();
        }
        recent.launches += steps.len().max(1);
        recent.plans.insert(key.words, steps.clone());
    });
    steps
}
