//! Your own kernels. They are compiled, cached, shipped and emulated as the built-in ones are.
//!
//! ```no_run
//! use warpsmith::{DType, Device, Stream, Tensor, kernel::{Kernel, Parameters}};
//!
//! let stream = Stream::new(&Device::cuda(0)?)?;
//! let x = Tensor::from_values(&stream, DType::Fp32, &[3], &[1.0, 2.0, 3.0])?;
//! let add = Kernel::open("examples/tutorial/add.cu")?;
//! let grid = |chosen: &Parameters| Ok([3usize.div_ceil(chosen.size("BLOCK")?), 1, 1]);
//! let x = x.view().into();
//! // SAFETY: tiles mask what lies outside a tensor.
//! unsafe { add.launch(&stream, grid, &[x, x, x], &[("BLOCK", 1024.into())])? };
//! # Ok::<(), warpsmith::Error>(())
//! ```

mod array;
mod autotune;
mod call;
pub(crate) mod epilogue;
mod report;
#[cfg(test)]
mod tests;
mod variant;

use std::{
    fmt,
    io::{self, Write},
    path::Path,
    sync::{Arc, Mutex},
    thread::{self, ThreadId},
};

use dashmap::DashMap;

pub(crate) use self::variant::check_block;
pub use self::{call::Argument, epilogue::Epilogue, variant::Parameters};
use self::{
    call::{Call, Key},
    report::Log,
    variant::Loaded,
};
pub use crate::template::Value;
use crate::{
    Error, Result, Stream,
    error::require,
    template::{ArgumentType, Template},
    view::DeviceId,
};

/// A template, and the variants of it that have been loaded. Make it once and keep it.
pub struct Kernel {
    template: Template,
    variants: DashMap<Key, Arc<Loaded>, foldhash::fast::RandomState>,
    /// Held while tuning, as two threads would spoil each other's timings.
    tuning: Mutex<autotune::History>,
    /// For a kernel that prints or asserts. Ranks that are threads must not share one.
    logs: DashMap<(DeviceId, ThreadId), Arc<Log>>,
}

fn open(path: &Path) -> Result<Template> {
    // Headers are read later, when the program may have changed its directory.
    Template::open(&std::path::absolute(path).unwrap_or(path.into()))
}

fn require_kind(template: &Template, is_epilogue: bool) -> Result<()> {
    let header = &template.header;
    let message = match (header.is_epilogue, is_epilogue) {
        (true, false) => "is an epilogue, which a GEMM takes; open it as an Epilogue".into(),
        (false, true) => "is a kernel; the header of an epilogue names an `epilogue`".into(),
        // A GPU would read any other list of arguments wrongly, and say nothing.
        _ if !template.follows_header => {
            format!("must define its kernel as {}", header.opening())
        }
        _ if is_epilogue
            && ["report", "dot", "pipeline", "atomics"].iter().any(|it| template.uses.has(it)) =>
        {
            "is an epilogue, and so cannot print, assert, multiply matrices or use atomics".into()
        }
        _ => return Ok(()),
    };
    Err(Error::Template { file: template.path(), message })
}

