//! `warpsmith bench collective`, with the flags and the table of MSCCL++'s benchmark.

use std::{path::PathBuf, time::Duration};

use clap::builder::RangedU64ValueParser;
use serde_json::json;

use super::{
    Report, note,
    options::{RanksOption, describe, from_one_to},
    progress,
};
use crate::{
    DType, Deadlines, Error, Group, Result,
    bench::collective::{self, Job, Repeats, Timing, Tuning},
    check::Outcome,
    collective::{
        Accumulation, Algorithm, Collectives, Options,
        algorithm::SUMMED_TYPES,
        table::{Entry, Hardware, Table},
        tuned::{ALL_GATHER, ALL_REDUCE, GATHER_ALGORITHM},
    },
    error::{one_of, require},
    jit::settings,
};

const MAX_REPEATS: u64 = 100_000;
const MAX_RESULT_BYTES: usize = 16 << 30;

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    ranks: RanksOption,
    /// What to time.
    #[arg(long, default_value = ALL_REDUCE, value_parser = [ALL_REDUCE, ALL_GATHER])]
    collective: String,
    /// Elements for each token of a batch.
    #[arg(long, default_value_t = 5120, value_parser = from_one_to(1 << 30))]
    d_model: usize,
    /// float16, bfloat16, float32, int32, uint8, or float8_ and e4m3fn, e4m3fnuz or e4m3b15.
    #[arg(long, default_value = "float16", value_parser = summed_type)]
    dtype: DType,
    /// native, float16 or float32 [default: float16 for e4m3fn and e4m3fnuz, else float32].
    #[arg(long, value_name = "TYPE")]
    accum_type: Option<Accumulation>,
    /// Tokens of each message.
    #[arg(long, value_name = "N,...", value_parser = counts,
        default_value = "1,2,3,4,8,16,24,32,48,64,96,128,256,512,1024,1280,1536,1792,2048,2560,3072,3584,4096")]
    batch_sizes: Counts,
    /// Whether the input lies in the result.
    #[arg(long, default_value = "in-place", value_parser = ["in-place", "out-of-place"])]
    buffer_mode: String,
    /// Use tensors that the other ranks map, in place of ordinary ones.
    #[arg(long)]
    symmetric_memory: bool,
    /// One algorithm for every all-reduce.
    #[arg(long, conflicts_with_all = ["autotune", "config_path"])]
    algorithm: Option<Algorithm>,
    /// A tuning table to choose by.
    #[arg(long, value_name = "FILE")]
    config_path: Option<PathBuf>,
    /// Write that table here, with what --autotune has chosen.
    #[arg(long, value_name = "FILE")]
    write_config: Option<PathBuf>,
    /// Tune each size before timing it.
    #[arg(long)]
    autotune: bool,
    /// Time without checking. Tuning still checks.
    #[arg(long)]
    skip_correctness: bool,
    /// Sets of data to check with.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = from_one_to(100))]
    correctness_iters: usize,
    /// The most scratch for each rank.
    #[arg(long, value_name = "BYTES", default_value = "134217728", value_parser = settings::size)]
    scratch_buffer_size: u64,
    /// Replays before the timing.
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = from_zero())]
    warmup: usize,
    /// Replays that are timed.
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = from_one_to(MAX_REPEATS))]
    graph_launches: usize,
    /// Calls in one graph.
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = from_one_to(MAX_REPEATS))]
    iterations: usize,
    /// --warmup while tuning.
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = from_zero())]
    tune_warmup: usize,
    /// --graph-launches while tuning.
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = from_one_to(MAX_REPEATS))]
    tune_graph_launches: usize,
    /// --iterations while tuning.
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = from_one_to(MAX_REPEATS))]
    tune_iterations: usize,
    /// Blocks to try. Grids that cannot wait all at once are left out.
    #[arg(long, value_name = "N,...", default_value = "1,4,8,16,24,32,48,56,64", value_parser = counts)]
    candidate_nblocks: Counts,
    /// Threads to try.
    #[arg(long, value_name = "N,...", default_value = "256,512,768,1024", value_parser = counts)]
    candidate_nthreads: Counts,
    /// How long a kernel waits for another rank.
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = settings::seconds)]
    deadline: Duration,
}

/// In ascending order, each once.
#[derive(Clone)]
struct Counts(Vec<usize>);

