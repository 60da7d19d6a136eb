//! An open GPU, with the kernels loaded on it.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex, PoisonError},
};

use crate::{
    DType, Result, TensorView,
    device::{Backend, Facts, cuda::Cuda},
    jit::{Builder, Kernels},
};

/// A GPU. Clones, and all that open the same GPU, share its loaded kernels.
#[derive(Clone)]
pub struct Device(Arc<Open>);

struct Open {
    backend: Box<dyn Backend>,
    kernels: Kernels,
}

impl Device {
    /// Opens an NVIDIA GPU in its primary context, the one that PyTorch uses too.
    pub fn cuda(ordinal: u32) -> Result<Self> {
        static OPEN: Mutex<BTreeMap<u32, Device>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = open.get(&ordinal) {
            return Ok(device.clone());
        }
        let device = Self::new(Box::new(Cuda::open(ordinal)?), Builder::shared().clone());
        open.insert(ordinal, device.clone());
        Ok(device)
    }

    pub(crate) fn new(backend: Box<dyn Backend>, builder: Arc<Builder>) -> Self {
        Self(Arc::new(Open { backend, kernels: Kernels::new(builder) }))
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