impl Kernel {
    /// Reads a template. Its includes are looked up beside it, then among the built-in headers.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::of(open(path.as_ref())?)
    }

    /// The same from a template's text, which can include only the built-in headers.
    pub fn from_source(source: &str) -> Result<Self> {
        Self::of(Template::of_text(source)?)
    }

    fn of(template: Template) -> Result<Self> {
        let is_internal =
            |it: &ArgumentType| matches!(it, ArgumentType::TensorMap | ArgumentType::Symmetric);
        if let Some((name, kind)) = template.header.arguments.iter().find(|it| is_internal(it.1)) {
            let message =
                format!("argument {name} is a {kind:?}, which only built-in ops can pass");
            return Err(Error::Template { file: template.path(), message });
        }
        require_kind(&template, false)?;
        let (variants, tuning, logs) = Default::default();
        Ok(Self { template, variants, tuning, logs })
    }

    /// The names of its arguments, in order.
    pub fn arguments(&self) -> impl ExactSizeIterator<Item = &str> {
        self.template.header.arguments.keys().map(String::as_str)
    }

    /// For each argument, whether the kernel may write it.
    #[doc(hidden)]
    pub fn writes(&self) -> impl Iterator<Item = bool> {
        self.template.header.arguments.values().map(ArgumentType::is_written)
    }

    /// What the Python package needs to work out a grid before the call, as JSON.
    #[doc(hidden)]
    pub fn outline(&self) -> String {
        let header = &self.template.header;
        let defaults =
            header.parameters.iter().filter_map(|(name, it)| Some((name, it.default.as_ref()?)));
        let is_parameter =
            |name: &str| header.parameters.contains_key(name).then(|| name.to_owned());
        let arguments = header.arguments.iter().map(|(name, it)| {
            let extents = it.array().into_iter().flat_map(|array| &array.extents);
            let extents = Vec::from_iter(extents.map(|extent| is_parameter(&extent.to_string())));
            (name, it.is_written(), it.element().and_then(is_parameter), extents)
        });
        serde_json::json!({
            "arguments": Vec::from_iter(arguments),
            "defaults": indexmap::IndexMap::<_, _>::from_iter(defaults),
            "configurations": header.autotune.as_ref().map(|it| &it.configurations),
        })
        .to_string()
    }

    /// Puts the kernel on `stream`, with as many blocks along three axes as `grid` gives.
    ///
    /// Dtypes and extents come from the tensors, and other parameters from `settings`, the
    /// autotuner or their defaults. The first call of a variant compiles it; one that tunes also
    /// allocates, and waits for the stream. An empty grid launches nothing. The call of a kernel
    /// that has `print` or `assert` waits for it.
    ///
    /// # Safety
    /// With these arguments, the kernel must read only their memory, and write only that of those
    /// which it does not declare `const`. The emulator can show that it stays inside.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        mut grid: impl FnMut(&Parameters) -> Result<[usize; 3]>,
        arguments: &[Argument<'_>],
        settings: &[(&str, Value)],
    ) -> Result<()> {
        let place = (stream.device().facts().id, stream.device().target());
        let mut call = Call::new(&self.template, place, arguments, settings, &[])?;
        let log = self.log(stream)?;
        call.arguments.extend(log.iter().map(|log| crate::device::Argument::from(log.view())));
        let known = self.variants.get(&call.key).map(|it| it.clone());
        let loaded = match known {
            Some(loaded) => loaded,
            None if call.key.device == DeviceId::Imaginary => {
                let bound = call.bind(&self.template)?;
                return check_block(&bound, stream.device().target()).map(drop);
            }
            None if call.key.tuning.is_some() => {
                // SAFETY: the caller vouches for every configuration.
                let chosen = unsafe { self.choose(stream, &mut grid, &call) };
                // What the trials have reported is of no interest.
                log.iter().for_each(|log| drop(log.take("")));
                chosen?
            }
            None => self.keep(&call, Loaded::one(stream.device(), &call.bind(&self.template)?)?),
        };
        let extents = grid(&loaded.parameters)?;
        require!(
            extents.into_iter().fold(1, usize::saturating_mul) <= call.max_blocks,
            "grid",
            "may have {} blocks, the group's max_blocks, since this kernel waits for other ranks; not {extents:?}",
            call.max_blocks
        );
        // SAFETY: `call` has matched the declaration, and the caller vouches for the rest.
        let launched = unsafe { loaded.launch(stream, extents, &call.arguments) };
        match log {
            Some(log) => self.report(stream, &log, launched),
            None => launched,
        }
    }

    fn log(&self, stream: &Stream) -> Result<Option<Arc<Log>>> {
        if !self.template.header.is_plain() || !self.template.uses.has("report") {
            return Ok(None);
        }
        let place = self.logs.entry((stream.device().facts().id, thread::current().id()));
        Ok(Some(place.or_try_insert_with(|| Log::new(stream.device()).map(Arc::new))?.clone()))
    }

    /// A failed assertion says more than the fault that may have followed it.
    fn report(&self, stream: &Stream, log: &Log, launched: Result<()>) -> Result<()> {
        // SAFETY: the handle lives as long as `stream`.
        if unsafe { stream.device().backend().is_capturing(stream.handle()) }.unwrap_or(false) {
            log.keep_for_graph();
            return launched;
        }
        let ended = launched.and_then(|()| stream.synchronize());
        let (printed, asserted) = log.take(&self.template.path());
        // Nobody may be reading any more.
        let _ = io::stdout().write_all(printed.as_bytes());
        asserted.and(ended)
    }

    fn keep(&self, call: &Call, loaded: Loaded) -> Arc<Loaded> {
        self.variants.entry(call.key.clone()).or_insert(Arc::new(loaded)).clone()
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({} of {})", self.template.name(), self.template.path())
    }
}
