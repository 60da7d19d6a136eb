//! A bias, whose type and stride kernels learn at run time.

use super::{
    MAX_EXTENT, Work,
    rules::{Checked, FLOATS, Name},
};
use crate::{DType, Result, TensorView, device::Argument, error::require};

impl Work {
    /// A bias for each output channel of `weights`.
    pub(super) fn check_bias<'a>(
        &self,
        weights: Checked<'_>,
        bias: TensorView<'a>,
    ) -> Result<Checked<'a>> {
        let shape = &weights.shape()[..weights.shape().len() - 1];
        let bias = self.check(Name::BiasOf(weights.name.tensor()), bias)?.of_type(&FLOATS)?;
        require!(
            bias.steps()[2] < MAX_EXTENT,
            bias.name,
            "must have a stride under 2^30 between channels, not strides {:?}",
            bias.strides()
        );
        bias.of_shape(&["groups", "channels"][2 - shape.len()..], shape)
    }
}

/// The view that `read_bias` in stored.cuh takes, with strides in bytes.
pub(super) fn view(bias: Option<TensorView<'_>>) -> Argument {
    bias.map_or(None.into(), |bias| Argument::units_of(bias, 1))
}

/// Its `BiasType`.
pub(super) fn kind(bias: Option<TensorView<'_>>) -> Argument {
    Argument::Int32(match bias.map(|bias| (bias.dtype(), bias.steps()[2])) {
        None | Some((DType::Fp32, 1)) => 0,
        Some((DType::Fp32, _)) => 1,
        Some((DType::Bf16, _)) => 2,
        Some(_) => 3,
    })
}
