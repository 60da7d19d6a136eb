//! `warpsmith bench collective`, with the flags and the table of MSCCL++'s benchmark.

mod sweep;

use std::{path::PathBuf, time::Duration};

use clap::builder::RangedU64ValueParser;

use self::sweep::Sweep;
use crate::{
    DType, Deadlines, Error, Result,
    bench::collective::{self, Job, Repeats, Tuning},
    check::Outcome,
    cli::{
        Report, note,
        options::{RanksOption, from_one_to},
        progress,
    },
    collective::{
        Accumulation, Algorithm, Collectives, Options,
        algorithm::SUMMED_TYPES,
        table::Table,
        tuned::{ALL_GATHER, ALL_REDUCE},
    },
    error::{one_of, require},
    jit::settings,
};

const MAX_REPEATS: u64 = 100_000;
const MAX_RESULT_BYTES: usize = 16 << 30;

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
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
    // What a table holds for other sizes and machines must not be lost to this sweep.
    let to_extend = arguments
        .write_config
        .as_deref()
        .filter(|path| path.metadata().is_ok_and(|it| it.is_file() && it.len() > 0));
    let table = match to_extend {
        Some(path) => Table::open(path)?.overlaid(table),
        None => table,
    };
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
