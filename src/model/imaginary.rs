//! Tensors that exist only as addresses, for planning without a device.

use std::cell::Cell;

use crate::{
    DType, Operand, Result, TensorView,
    ops::{Format, Scaling, packed::Packed},
    padded_pitch,
    view::DeviceId,
};

/// No two of its tensors overlap.
#[derive(Default)]
pub(super) struct Imaginary {
    used: Cell<u64>,
}

impl Imaginary {
    /// With padded rows.
    pub fn tensor(&self, dtype: DType, shape: &[usize]) -> Result<TensorView<'static>> {
        let pitch = padded_pitch(dtype, shape[shape.len() - 1]);
        let strides = [shape[shape.len().saturating_sub(2)].saturating_mul(pitch), pitch, 1];
        let (address, strides) = (self.used.get() + 256, &strides[3 - shape.len()..]);
        let view = TensorView::new(DeviceId::Imaginary, address, dtype, shape, Some(strides))?;
        self.used.set((address + view.span() as u64).next_multiple_of(256));
        Ok(view)
    }

    /// Activations, or a result.
    pub fn rows(
        &self,
        dtype: DType,
        shape: &[usize],
        scaling: Scaling,
    ) -> Result<Operand<'static>> {
        self.weights(dtype, shape, scaling.format())
    }

    pub fn weights(
        &self,
        dtype: DType,
        shape: &[usize],
        format: Format,
    ) -> Result<Operand<'static>> {
        let (lead, sides) =
            (&shape[..shape.len() - 2], [shape[shape.len() - 2], shape[shape.len() - 1]]);
        if let Some(packed) = Packed::of(format) {
            let memory =
                self.tensor(DType::Uint8, &[lead, &packed.shape(sides[0], sides[1])].concat())?;
            return packed.weights(memory, sides, dtype.is_fp8());
        }
        let scales = [lead, &format.blocks(sides)].concat();
        let scales = dtype.is_fp8().then(|| self.tensor(DType::Fp32, &scales));
        Ok(Operand { scales: scales.transpose()?, ..self.tensor(dtype, shape)?.into() })
    }
}
