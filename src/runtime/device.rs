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
    target::MainLoop,
    view::DeviceId,
};

/// A GPU. Clones, and all that open the same GPU, share its loaded kernels.
#[derive(Clone)]
pub struct Device(Arc<Open>);

struct Open {
    backend: Box<dyn Backend>,
    kernels: Kernels,
    trusted_loop: OnceLock<MainLoop>,
    trusts_scaled: OnceLock<bool>,
}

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
        let target: Target = target.parse()?;
        let device = Self::new(Box::new(Imaginary::new(target)), Builder::shared().clone());
        device.trusted_loop().get_or_init(|| target.main_loop());
        device.trusts_scaled().get_or_init(|| true);
        Ok(device)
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
            trusted_loop: OnceLock::new(),
            trusts_scaled: OnceLock::new(),
        }))
    }

    /// A view of memory that was allocated elsewhere. Strides count elements.
    ///
    /// # Safety
    /// Every element that `shape` and `strides` reach from `address` must be memory of this
    /// device, and stay allocated until all work that is given the view has finished.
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

    /// The verdict of the tcgen05 loop's trial.
    pub(crate) fn trusted_loop(&self) -> &OnceLock<MainLoop> {
        &self.0.trusted_loop
    }

    /// The verdict of the trial of FP8 times MXFP4.
    pub(crate) fn trusts_scaled(&self) -> &OnceLock<bool> {
        &self.0.trusts_scaled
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
