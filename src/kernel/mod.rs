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

mod autotune;
mod call;
#[cfg(test)]
mod tests;
mod variant;

use std::{
    fmt,
    path::Path,
    sync::{Arc, Mutex},
};

use dashmap::DashMap;

pub use self::{call::Argument, variant::Parameters};
use self::{
    call::{Call, Key},
    variant::Loaded,
};
pub use crate::template::Value;
use crate::{
    Error, Result, Stream,
    template::{ArgumentType, Template},
    view::DeviceId,
};

/// A template, and the variants of it that have been loaded. Make it once and keep it.
pub struct Kernel {
    template: Template,
    variants: DashMap<Key, Arc<Loaded>, foldhash::fast::RandomState>,
    /// Held while tuning, as two threads would spoil each other's timings.
    tuning: Mutex<autotune::History>,
}

impl Kernel {
    /// Reads a template. Its includes are looked up beside it, then among the built-in headers.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        // Headers are read later, when the program may have changed its directory.
        let path = path.as_ref();
        Self::of(Template::open(&std::path::absolute(path).unwrap_or(path.into()))?)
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
        // A GPU would read any other list of arguments wrongly, and say nothing.
        if !template.follows_header {
            let message =
                format!("must define its kernel as {}({{{{arguments}}}})", template.name());
            return Err(Error::Template { file: template.path(), message });
        }
        Ok(Self { template, variants: DashMap::default(), tuning: Mutex::default() })
    }

    /// The names of its arguments, in order.
    pub fn arguments(&self) -> impl ExactSizeIterator<Item = &str> {
        self.template.header.arguments.keys().map(String::as_str)
    }

    /// For each argument, whether the kernel may write it.
    #[doc(hidden)]
    pub fn writes(&self) -> impl Iterator<Item = bool> {
        let arguments = self.template.header.arguments.values();
        arguments.map(|it| matches!(it, ArgumentType::Elements { is_const: false, .. }))
    }

    /// Puts the kernel on `stream`, with as many blocks along three axes as `grid` gives.
    ///
    /// Dtypes and alignment come from the tensors, and other parameters from `settings`, the
    /// autotuner or their defaults. The first call of a variant compiles it; one that tunes also
    /// allocates, and waits for the stream. An empty grid launches nothing.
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
        let call = Call::new(&self.template, stream, arguments, settings)?;
        let known = self.variants.get(&call.key).map(|it| it.clone());
        let loaded = match known {
            Some(loaded) => loaded,
            None if call.key.device == DeviceId::Imaginary => {
                let bound = call.bind(&self.template)?;
                return variant::check(&bound, stream.device().target()).map(drop);
            }
            // SAFETY: the caller vouches for every configuration.
            None if call.key.tuning.is_some() => unsafe { self.choose(stream, &mut grid, &call)? },
            None => self.keep(&call, Loaded::one(stream.device(), &call.bind(&self.template)?)?),
        };
        // SAFETY: `call` has matched the declaration, and the caller vouches for the rest.
        unsafe { loaded.launch(stream, grid(&loaded.parameters)?, &call.arguments) }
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
