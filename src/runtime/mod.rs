//! The handles that users hold: devices, streams, graphs and tensors.

mod device;
mod step;
mod stream;
mod tensor;

pub use self::{
    device::Device,
    stream::{Graph, Stream},
    tensor::Tensor,
};
pub(crate) use self::{
    device::Verdict,
    step::{Launch, Named, Step, arguments},
};
