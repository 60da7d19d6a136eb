//! `warpsmith bench gemm`.

use serde_json::json;

use super::{MAX_SIZE, depth, operand_type, table};
use crate::{
    DType, Result,
    bench::gemm,
    check::{Machine, Outcome},
    cli::{
        Report,
        options::{DeviceOption, from_one_to},
        progress,
    },
    error::require,
    ops::{
        Format, Scaling,
        gemm::{
            epilogue::Epilogue,
            shape::{Grouping, Shape},
        },
    },
    packed::Packed,
};

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    #[command(flatten)]
    device: DeviceOption,
    /// bf16, fp16, or fp8 with block scales.
    #[arg(long, default_value = "fp8", value_parser = operand_type)]
    dtype: DType,
    /// Rows, of each group if there are groups.
    #[arg(long, value_delimiter = ',', requires_all = ["n", "k"], value_parser = from_one_to(MAX_SIZE))]
    m: Vec<usize>,
    /// Output channels.
    #[arg(long, requires = "m", value_parser = from_one_to(MAX_SIZE))]
    n: Option<usize>,
    /// Depth.
    #[arg(long, requires = "m", value_parser = depth)]
    k: Option<usize>,
    /// Groups, given by their ends, of uneven sizes that average --m.
    #[arg(long, requires = "m", value_parser = from_one_to(1024))]
    groups: Option<usize>,
    /// A gated GEMM with a result of the operands' type, as in an expert's first half.
    #[arg(long, requires = "m")]
    gated: bool,
    /// Packed weights, such as int4_g32, nvfp4 or mxfp8. With --dtype fp8, in their form for FP8.
    #[arg(long, requires = "m", value_name = "NAME")]
    format: Option<String>,
    /// The same as --format mxfp4.
    #[arg(long, requires = "m", conflicts_with = "format")]
    mxfp4: bool,
    /// One scale for each FP8 tensor, in place of block scales.
    #[arg(long, requires = "m")]
    per_tensor: bool,
    /// Add a bias to each output channel.
    #[arg(long, requires = "m")]
    biased: bool,
    /// Also time this many other tilings, to see how well the planner chooses.
    #[arg(long, value_name = "N", default_value_t = 0)]
    alternatives: usize,
}

impl Arguments {
    fn sizes(&self, machine: Machine) -> Result<Vec<gemm::Size>> {
        let (Some(n), Some(k)) = (self.n, self.k) else {
            return Ok(gemm::Size::usual(machine, self.dtype));
        };
        let (grouping, groups) =
            self.groups.map_or((Grouping::Dense, 1), |groups| (Grouping::Ends, groups));
        let size = |&m: &usize| {
            require!(groups * m <= 1 << 24, "--m", "times --groups may be at most 2^24");
            let mut size = gemm::Size::new(machine, self.dtype, grouping, [groups, m, n, k]);
            let shape = &mut size.shape;
            shape.biased = self.biased;
            if let Some(name) = self.format.as_deref().or(self.mxfp4.then_some("mxfp4")) {
                let half = if self.dtype.is_fp8() { DType::Bf16 } else { self.dtype };
                let stored = Packed::named(name, half)?.format();
                let format =
                    if self.dtype.is_fp8() { stored.for_fp8(machine.target) } else { Some(stored) };
                *shape = Shape { format: format.unwrap_or(stored), ..*shape }.settled();
                let runs = format.is_some() && shape.has_instruction();
                require!(runs, "--dtype", "must be bf16 for {name} on this device");
            }
            if self.per_tensor {
                require!(self.dtype.is_fp8(), "--per-tensor", "needs --dtype fp8");
                shape.a_scaling = Scaling::Row;
                shape.format = if shape.format.is_packed() { shape.format } else { Format::TENSOR };
            }
            if self.gated {
                (shape.epilogue, shape.out) = (Epilogue::of("silu", true), shape.dtype);
                let scaling = if self.per_tensor { Scaling::Tensor } else { Scaling::Block };
                shape.out_scaling = if self.dtype.is_fp8() { scaling } else { Scaling::None };
            }
            Ok(size)
        };
        self.m.iter().map(size).collect()
    }
}

pub(super) fn run(arguments: &Arguments) -> Outcome<Report> {
    let stream = arguments.device.stream()?;
    let sizes = arguments.sizes(Machine::of(&stream))?;
    let mut timings = Vec::new();
    for size in progress(sizes.len()).bar.wrap_iter(sizes.into_iter()) {
        timings.extend(gemm::run(&stream, size, arguments.alternatives)?);
    }
    let heading =
        format!("{:<58} {:>6} {:>9} {:>8} {:>6}  tiling", "shape", "M", "us", "TFLOP/s", "TB/s");
    let rows = timings.iter().map(|timing| {
        let gemm::Timing { shape, m, microseconds, teraflops, terabytes_per_second, tiling, planned } = timing;
        let mark = if *planned { "" } else { " (alternative)" };
        format!("{shape:<58} {m:>6} {microseconds:>9.1} {teraflops:>8.0} {terabytes_per_second:>6.2}  {tiling}{mark}")
    });
    Ok(table(&stream, heading, rows, json!(timings)))
}