fn counts(text: &str) -> Result<Counts, &'static str> {
    let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
    let count = |item: &str| item.parse().ok().filter(|count| (1..=1 << 30).contains(count));
    let counts: Option<std::collections::BTreeSet<usize>> = items.map(count).collect();
    let counts = counts.filter(|counts| (1..=1024).contains(&counts.len()));
    counts
        .map(|it| Counts(Vec::from_iter(it)))
        .ok_or("it must be a list of up to 1024 numbers from 1 to 2^30")
}

fn from_zero() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(0..=MAX_REPEATS)
}

fn summed_type(text: &str) -> Result<DType, String> {
    let dtype = text.parse().ok().filter(|dtype| SUMMED_TYPES.contains(dtype));
    dtype.ok_or_else(|| format!("it must be {}", one_of(SUMMED_TYPES)))
}

impl Arguments {
    fn job(&self) -> Job {
        let usual = if self.dtype.is_fp8() { Accumulation::Fp16 } else { Accumulation::Fp32 };
        Job {
            gathers: self.collective == ALL_GATHER,
            dtype: self.dtype,
            accumulation: self.accum_type.unwrap_or(usual),
            counts: self.batch_sizes.0.iter().map(|batch| batch * self.d_model).collect(),
            in_place: self.buffer_mode == "in-place",
            is_symmetric: self.symmetric_memory,
            checks: if self.skip_correctness { 0 } else { self.correctness_iters },
            repeats: Repeats {
                warmup: self.warmup,
                launches: self.graph_launches,
                calls: self.iterations,
            },
            tuning: self.autotune.then(|| Tuning {
                repeats: Repeats {
                    warmup: self.tune_warmup,
                    launches: self.tune_graph_launches,
                    calls: self.tune_iterations,
                },
                blocks: self.candidate_nblocks.0.clone(),
                threads: self.candidate_nthreads.0.clone(),
            }),
        }
    }

    fn options(&self, job: &Job) -> Options {
        let summed = if job.gathers { &[][..] } else { &[job.dtype] };
        let mut options = Options::new(summed)
            .accumulation(job.accumulation)
            .scratch_bytes(self.scratch_buffer_size as usize);
        if let Some(path) = &self.config_path {
            options = options.table(path);
        }
        if let Some(algorithm) = self.algorithm {
            options = options.algorithm(algorithm);
        }
        if self.autotune && !job.gathers { options.trying_multicast() } else { options }
    }
}

pub(super) fn run(arguments: &Arguments) -> Outcome<Report> {
    let job = arguments.job();
    let table = arguments.config_path.as_deref().map(Table::open).transpose()?.unwrap_or_default();
    if let Some(path) = &arguments.write_config
        && (path.is_dir()
            || !std::path::absolute(path).is_ok_and(|it| it.parent().is_some_and(|it| it.is_dir())))
    {
        return Err(Error::file(path, "must name a file in a folder that exists").into());
    }
    let deadlines = Deadlines::default().call(arguments.deadline);
    arguments.ranks.run(deadlines, |group, stream| {
        let most = job.counts[job.counts.len() - 1].saturating_mul(job.dtype.size());
        let fits = || {
            let copies = if job.gathers { group.size() } else { 1 };
            require!(
                most <= MAX_RESULT_BYTES / copies,
                "--batch-sizes",
                "times --d-model gives a result of over 16 GiB"
            );
            Ok(())
        };
        fits()?;
        group.agree("starting", &[("flags", format!("{job:?}"))])?;
        let collectives = Collectives::new(group, stream, &arguments.options(&job))?;
        let bar = (group.rank() == 0).then(|| progress(job.counts.len()));
        let step = || bar.iter().for_each(|bar| bar.step());
        let timings = collective::run(&job, (group, stream, &collectives), step)?;
        let is_right = timings.iter().all(|timing| timing.microseconds.is_some());
        let Some(bar) = bar else { return Ok(Report::silent().succeeded_if(is_right)) };
        bar.finish();

        let sweep = Sweep { arguments, job: &job, group, timings };
        if let Some(path) = arguments.write_config.as_ref().filter(|_| is_right) {
            sweep.added_to(table.clone()).save(path)?;
            note(format!("wrote {}", path.display()));
        }
        Ok(sweep.report(collectives.scratch_bytes()).succeeded_if(is_right))
    })
}

struct Sweep<'a> {
    arguments: &'a Arguments,
    job: &'a Job,
    group: &'a Group,
    timings: Vec<Timing>,
}

