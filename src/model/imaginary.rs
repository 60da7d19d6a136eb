//! Tensors that exist only as addresses, for planning without a device.

use std::cell::Cell;

use crate::{
    DType, Operand, Result, TensorView, mxfp4,
    ops::{SCALE_BLOCK, Scaling},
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
        self.operand(dtype, shape, scaling, 1)
    }

    pub fn weights(
        &self,
        dtype: DType,
        shape: &[usize],
        scaling: Scaling,
    ) -> Result<Operand<'static>> {
        if scaling != Scaling::Mxfp4 {
            return self.operand(dtype, shape, scaling, SCALE_BLOCK);
        }
        let (lead, sides) = shape.split_at(shape.len() - 2);
        let packed = [lead, &mxfp4::packed_shape(sides[0], sides[1])].concat();
        mxfp4::weights_for(dtype, self.tensor(DType::Uint8, &packed)?, sides[0], sides[1])
    }

    fn operand(
        &self,
        dtype: DType,
        shape: &[usize],
        scaling: Scaling,
        block_rows: usize,
    ) -> Result<Operand<'static>> {
        let (lead, sides) = shape.split_at(shape.len() - 2);
        let sides = match scaling {
            Scaling::Block => [sides[0].div_ceil(block_rows), sides[1].div_ceil(SCALE_BLOCK)],
            Scaling::Row => [sides[0], 1],
            _ => [1, 1],
        };
        let scales = dtype.is_fp8().then(|| self.tensor(DType::Fp32, &[lead, &sides].concat()));
        Ok(Operand { scales: scales.transpose()?, ..self.tensor(dtype, shape)?.into() })
    }
}
