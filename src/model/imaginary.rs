//! Tensors that exist only as addresses, for planning without a device.

use std::cell::Cell;

use crate::{
    DType, Operand, Result, TensorView, mxfp4,
    ops::{
        Format, Scaling, Work,
        format::RowScales,
        packed::{Packed, Source},
    },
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
        if let Some(packed) = Packed::of(format, dtype)? {
            let memory =
                self.tensor(DType::Uint8, &[lead, &packed.shape(sides[0], sides[1])].concat())?;
            let scales = format.has_channel_scales().then(|| self.tensor(DType::Fp32, &[1]));
            return packed.weights(memory, sides, scales.transpose()?);
        }
        let scales = [lead, &format.blocks(sides)].concat();
        let scales = dtype.is_fp8().then(|| self.tensor(DType::Fp32, &scales));
        Ok(Operand { scales: scales.transpose()?, ..self.tensor(dtype, shape)?.into() })
    }

    /// What turns a checkpoint's weights into the `packed` form. Only their types choose kernels.
    pub fn plan_packing(&self, work: &mut Work, packed: Packed) -> Result<()> {
        let ([n, k], format, packing) = ([16, 128], packed.format(), packed.packing());
        let codes = self.tensor(packed.code_type(), &[n, k / packed.codes_per_byte()])?;
        let to = self.tensor(DType::Uint8, &packed.shape(n, k))?;
        let blocks = |dtype| self.tensor(dtype, &format.blocks([n, k]));
        for &scale in packing.scale_types {
            let mut source = Source::new(codes, blocks(scale)?);
            if packing.zero_points == Some(true) {
                source = source.zero_points(blocks(DType::Uint8)?);
            }
            if packing.row_scales == RowScales::Derived {
                source = source
                    .writing(self.tensor(DType::Fp32, &[n])?, self.tensor(DType::Int32, &[1])?);
            }
            packed.plan_pack(work, &source, to)?;
        }
        if format == mxfp4::FORMAT {
            mxfp4::plan_unpack(work, &Source::new(codes, blocks(DType::Uint8)?), to)?;
        }
        Ok(())
    }
}
