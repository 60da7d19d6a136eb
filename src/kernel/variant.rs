//! One variant of a user's kernel, ready to launch.

use indexmap::IndexMap;

use crate::{
    Device, Error, Result, Stream, Target,
    device::{Argument, Function, Grid},
    error::{one_of, require},
    template::{Bound, Value},
};

const MAX_THREADS: usize = 1024;
/// Along the second and third axes.
const MAX_LAYERS: usize = 65_535;

/// Every parameter of the variant that a call has come to.
#[derive(Debug)]
pub struct Parameters(IndexMap<String, Value>);

impl Parameters {
    /// The value of an int parameter that is not negative.
    pub fn size(&self, name: &str) -> Result<usize> {
        match self.0.get(name) {
            Some(&Value::Int(size @ 0..)) => Ok(size as usize),
            Some(other) => Err(Error::argument(name, format!("is {other}, which is no size"))),
            None => Err(Error::argument(name, format!("is not {}", one_of(self.0.keys())))),
        }
    }

    /// Each name with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value))
    }
}

pub(super) struct Loaded {
    pub parameters: Parameters,
    function: Function,
    threads: usize,
    may_overlap: bool,
}

/// The threads of a block, if the target can run such a block.
pub(crate) fn check_block(bound: &Bound<'_>, target: Target) -> Result<usize> {
    bound.template.check_target(target)?;
    let (threads, warp, shared) =
        (bound.threads(target) as usize, target.warp_size(), target.shared_bytes());
    let message = if !(1..=MAX_THREADS).contains(&threads) || !threads.is_multiple_of(warp) {
        format!(
            "threads must be a multiple of {warp} up to {MAX_THREADS} on {target}, not {threads}"
        )
    } else if bound.template.header.is_plain() && !threads.is_power_of_two() {
        format!("a block must have a power of two of warps, not {}", threads / warp)
    } else if bound.shared_bytes() as usize > shared {
        format!("shared_bytes may be {shared} on {target}, not {}", bound.shared_bytes())
    } else {
        return Ok(threads);
    };
    Err(Error::Template { file: bound.template.path(), message })
}

impl Loaded {
    pub fn one(device: &Device, bound: &Bound<'_>) -> Result<Self> {
        Self::each(device, std::slice::from_ref(bound)).swap_remove(0)
    }

    /// They compile side by side.
    pub fn each(device: &Device, bounds: &[Bound<'_>]) -> Vec<Result<Self>> {
        let checks: Vec<_> =
            bounds.iter().map(|bound| check_block(bound, device.target())).collect();
        let fit: Vec<_> =
            bounds.iter().zip(&checks).filter(|it| it.1.is_ok()).map(|it| it.0.clone()).collect();
        let mut functions = device.kernels().load_each(device.backend(), &fit).into_iter();
        let loaded = |(bound, threads): (&Bound<'_>, Result<usize>)| {
            let (threads, function) =
                (threads?, functions.next().expect("each that fits was loaded")?);
            let may_overlap = bound.template.header.starts_early();
            Ok(Self {
                parameters: Parameters(bound.values.clone()),
                function,
                threads,
                may_overlap,
            })
        };
        bounds.iter().zip(checks).map(loaded).collect()
    }

    /// # Safety
    /// `arguments` match the declaration, and the kernel stays inside their memory.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        extents: [usize; 3],
        arguments: &[Argument],
    ) -> Result<()> {
        let ([blocks, layers @ ..], device) = (extents, stream.device());
        // AMD counts a grid in threads, with 32 bits.
        let most = if device.target().is_amd() {
            u32::MAX as usize / self.threads
        } else {
            i32::MAX as usize
        };
        require!(
            blocks <= most && layers.iter().all(|&extent| extent <= MAX_LAYERS),
            "grid",
            "may be at most {:?}, not {extents:?}",
            [most, MAX_LAYERS, MAX_LAYERS]
        );
        if extents.contains(&0) {
            return Ok(());
        }
        let grid =
            Grid { layers, may_overlap: self.may_overlap, ..Grid::new(blocks, self.threads) };
        // SAFETY: the function is this device's, and the caller vouches for the arguments.
        unsafe { device.backend().launch(stream.handle(), self.function, grid, arguments) }
    }
}
