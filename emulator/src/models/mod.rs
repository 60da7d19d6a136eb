//! What each instruction does. Models follow the vendors' ISA documents, whose sections they name.
//! An opcode is matched whole, so a form that nobody has modelled is refused instead of guessed.

pub mod amd;
mod atomic;
pub mod barrier;
pub mod buffer;
pub mod copy;
mod matrix;
mod nvidia;
mod predicated;
mod system;
pub mod tcgen05;
pub mod wgmma;

use crate::{
    Result,
    machine::{Flow, Machine},
    provenance::untagged,
    site::{Frame, Input},
};

pub const MAX_WARP_SIZE: usize = 64;
/// What language/tensor.cuh calls with a tensor's address and four indices.
pub const INDEX_IS_OUTSIDE: &str = "ws_index_is_outside";
/// What language/pipeline.cuh calls with 1 as one starts, and with 0 as it ends.
pub const IN_PIPELINE: &str = "ws_in_pipeline";
/// Stands for an asm statement with no instruction, which only pins its operands.
pub const EMPTY: &str = "(empty)";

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
    RtxBlackwell,
    OtherNvidia,
    Cdna3,
    Cdna4,
}

impl Architecture {
    pub fn named(target: &str) -> Self {
        match target {
            "sm_90a" => Self::Hopper,
            "sm_100a" | "sm_103" => Self::Blackwell,
            "sm_120" | "sm_121" => Self::RtxBlackwell,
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
    match opcode {
        "llvm.trap" => return Some(Model::Thread(|_, _| Err("traps".into()))),
        INDEX_IS_OUTSIDE => return Some(Model::Thread(refuse_index)),
        IN_PIPELINE => return Some(Model::Thread(note_pipeline)),
        EMPTY => return Some(Model::Thread(|_, frame| keep(&[frame]))),
        _ => {}
    }
    let common = || {
        let all =
            [nvidia::find, barrier::find, copy::find, system::find, atomic::find, predicated::find];
        all.iter().find_map(|find| find(opcode))
    };
    match architecture {
        Architecture::Hopper => common().or_else(|| wgmma::find(opcode)),
        Architecture::Blackwell => common().or_else(|| tcgen05::find(opcode)),
        Architecture::RtxBlackwell => common().or_else(|| nvidia::find_block_scaled(opcode)),
        Architecture::OtherNvidia => common(),
        Architecture::Cdna3 | Architecture::Cdna4 => amd::find(opcode, architecture),
    }
}

/// For instructions that only order memory or tune the hardware: one host thread has no such needs.
const NO_EFFECT: Model = Model::Thread(|_, _| Ok(Flow::Continue));
/// The same, for those that the whole warp must reach together.
const MEETING: Model = Model::Warp(|_, _| Ok(Flow::Continue));

fn refuse_index(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let indices = [2, 3, 4, 5].map(|operand| frame.u64(operand) as i64);
    let place = match untagged(frame.u64(1)).1.and_then(|index| machine.tensors.get(index)) {
        Some(tensor) => tensor.outside(&machine.kernel.parameters[tensor.argument], indices),
        None => format!("{indices:?} of a tensor that is empty, left out or another rank's"),
    };
    Err(format!("indexes out of bounds, at {place}"))
}

fn note_pipeline(machine: &mut Machine<'_>, frame: Frame) -> Result<Flow> {
    let (is_in, starts) = (&mut machine.threads[frame.thread].is_in_pipeline, frame.u32(1) != 0);
    match std::mem::replace(is_in, starts) && starts {
        true => Err("starts a pipeline within another, whose shared memory it would take".into()),
        false => Ok(Flow::Continue),
    }
}

/// For an instruction that names registers, and leaves them as they are.
fn keep(lanes: &[Frame]) -> Result<Flow> {
    for (frame, &result) in
        lanes.iter().flat_map(|it| it.site.results.iter().map(move |of| (it, of)))
    {
        let words = if let Input::Words(_, count) = result.input { count } else { 0 };
        (0..words).for_each(|word| frame.write(result, word, frame.read(result, word)));
    }
    Ok(Flow::Continue)
}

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
