//! `warpsmith bench mlp`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::json;

use super::{MAX_SIZE, depth};
use crate::{
    DType, Deadlines, Error, Group, Result, Stream,
    bench::{
        mlp::{Bench, Size, require_memory},
        roofline::{self, Point, Roofs},
    },
    check::{Machine, Outcome},
    cli::{
        Report,
        options::{RanksOption, describe, from_one_to},
        progress,
    },
    error::require,
};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Name {
    /// One MLP of 8192 by 8192.
    Dense,
    /// gpt-oss with twice its hidden size: 128 experts of 5760 by 5760, top 4.
    #[value(name = "gpt-oss-x2")]
    GptOssX2,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Type {
    Fp8,
    Bf16,
    Fp16,
    /// For weights only.
    #[value(alias = "mxfp4")]
    Mx4,
}

fn word(value: &impl clap::ValueEnum) -> String {
    value.to_possible_value().map(|it| it.get_name().to_owned()).unwrap_or_default()
}

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    #[command(flatten)]
    ranks: RanksOption,
    /// The layer and the sweep.
    #[arg(long, value_enum, default_value = "gpt-oss-x2")]
    name: Name,
    /// MXFP4 weights in place of FP8. The activations are bf16, or FP8 on sm_100a, sm_103 and gfx950.
    #[arg(long)]
    quantized: bool,
    /// Shards of each expert. A single rank times one of them.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = from_one_to(1024))]
    tp: usize,
    /// Shards of the experts. A single rank times one of them.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = from_one_to(1024))]
    ep: usize,
    /// Channels of a token.
    #[arg(long, value_name = "N", value_parser = depth)]
    dim1: Option<usize>,
    /// Channels of the gate and up projections together.
    #[arg(long, value_name = "N", value_parser = depth)]
    dim2: Option<usize>,
    /// Experts of the model; 1 is a dense MLP.
    #[arg(long, value_name = "N", value_parser = from_one_to(1024))]
    experts: Option<usize>,
    /// Experts for each token.
    #[arg(long, value_name = "N", value_parser = from_one_to(32))]
    top_k: Option<usize>,
    /// Tokens for each expert, on average.
    #[arg(long, value_name = "N", num_args = 1.., value_delimiter = ',', value_parser = from_one_to(MAX_SIZE))]
    batch_sizes: Vec<usize>,
    /// Of the activations.
    #[arg(long, value_enum, ignore_case = true)]
    x_dtype: Option<Type>,
    /// Of the weights.
    #[arg(long, value_enum, ignore_case = true)]
    w_dtype: Option<Type>,
    /// Time batch-invariant calls.
    #[arg(long)]
    batch_invariant: bool,
    /// Gets a table such as dense/fp8x-fp8w-TP1-EP1.csv, and its picture.
    #[arg(long, value_name = "DIR", default_value = "logs")]
    out: PathBuf,
    /// Draw this table too. May be repeated.
    #[arg(long, value_name = "CSV")]
    overlay: Vec<PathBuf>,
}

impl Arguments {
    /// Of the activations and of the weights.
    fn types(&self, machine: Machine) -> [Type; 2] {
        let usual = if self.quantized { Type::Mx4 } else { self.x_dtype.unwrap_or(Type::Fp8) };
        let weights = self.w_dtype.unwrap_or(usual);
        let for_mx4 = if machine.has_scaled_mma() { Type::Fp8 } else { Type::Bf16 };
        [self.x_dtype.unwrap_or(if weights == Type::Mx4 { for_mx4 } else { weights }), weights]
    }

    fn size(&self, machine: Machine, ranks: usize) -> Result<Size> {
        let (side, experts, top_k) =
            if self.name == Name::Dense { (8192, 1, 1) } else { (5760, 128, 4) };
        let (dim2, experts) = (self.dim2.unwrap_or(side), self.experts.unwrap_or(experts));
        let (top_k, tp, ep) = (self.top_k.unwrap_or(experts.min(top_k)), self.tp, self.ep);
        require!(ranks == 1 || ranks == tp * ep, "--tp", "times --ep must be the {ranks} ranks");
        require!(top_k <= experts, "--top-k", "must be at most the {experts} experts");
        require!(experts.is_multiple_of(ep), "--ep", "must divide the {experts} experts");
        require!(
            dim2.is_multiple_of(16 * tp),
            "--dim2",
            "must be a multiple of 16 x --tp, not {dim2}"
        );
        let dtype = match self.types(machine) {
            [Type::Fp8, Type::Mx4] if !machine.has_scaled_mma() => {
                return Err(Error::argument("--x-dtype", "must be bf16 for mx4 on this device"));
            }
            [Type::Fp8, Type::Fp8 | Type::Mx4] => machine.target.fp8(),
            [Type::Bf16, Type::Bf16 | Type::Mx4] => DType::Bf16,
            [Type::Fp16, Type::Fp16] => DType::Fp16,
            _ => {
                return Err(Error::argument(
                    "--x-dtype",
                    "must be that of the weights, or fp8 or bf16 for mx4",
                ));
            }
        };
        let (hidden, is_mxfp4) = (self.dim1.unwrap_or(side), self.types(machine)[1] == Type::Mx4);
        Ok(Size { dtype, is_mxfp4, hidden, intermediate: dim2 / tp / 2, experts, top_k, ep, ranks })
    }

