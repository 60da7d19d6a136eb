//! Device memory for programs that have no allocator of their own.

use std::{any::Any, sync::Arc};

use super::{Device, Stream};
use crate::{DType, Result, TensorView, device::Rows, error::require};

/// A dense row-major tensor that owns its memory. Dropping it waits for the device.
///
/// Copies to and from the host are ordered on the stream that they are given, and wait for it.
#[derive(Debug)]
pub struct Tensor {
    device: Device,
    whole: TensorView<'static>,
    /// What frees the memory, if it is not the tensor itself.
    owner: Option<Arc<dyn Any + Send + Sync>>,
}

impl Tensor {
    /// A tensor of zeros on the stream's device.
    pub fn zeros(stream: &Stream, dtype: DType, shape: &[usize]) -> Result<Self> {
        let tensor = Self::unfilled(stream, dtype, shape)?;
        tensor.fill(stream, tensor.rows(), 0)?;
        Ok(tensor)
    }

    pub(crate) fn unfilled(stream: &Stream, dtype: DType, shape: &[usize]) -> Result<Self> {
        let device = stream.device().clone();
        let mut whole = TensorView::new(device.facts().id, 0, dtype, shape, None)?;
        whole.address = device.backend().allocate(whole.span())?;
        Ok(Self { device, whole, owner: None })
    }

    /// `whole` is dense, and lives as long as `owner`.
    pub(crate) fn owned_by(
        device: &Device,
        whole: TensorView<'static>,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self { device: device.clone(), whole, owner: Some(owner) }
    }

    pub(crate) fn fill(&self, stream: &Stream, rows: Rows, byte: u8) -> Result<()> {
        if self.admits(stream, rows)? {
            // SAFETY: the rows lie inside this tensor, and the stream is on its device.
            unsafe { self.device.backend().fill(stream.handle(), rows, byte)? };
        }
        stream.synchronize()
    }

    /// A tensor of `values`, each rounded to `dtype`. FP8 saturates.
    pub fn from_values(
        stream: &Stream,
        dtype: DType,
        shape: &[usize],
        values: &[impl Copy + Into<f64>],
    ) -> Result<Self> {
        let tensor = Self::zeros(stream, dtype, shape)?;
        let count = tensor.whole.span() / dtype.size();
        require!(
            values.len() == count,
            "values",
            "must be {count} for shape {shape:?}, not {}",
            values.len()
        );
        let mut bytes = vec![0; tensor.whole.span()];
        for (element, &value) in bytes.chunks_exact_mut(dtype.size()).zip(values) {
            dtype.encode(value.into(), element);
        }
        tensor.write_bytes(stream, &bytes)?;
        Ok(tensor)
    }

    /// The elements in row-major order.
    pub fn to_values(&self, stream: &Stream) -> Result<Vec<f64>> {
        let dtype = self.whole.dtype();
        Ok(self
            .to_bytes(stream)?
            .chunks_exact(dtype.size())
            .map(|element| dtype.decode(element))
            .collect())
    }

    /// Replaces the contents with little-endian elements, as a checkpoint stores them.
    pub fn write_bytes(&self, stream: &Stream, bytes: &[u8]) -> Result<()> {
        let size = self.whole.span();
        require!(
            bytes.len() == size,
            "bytes",
            "must be {size}, the tensor's size, not {}",
            bytes.len()
        );
        self.write_rows(stream, self.rows(), bytes)
    }

    /// The contents as little-endian elements.
    pub fn to_bytes(&self, stream: &Stream) -> Result<Vec<u8>> {
        self.read_rows(stream, self.rows())
    }

    /// The whole tensor.
    pub fn view(&self) -> TensorView<'_> {
        self.whole
    }

    /// The memory from element `offset` on, seen with any shape and strides that stay inside it.
    pub fn strided(
        &self,
        offset: usize,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<TensorView<'_>> {
        let dtype = self.whole.dtype();
        let mut view = TensorView::new(self.whole.device, 0, dtype, shape, Some(strides))?;
        let start = offset.saturating_mul(dtype.size());
        require!(
            start.saturating_add(view.span()) <= self.whole.span(),
            "strides",
            "{strides:?} with shape {shape:?} and offset {offset} pass the end of the tensor"
        );
        view.address = self.whole.address + start as u64;
        Ok(view)
    }

    fn rows(&self) -> Rows {
        Rows::one(self.whole.address, self.whole.span())
    }

    pub(crate) fn write_rows(&self, stream: &Stream, rows: Rows, bytes: &[u8]) -> Result<()> {
        require!(bytes.len() == rows.width * rows.count, "bytes", "must fill the rows");
        if self.admits(stream, rows)? {
            // SAFETY: the rows lie inside this tensor, and `bytes` has their size.
            unsafe { self.device.backend().upload(stream.handle(), rows, bytes)? };
        }
        Ok(())
    }

    pub(crate) fn read_rows(&self, stream: &Stream, rows: Rows) -> Result<Vec<u8>> {
        let mut bytes = vec![0; rows.width * rows.count];
        if self.admits(stream, rows)? {
            // SAFETY: the rows lie inside this tensor, and `bytes` has their size.
            unsafe { self.device.backend().download(stream.handle(), rows, &mut bytes)? };
        }
        Ok(bytes)
    }

    /// Checks a copy, and says whether there is anything to copy.
    fn admits(&self, stream: &Stream, rows: Rows) -> Result<bool> {
        let (ours, theirs) = (self.whole.device, stream.device().facts().id);
        require!(ours == theirs, "stream", "must be on {ours}, as the tensor is, not on {theirs}");
        if rows.width == 0 || rows.count == 0 {
            return Ok(false);
        }
        let end = rows.address + ((rows.count - 1) * rows.pitch + rows.width) as u64;
        let is_inside = rows.address >= self.whole.address
            && end <= self.whole.address + self.whole.span() as u64;
        require!(is_inside, "rows", "must lie inside the tensor");
        Ok(true)
    }
}

impl<'a> From<&'a Tensor> for TensorView<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view()
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        if self.owner.is_none() {
            // SAFETY: `unfilled` allocated it, and every view of it borrowed from `self`.
            unsafe { self.device.backend().free(self.whole.address) }
        }
    }
}
