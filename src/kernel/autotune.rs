//! Finds the configuration for a call: the stored choice, or else the winner of timed trials.

use std::sync::Arc;

use super::{Kernel, Parameters, call::Call, variant::Loaded};
use crate::{
    DType, Error, Result, Stream, Tensor,
    device::{Argument, RawArray, RawTensor, RawView},
    fork, interrupt,
    jit::{
        BUDGET, Occasion,
        tune::{self, Contest},
    },
    template::Bound,
};

/// One timing is the best of so many launches.
const LAUNCHES: usize = 3;
/// A copy lies in its pages as the original does, up to this.
const ALIGNMENT: u64 = 256;

type GridOf<'a> = &'a mut dyn FnMut(&Parameters) -> Result<[usize; 3]>;

/// What decides a kernel's warnings, each of which it gives once.
#[derive(Default)]
pub(super) struct History {
    tunings: u32,
    has_met_capture: bool,
}

impl Kernel {
    /// # Safety
    /// As for `launch`, in every configuration.
    #[cold]
    pub(super) unsafe fn choose(
        &self,
        stream: &Stream,
        grid: GridOf<'_>,
        call: &Call,
    ) -> Result<Arc<Loaded>> {
        let _no_fork = fork::hold_off();
        let mut history = interrupt::lock(&self.tuning)?;
        if let Some(loaded) = self.variants.get(&call.key) {
            return Ok(loaded.clone());
        }
        let (device, name, bound) =
            (stream.device(), self.template.name(), call.bind(&self.template)?);
        let autotune = self.template.header.autotune.as_ref().expect("the call has a tuning key");
        let (candidates, builder) = (autotune.candidates(&bound), device.kernels().builder());
        let key = call.key.tuning.clone().unwrap_or_default();
        let occasion = Occasion { gpu: device.facts().name.clone(), key };
        if let Some(chosen) = builder.recall(&candidates, device.target(), &occasion)? {
            return Ok(self.keep(call, Loaded::one(device, chosen)?));
        }

        // SAFETY: the handle lives as long as `stream`.
        if unsafe { device.backend().is_capturing(stream.handle())? } {
            if !std::mem::replace(&mut history.has_met_capture, true) {
                tracing::warn!(
                    "{name} cannot be tuned under graph capture, so it takes its first configuration; call it once before"
                );
            }
            let first =
                |why| candidates[1..].iter().find_map(|it| Loaded::one(device, it).ok()).ok_or(why);
            return Loaded::one(device, &candidates[0]).or_else(first).map(Arc::new);
        }

        history.tunings += 1;
        if history.tunings == BUDGET + 1 {
            let key = autotune.key.join(", ");
            tracing::warn!(
                "{name} has been tuned {BUDGET} times; if {key} keeps changing, take it out of the key"
            );
        }
        let mut entrants = Vec::new();
        for (bound, loaded) in candidates.iter().zip(Loaded::each(device, &candidates)) {
            let extents = loaded.as_ref().map_or(Ok([0; 3]), |it| grid(&it.parameters))?;
            entrants.push(Entrant { bound, loaded, extents });
        }
        interrupt::check()?;
        // Another day may have what is missing today, or something to time.
        let is_final = entrants.iter().all(|it| match &it.loaded {
            Ok(_) => !it.extents.contains(&0),
            Err(why) => {
                matches!(why, Error::Compile { .. } | Error::Template { .. } | Error::Device { .. })
            }
        });
        let mut verdict = Ok(0);
        device.backend().beside_capture(&mut || {
            verdict = Trials::new(stream, call).and_then(|trials| trials.winner(&entrants));
        });
        let Entrant { bound, loaded, extents } = entrants.swap_remove(verdict?);
        tracing::info!("tuned {name} for {:?}: {}", occasion.key, bound.describe());
        if is_final {
            builder.remember(bound, device.target(), &occasion)?;
        }
        Ok(if extents.contains(&0) { Arc::new(loaded?) } else { self.keep(call, loaded?) })
    }
}

struct Entrant<'a> {
    bound: &'a Bound<'a>,
    loaded: Result<Loaded>,
    extents: [usize; 3],
}

/// Trials write to copies, each made afresh before each launch, and never to the caller's tensors.
struct Trials<'a> {
    stream: &'a Stream,
    arguments: Vec<Argument>,
    copies: Vec<Duplicate>,
    failures: Vec<(String, Error)>,
}

struct Duplicate {
    from: u64,
    to: u64,
    bytes: usize,
    _memory: Tensor,
}

impl<'a> Trials<'a> {
    fn new(stream: &'a Stream, call: &Call) -> Result<Self> {
        let (mut arguments, mut copies) = (call.arguments.clone(), Vec::new());
        for (index, argument) in arguments.iter_mut().enumerate() {
            if let Argument::View(RawView { address, span, .. })
            | Argument::Tensor(RawTensor { view: RawView { address, span, .. }, .. })
            | Argument::Array(RawArray { address, span, .. }) = argument
                && call.written.unbounded_shr(index as u32) & 1 == 1
                && *span > 0
            {
                let memory =
                    Tensor::unfilled(stream, DType::Uint8, &[(*span + ALIGNMENT) as usize])?;
                let start = memory.view().address;
                let to = start + address.wrapping_sub(start) % ALIGNMENT;
                copies.push(Duplicate {
                    from: *address,
                    to,
                    bytes: *span as usize,
                    _memory: memory,
                });
                *address = to;
            }
        }
        Ok(Self { stream, arguments, copies, failures: Vec::new() })
    }

    /// If every entrant fails, the first one's error stands for all.
    fn winner(mut self, entrants: &'a [Entrant<'a>]) -> Result<usize> {
        let Some((index, _)) = tune::choose(&mut self, entrants)? else {
            return Err(self.failures.swap_remove(0).1);
        };
        for (parameters, why) in self.failures {
            tracing::warn!("the autotuner passes over {parameters}: {why}");
        }
        Ok(index)
    }

    fn run(&self, entrant: &Entrant<'_>) -> Result<f64> {
        let (stream, loaded) = (self.stream, entrant.loaded.as_ref().map_err(Error::clone)?);
        for &Duplicate { from, to, bytes, .. } in &self.copies {
            // SAFETY: one side is an argument's memory, and the other was allocated at its size.
            unsafe { stream.device().backend().duplicate(stream.handle(), from, to, bytes)? };
        }
        // SAFETY: the arguments are those that `choose` was vouched for, or copies of them.
        let took =
            stream.time(|| unsafe { loaded.launch(stream, entrant.extents, &self.arguments) })?;
        Ok(took.as_secs_f64() * 1e6)
    }
}

impl<'a> Contest for Trials<'a> {
    type Candidate = Entrant<'a>;

    /// There is no reference to compare with, so it is enough to load and run.
    fn is_right(&mut self, entrant: &Entrant<'a>) -> Result<bool> {
        let Err(why) = self.run(entrant) else { return Ok(true) };
        interrupt::check()?;
        self.failures.push((entrant.bound.describe(), why));
        Ok(false)
    }

    fn microseconds(&mut self, entrant: &Entrant<'a>) -> Result<f64> {
        interrupt::check()?;
        (0..LAUNCHES).try_fold(f64::INFINITY, |best, _| Ok(best.min(self.run(entrant)?)))
    }
}