    fn batches(&self) -> Vec<usize> {
        let octave = |low: usize| (low..2 * low).step_by((low / 4).min(32));
        let mut batches = match self.name {
            _ if !self.batch_sizes.is_empty() => self.batch_sizes.clone(),
            Name::Dense => (128..8192).step_by(128).collect(),
            Name::GptOssX2 => (2..10).flat_map(|power| octave(1 << power)).collect(),
        };
        batches.sort_unstable();
        batches.dedup();
        batches
    }
}

pub(super) fn run(arguments: &Arguments) -> Outcome<Report> {
    arguments.ranks.run(Deadlines::default(), |group, stream| run_rank(arguments, group, stream))
}

fn run_rank(arguments: &Arguments, group: &Group, stream: &mut Stream) -> Outcome<Report> {
    let label = |path: &Path| path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let overlays =
        arguments.overlay.iter().map(|path| Ok((label(path), roofline::read_csv(path)?)));
    let overlays: Vec<(String, Vec<Point>)> = overlays.collect::<Result<_>>()?;
    stream.set_batch_invariant(arguments.batch_invariant);
    let machine = Machine::of(stream);
    let (size, batches) = (arguments.size(machine, group.size())?, arguments.batches());
    let largest = batches.last().map_or(0.0, |&batch| size.device_bytes(batch));
    require_memory(stream, largest.max(Roofs::sizes(stream).0 as f64))?;

    let ([x, w], name) = (arguments.types(machine).map(|it| word(&it)), word(&arguments.name));
    let (folder, stem) =
        (arguments.out.join(&name), format!("{x}x-{w}w-TP{}-EP{}", arguments.tp, arguments.ep));
    fs::create_dir_all(&folder).map_err(|error| Error::file(&folder, error))?;
    let roofs = (group.rank() == 0).then(|| Roofs::measure(stream, size.dtype)).transpose()?;
    group.together("measuring the roofs", Ok(()))?;
    let (mut bench, bar) =
        (Bench::new(group, stream, size)?, roofs.map(|_| progress(batches.len())));
    let step = |_: &Point| bar.iter().for_each(|bar| bar.step());
    let points = batches.iter().map(|&batch| bench.run(batch).inspect(step));
    let points: Vec<Point> = points.collect::<Outcome<_>>()?;
    let Some((roofs, bar)) = roofs.zip(bar) else { return Ok(Report::silent()) };
    bar.finish();

    let csv = folder.join(format!("{stem}.csv"));
    fs::write(&csv, roofline::to_csv(&points)).map_err(|error| Error::file(&csv, error))?;
    let title = format!("{name} {stem} on {}", stream.device().facts().name);
    let series = [vec![("Warpsmith".to_owned(), points.clone())], overlays].concat();
    let png = plot(csv.with_extension("png"), &title, size.experts == 1, &series, roofs)?;

    let row = |point: &Point| {
        let (microseconds, flops, bytes) =
            (point.time_ns / 1e5, point.teraflops(), point.terabytes_per_second());
        format!("{:>6} {microseconds:>10.1} {flops:>8.1} {bytes:>6.2}", point.x)
    };
    let [csv, png] = [Some(csv), png].map(|path| path.map(|path| path.display().to_string()));
    let mut lines =
        vec![format!("on {}", describe(group)), " batch         us  TFLOP/s   TB/s".into()];
    lines.extend(points.iter().map(row));
    lines.push(format!(
        "roofs: {:.0} TFLOP/s, {:.2} TB/s",
        roofs.teraflops, roofs.terabytes_per_second
    ));
    lines.extend([&csv, &png].into_iter().flatten().map(|path| format!("wrote {path}")));
    let device = stream.device().to_string();
    Ok(Report::new(
        lines,
        json!({ "device": device, "points": points, "roofs": roofs, "csv": csv, "png": png }),
    ))
}

type Series = [(String, Vec<Point>)];

#[cfg(feature = "plot")]
fn plot(
    path: PathBuf,
    title: &str,
    is_dense: bool,
    series: &Series,
    roofs: Roofs,
) -> Result<Option<PathBuf>> {
    let x_label = if is_dense { "tokens" } else { "tokens for each expert" };
    crate::bench::plot::draw(&path, title, x_label, series, roofs)
        .map_err(|why| Error::file(&path, why))?;
    Ok(Some(path))
}

#[cfg(not(feature = "plot"))]
fn plot(_: PathBuf, _: &str, _: bool, _: &Series, _: Roofs) -> Result<Option<PathBuf>> {
    super::note("no picture is drawn, as this program was built without the `plot` feature".into());
    Ok(None)
}
