//! What each instruction does. Models follow the vendors' ISA documents, whose sections they name.
//! An opcode is matched whole, so a form that nobody has modelled is refused instead of guessed.

pub mod amd;
pub mod barrier;
pub mod copy;
mod matrix;
mod nvidia;
mod system;
pub mod tcgen05;
pub mod wgmma;

use crate::{
    Result,
    machine::{Flow, Machine},
    site::Frame,
};

pub const MAX_WARP_SIZE: usize = 64;

#[derive(Clone, Copy)]
pub enum Model {
    Thread(fn(&mut Machine<'_>, Frame) -> Result<Flow>),
    /// Runs once, when every lane of the warp has reached it.
    Warp(fn(&mut Machine<'_>, &[Frame]) -> Result<Flow>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    Hopper,
    Blackwell,
    OtherNvidia,
    Cdna3,
    Cdna4,
}

impl Architecture {
    pub fn named(target: &str) -> Self {
        match target {
            "sm_90a" => Self::Hopper,
            "sm_100a" => Self::Blackwell,
            "gfx942" => Self::Cdna3,
            "gfx950" => Self::Cdna4,
            _ => Self::OtherNvidia,
        }
    }

    fn is_amd(self) -> bool {
        matches!(self, Self::Cdna3 | Self::Cdna4)
    }

    pub fn warp_size(self) -> usize {
        if self.is_amd() { 64 } else { 32 }
    }
}

pub fn find(opcode: &str, architecture: Architecture) -> Option<Model> {
    if opcode == "llvm.trap" {
        return Some(Model::Thread(|_, _| Err("traps".into())));
    }
    let common = || {
        [nvidia::find, barrier::find, copy::find, system::find].iter().find_map(|find| find(opcode))
    };
    match architecture {
        Architecture::Hopper => common().or_else(|| wgmma::find(opcode)),
        Architecture::Blackwell => common().or_else(|| tcgen05::find(opcode)),
        Architecture::OtherNvidia => common(),
        Architecture::Cdna3 | Architecture::Cdna4 => amd::find(opcode, architecture),
    }
}

/// For instructions that only order memory or tune the hardware: one host thread has no such needs.
const NO_EFFECT: Model = Model::Thread(|_, _| Ok(Flow::Continue));
/// The same, for those that the whole warp must reach together.
const MEETING: Model = Model::Warp(|_, _| Ok(Flow::Continue));

/// Sets an instruction's first operand.
fn give(frame: Frame, value: u32) -> Result<Flow> {
    frame.set(0, value);
    Ok(Flow::Continue)
}

/// Gives a thread its block's index along an axis.
fn give_block(machine: &Machine<'_>, frame: Frame, axis: usize) -> Result<Flow> {
    let (extents, block) = (machine.launch.extents, machine.threads[frame.thread].block);
    give(
        frame,
        machine.blocks[block].index / extents[..axis].iter().product::<u32>() % extents[axis],
    )
}

fn give_all(lanes: &[Frame], value: impl Fn(usize, &Frame) -> u32) -> Result<Flow> {
    lanes.iter().enumerate().for_each(|(lane, frame)| frame.set(0, value(lane, frame)));
    Ok(Flow::Continue)
}

/// The approximate instructions of both vendors flush subnormal results to zero.
fn flushed(value: f32) -> u32 {
    if value.is_subnormal() { 0f32.copysign(value) } else { value }.to_bits()
}

/// An asynchronous instruction leaves one of these NaNs in each register that it will write, and
/// its wait puts the value there. So a result that is read too early is NaN.
const TOKEN: u32 = 0x7fa0_0000;

fn token_number(bits: u32) -> Option<usize> {
    (bits & 0xfff0_0000 == TOKEN).then_some((bits & 0xf_ffff) as usize)
}
