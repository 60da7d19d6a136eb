//! The handles that users hold: devices, streams, graphs and tensors.

mod device;
mod stream;
mod tensor;

pub(crate) use self::stream::{Launch, Step};
pub use self::{
    device::Device,
    stream::{Graph, Stream},
    tensor::Tensor,
};
