//! An open GPU, with the kernels loaded on it.

use std::{
    fmt,
    sync::{Arc, Mutex, OnceLock},
};

use crate::{
    DType, Result, Target, TensorView,
    device::{self, Backend, Facts, imaginary::Imaginary},
    jit::{Builder, Kernels},
    sync::locked,
    view::DeviceId,
};

/// A GPU. Clones, and all that open the same GPU, share its loaded kernels.
#[derive(Clone)]
pub struct Device(Arc<Open>);

struct Open {
    backend: Box<dyn Backend>,
    kernels: Kernels,
    /// Read by every call, so it takes no lock.
    verdicts: [OnceLock<Verdict>; MAX_TRIALS],
}

/// The name of a first-use trial, and whether a device has passed it.
pub(crate) type Verdict = (&'static str, bool);
const MAX_TRIALS: usize = 1024;

impl Device {
    /// Opens an NVIDIA GPU in its primary context, the one that PyTorch uses too.
    pub fn cuda(ordinal: u32) -> Result<Self> {
        Self::open(DeviceId::Cuda(ordinal))
    }

    /// Opens an AMD GPU.
    pub fn hip(ordinal: u32) -> Result<Self> {
        Self::open(DeviceId::Hip(ordinal))
    }

    /// Opens a small GPU of `target`, such as `"gfx942"`, emulated on the CPU. Its memory is the
    /// host's, and its calls return when their work is done. It is for testing, not for speed.
    pub fn emulator(target: &str) -> Result<Self> {
        Self::open(DeviceId::Emulator(target.parse()?))
    }

    /// A GPU of `target` that is not there. An op on it checks its arguments and does nothing, so
    /// it says whether a problem is supported, and why not. Its tensors take no memory.
    ///
    /// ```
    /// use warpsmith::{DType, Device, Gemm, Stream, Tensor};
    ///
    /// let stream = Stream::new(&Device::imaginary("gfx942")?)?;
    /// let [a, b, out] = [[64, 100], [32, 100], [64, 32]]
    ///     .map(|shape| Tensor::zeros(&stream, DType::Bf16, &shape));
    /// let refusal = Gemm::new(&a?, &b?, &out?).run(&stream).unwrap_err();
    /// assert!(refusal.to_string().contains("multiple of"));
    /// # Ok::<(), warpsmith::Error>(())
    /// ```
    pub fn imaginary(target: &str) -> Result<Self> {
        Ok(Self::new(Box::new(Imaginary::new(target.parse()?)), Builder::shared().clone()))
    }

    pub(crate) fn open(id: DeviceId) -> Result<Self> {
        static OPEN: Mutex<Vec<Device>> = Mutex::new(Vec::new());
        let mut open = locked(&OPEN);
        if let Some(device) = open.iter().find(|device| device.facts().id == id) {
            return Ok(device.clone());
        }
        let device = Self::new(device::open(id)?, Builder::shared().clone());
        open.push(device.clone());
        Ok(device)
    }

    /// The FP8 format that this device multiplies: e4m3fnuz on gfx942, and e4m3fn elsewhere.
    pub fn fp8(&self) -> DType {
        self.target().fp8()
    }

    /// The name of its target, such as `"sm_90a"`.
    pub fn target_name(&self) -> &'static str {
        self.target().name()
    }

    pub(crate) fn target(&self) -> Target {
        self.facts().platform.target
    }

    pub(crate) fn new(backend: Box<dyn Backend>, builder: Arc<Builder>) -> Self {
        Self(Arc::new(Open {
            backend,
            kernels: Kernels::new(builder),
            verdicts: [const { OnceLock::new() }; _],
        }))
    }

    /// A view of memory that was allocated elsewhere. Strides count elements.
    ///
    /// # Safety
    /// Every element that `shape` and `strides` reach from `address` must be memory of this
    /// device, and stay allocated until all work that is given the view has finished.
    #[inline]
    pub unsafe fn view<'a>(
        &self,
        address: u64,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<TensorView<'a>> {
        TensorView::new(self.facts().id, address, dtype, shape, Some(strides))
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.0.backend
    }

    pub(crate) fn facts(&self) -> &Facts {
        self.0.backend.facts()
    }

    pub(crate) fn verdicts(&self) -> Vec<Verdict> {
        self.0.verdicts.iter().map_while(OnceLock::get).copied().collect()
    }

    /// It is kept for the life of the process.
    pub(crate) fn add_verdict(&self, verdict: Verdict) {
        let is_kept = self.0.verdicts.iter().any(|slot| slot.set(verdict).is_ok());
        assert!(is_kept, "there are more than {MAX_TRIALS} trials");
    }

    pub(crate) fn kernels(&self) -> &Kernels {
        &self.0.kernels
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.facts().id, self.facts().name)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
