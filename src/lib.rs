//! GPU kernels for mixture-of-experts inference, compiled at first use and cached by hash.
//!
//! Open a [`Device`], make a [`Stream`], and run a [`Gemm`] or a [`moe::Layer`] on it. Ops take
//! [`TensorView`]s, of a [`Tensor`] or of memory allocated elsewhere. They check their arguments
//! on the host, and never allocate device memory or wait for the device, so all of them can be
//! captured in a [`Graph`]. A [`kernel::Kernel`] is one of your own.
//!
//! The driver and the compiler are found at run time: the crate builds and loads without either.

// Some internals serve the command alone.
#![cfg_attr(not(feature = "serve"), allow(dead_code, unused_imports))]

#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
mod manual {}

mod cache;
mod compiler;
mod config;
mod device;
mod dtype;
mod error;
#[doc(hidden)]
pub mod fork;
mod fp8;
#[cfg(test)]
mod fp8_tests;
mod group;
#[doc(hidden)]
pub mod interrupt;
mod jit;
pub mod kernel;
mod locate;
mod model;
mod ops;
mod parallel;
mod platform;
mod resources;
mod runtime;
mod sync;
mod target;
mod template;
#[cfg(test)]
mod testing;
mod text;
mod view;

#[cfg(feature = "cli")]
mod bench;
#[cfg(feature = "cli")]
mod check;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "log")]
#[doc(hidden)]
pub mod log;
#[cfg(feature = "serve")]
mod serve;

pub(crate) use self::target::Target;
pub use self::{
    dtype::DType,
    error::{Error, Result},
    group::{Deadlines, Group},
    jit::{Stats, stats},
    model::{Model, Weights},
    ops::{
        Operand, collective, engram, ep,
        gemm::{Activation, Gemm, Groups},
        moe, mxfp4, pack, packed, padded_pitch, quantize, to_fnuz,
    },
    runtime::{Device, Graph, Stream, Tensor},
    view::TensorView,
};