impl Sweep<'_> {
    fn entries(&self) -> impl Iterator<Item = Entry> {
        self.timings.iter().zip(&self.job.counts).map(|(timing, count)| Entry {
            bytes: count * self.job.dtype.size(),
            algorithm: match self.job.gathers {
                true => GATHER_ALGORITHM.into(),
                false => format!("default_allreduce_{}", timing.choice.algorithm),
            },
            geometry: timing.choice.geometry,
            is_symmetric: self.job.is_symmetric,
            microseconds: timing.microseconds.map(|time| (time * 100.0).round() / 100.0),
        })
    }

    fn added_to(&self, mut table: Table) -> Table {
        let hardware = Hardware::new(&self.group.device().facts().name, self.group.size());
        for entry in self.entries().filter(|_| self.arguments.autotune) {
            table.set(&hardware, &self.arguments.collective, entry);
        }
        table
    }

    fn report(&self, scratch_bytes: usize) -> Report {
        let (Arguments { collective, dtype, .. }, ranks) = (self.arguments, self.group.size());
        let hops = if self.job.gathers { 1.0 } else { 2.0 };
        let bus_factor = if ranks == 1 { 1.0 } else { hops * (ranks - 1) as f64 / ranks as f64 };
        let mut rows = vec![
            "batch msg total algorithm nblocks nthreads time_us algBW_GB/s busBW_GB/s check max_diff mean_diff mismatch"
                .split(' ')
                .map(String::from)
                .collect::<Vec<_>>(),
        ];
        let mut records = Vec::new();
        for ((entry, timing), batch) in
            self.entries().zip(&self.timings).zip(&self.arguments.batch_sizes.0)
        {
            let total = if self.job.gathers { entry.bytes * ranks } else { entry.bytes };
            let speed = timing.microseconds.map(|time| total as f64 / time / 1e3);
            let bus_speed = speed.map(|speed| speed * bus_factor);
            let differences = timing.differences;
            let check =
                differences.map_or("SKIP", |it| if it.mismatches == 0 { "PASS" } else { "FAIL" });
            let (largest, mean) =
                differences.map(|it| (it.largest, it.sum / it.compared as f64)).unzip();
            let count = |count: Option<usize>| count.map_or("auto".into(), |it| it.to_string());
            let fixed = |value: Option<f64>| value.map_or("-".into(), |it| format!("{it:.2}"));
            rows.push(vec![
                batch.to_string(),
                human_size(entry.bytes),
                human_size(total),
                entry.algorithm.clone(),
                count(entry.geometry.blocks),
                count(entry.geometry.threads),
                fixed(timing.microseconds),
                fixed(speed),
                fixed(bus_speed),
                check.into(),
                largest.map_or("-".into(), six_digits),
                mean.map_or("-".into(), six_digits),
                differences.map_or("-".into(), |it| format!("{}/{}", it.mismatches, it.compared)),
            ]);
            records.push(json!({
                "batch": batch, "message_bytes": entry.bytes, "total_bytes": total,
                "algorithm": entry.algorithm, "nblocks": entry.geometry.blocks,
                "nthreads": entry.geometry.threads, "microseconds": timing.microseconds,
                "algorithm_gb_per_second": speed, "bus_gb_per_second": bus_speed, "check": check,
                "max_diff": largest, "mean_diff": mean, "mismatches": differences.map(|it| it.mismatches),
            }));
        }

        let device = self.group.device().to_string();
        let shares = self.group.sharers() > 1;
        let heading = format!(
            "{collective} of {dtype} with {} of scratch, on {}",
            human_size(scratch_bytes),
            describe(self.group)
        );
        let json = json!({
            "device": device, "ranks": ranks, "shares_gpu": shares, "collective": collective,
            "dtype": dtype.name(), "scratch_bytes": scratch_bytes, "timings": records,
        });
        Report::new([heading].into_iter().chain(ruled(&rows)), json)
    }
}

/// The first row is the heading.
fn ruled(rows: &[Vec<String>]) -> Vec<String> {
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows[0].len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}"));
        cells.collect::<Vec<_>>().join(" | ").trim_end().to_owned()
    };
    let mut lines: Vec<String> = rows.iter().map(line).collect();
    lines.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect::<Vec<_>>().join("-+-"));
    lines
}

fn human_size(bytes: usize) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(3);
    let unit = ["B", "KiB", "MiB", "GiB"][power as usize];
    format!("{:.1} {unit}", bytes as f64 / 1024f64.powi(power as i32))
}

fn six_digits(value: f64) -> String {
    format!("{value:.5e}").parse().unwrap_or(value).to_string()
}
