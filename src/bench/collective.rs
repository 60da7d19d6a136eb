//! One rank's part in checking, tuning and timing a collective over a sweep of sizes.

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use crate::{
    DType, Group, Result, Stream, Tensor, TensorView,
    check::collective::Sums,
    collective::{
        Accumulation, Algorithm, Collectives,
        plan::{Choice, Geometry},
    },
    device::Rows,
    jit::tune::{self, Contest},
};

/// A prime number of elements after which the data repeat, to keep the reference quick.
const PERIOD: usize = 65_521;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Repeats {
    pub warmup: usize,
    pub launches: usize,
    /// In one graph.
    pub calls: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Tuning {
    pub repeats: Repeats,
    pub blocks: Vec<usize>,
    pub threads: Vec<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct Job {
    pub gathers: bool,
    pub dtype: DType,
    pub accumulation: Accumulation,
    /// Elements of one rank's input, in ascending order.
    pub counts: Vec<usize>,
    pub in_place: bool,
    pub is_symmetric: bool,
    /// Sets of data to check with.
    pub checks: usize,
    pub repeats: Repeats,
    pub tuning: Option<Tuning>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Differences {
    pub largest: f64,
    pub sum: f64,
    pub mismatches: usize,
    pub compared: usize,
}

impl Differences {
    fn and(self, other: Self) -> Self {
        Self {
            largest: self.largest.max(other.largest),
            sum: self.sum + other.sum,
            mismatches: self.mismatches + other.mismatches,
            compared: self.compared + other.compared,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    /// An all-gather has only its geometry.
    pub choice: Choice,
    /// The slowest rank's, if the result was right.
    pub microseconds: Option<f64>,
    /// Over all ranks.
    pub differences: Option<Differences>,
}

/// One period of every rank's input.
struct Data {
    inputs: Vec<Vec<u8>>,
    sums: Sums,
}

impl Data {
    /// Of the sizes that MSCCL++ checks with, so that FP8 sums stay in range.
    fn new(job: &Job, ranks: usize, set: usize) -> Self {
        let dtype = job.dtype;
        let bound =
            if dtype == DType::E4m3b15 && !job.gathers { 1.875 / ranks as f64 } else { 1.0 };
        let input = |rank| {
            let mut rng = Rng::with_seed(((set + 1) * 1_000_003 + rank) as u64);
            let mut bytes = vec![0; PERIOD.min(job.counts[job.counts.len() - 1]) * dtype.size()];
            for element in bytes.chunks_exact_mut(dtype.size()) {
                let value = match dtype {
                    DType::Int32 => rng.i8(-1..=1).into(),
                    DType::Uint8 => rng.u8(..2).into(),
                    _ => bound.min(1.0) * (2.0 * rng.f64() - 1.0),
                };
                dtype.encode(value, element);
            }
            bytes
        };
        let inputs: Vec<Vec<u8>> = (0..ranks).map(input).collect();
        Self { sums: Sums::new(dtype, job.accumulation, &inputs), inputs }
    }
}

/// The timings, as far as the first wrong result. Every rank gets the same.
pub(crate) fn run(
    job: &Job,
    (group, stream, collectives): (&Group, &Stream, &Collectives),
    after_each: impl Fn(),
) -> Result<Vec<Timing>> {
    let most = job.counts[job.counts.len() - 1];
    let tensor = |count: usize| match job.is_symmetric {
        true => group.zeros(stream, job.dtype, &[count]),
        false => group.together("allocating", Tensor::zeros(stream, job.dtype, &[count])),
    };
    let out = tensor(if job.gathers { most * group.size() } else { most })?;
    let input = (!job.in_place).then(|| tensor(most)).transpose()?;
    let data: Vec<Data> =
        (0..job.checks.max(1)).map(|set| Data::new(job, group.size(), set)).collect();

    let mut timings = Vec::new();
    for &count in &job.counts {
        let tensors = [input.as_ref().unwrap_or(&out), &out];
        let mut size = Size { job, group, stream, collectives, data: &data, tensors, count };
        let usual = size.usual();
        let choice = match &job.tuning {
            None => usual,
            Some(tuning) => {
                let candidates = size.candidates(usual, tuning);
                tune::choose(&mut size, &candidates)?.map_or(usual, |(index, _)| candidates[index])
            }
        };
        let own = (job.checks > 0).then(|| size.compare(choice)).transpose();
        let differences =
            group.share("checking", own)?.into_iter().flatten().reduce(Differences::and);
        let is_right = differences.is_none_or(|it| it.mismatches == 0);
        let own = is_right.then(|| size.time(choice, job.repeats)).transpose()?;
        timings.push(Timing {
            choice,
            microseconds: own.map(|it| size.worst(it)).transpose()?,
            differences,
        });
        after_each();
        if !is_right {
            break;
        }
    }
    Ok(timings)
}

struct Size<'a> {
    job: &'a Job,
    group: &'a Group,
    stream: &'a Stream,
    collectives: &'a Collectives,
    data: &'a [Data],
    /// They hold the input and the result.
    tensors: [&'a Tensor; 2],
    count: usize,
}

impl Size<'_> {
    fn bytes(&self) -> usize {
        self.count * self.job.dtype.size()
    }

    fn usual(&self) -> Choice {
        let (job, bytes) = (self.job, self.bytes());
        let mut choice = self.collectives.choice(job.dtype, bytes, job.is_symmetric);
        if job.gathers {
            choice = Choice {
                algorithm: Algorithm::Fullmesh,
                geometry: self.collectives.gather_geometry(bytes, job.is_symmetric),
            };
        }
        choice
    }

    /// Algorithms are tried only at sizes where they have a chance.
    fn candidates(&self, usual: Choice, tuning: &Tuning) -> Vec<Choice> {
        let has_a_chance = |algorithm: &Algorithm| match algorithm {
            _ if self.job.gathers => *algorithm == usual.algorithm,
            Algorithm::AllpairPacket | Algorithm::NvlsPacket => self.bytes() <= 1 << 20,
            Algorithm::Packet => self.bytes() <= 4 << 20,
            Algorithm::RsagZeroCopy | Algorithm::NvlsZeroCopy => {
                self.job.is_symmetric || self.bytes() > 32 << 10
            }
            Algorithm::Fullmesh => self.bytes() > 32 << 10,
        };
        let grids = tuning.blocks.iter().flat_map(|&blocks| {
            tuning
                .threads
                .iter()
                .map(move |&threads| Geometry { blocks: Some(blocks), threads: Some(threads) })
        });
        let geometries: Vec<Geometry> =
            grids.chain([Geometry::default()]).filter(|&it| self.collectives.admits(it)).collect();
        let others = Algorithm::ALL
            .into_iter()
            .filter(has_a_chance)
            .filter(|&it| self.collectives.offers(it, self.job.dtype))
            .flat_map(|algorithm| {
                geometries.iter().map(move |&geometry| Choice { algorithm, geometry })
            });
        [usual].into_iter().chain(others.filter(|&it| it != usual)).collect()
    }

    fn views(&self) -> Result<[TensorView<'_>; 2]> {
        let (rank, ranks) =
            if self.job.gathers { (self.group.rank(), self.group.size()) } else { (0, 1) };
        let start = if self.job.in_place { rank * self.count } else { 0 };
        Ok([
            self.tensors[0].strided(start, &[self.count], &[1])?,
            self.tensors[1].strided(0, &[ranks * self.count], &[1])?,
        ])
    }

    fn call(&self, choice: Choice) -> Result<()> {
        let [input, out] = self.views()?;
        match self.job.gathers {
            true => self.collectives.all_gather_by(self.stream, Some(choice.geometry), input, out),
            false => self.collectives.all_reduce_by(self.stream, Some(choice), input, out),
        }
    }

    /// Poisons the result, and writes the input.
    fn load(&self, data: &Data) -> Result<()> {
        let [input, out] = self.views()?.map(|view| Rows::one(view.address, view.span()));
        self.tensors[1].fill(self.stream, out, 0x7e)?;
        let period = &data.inputs[self.group.rank()];
        let bytes = period.repeat(input.width.div_ceil(period.len()));
        self.tensors[0].write_rows(self.stream, input, &bytes[..input.width])?;
        // No kernel waits while a rank is still copying.
        self.group.share("loading data", Ok(())).map(drop)
    }

    fn finish(&self) -> Result<()> {
        self.stream.synchronize().and_then(|()| self.group.check())
    }

    fn compare(&self, choice: Choice) -> Result<Differences> {
        let (dtype, out) = (self.job.dtype, self.views()?[1]);
        let mut all = Differences::default();
        for data in self.data {
            self.load(data)?;
            self.call(choice)?;
            self.finish()?;
            let got = self.tensors[1].read_rows(self.stream, Rows::one(out.address, out.span()))?;
            for (sender, row) in got.chunks(self.bytes()).enumerate() {
                let expected =
                    if self.job.gathers { &data.inputs[sender] } else { &data.sums.bytes };
                let element = |(index, got): (usize, &[u8])| {
                    let expected = &expected[index * got.len()..][..got.len()];
                    let is_sum = !self.job.gathers;
                    let is_right =
                        got == expected || is_sum && data.sums.admits(index, got, choice.algorithm);
                    // As in MSCCL++, FP8 shows its last rounding.
                    let exact = if is_sum && got.len() == 1 {
                        data.sums.unrounded[index]
                    } else {
                        dtype.decode(expected)
                    };
                    let difference = (dtype.decode(got) - exact).abs().min(f32::MAX.into());
                    Differences {
                        largest: difference,
                        sum: difference,
                        mismatches: usize::from(!is_right),
                        compared: 1,
                    }
                };
                let mut last: (&[u8], Differences) = (&[], Differences::default());
                for period in row.chunks(expected.len()) {
                    if period != last.0 {
                        let elements = period.chunks(dtype.size()).enumerate().map(element);
                        last = (period, elements.fold(Differences::default(), Differences::and));
                    }
                    all = all.and(last.1);
                }
            }
        }
        Ok(all)
    }

    fn time(&self, choice: Choice, Repeats { warmup, launches, calls }: Repeats) -> Result<f64> {
        self.load(&self.data[0])?;
        let graph = self.stream.capture(|| (0..calls).try_for_each(|_| self.call(choice)));
        let graph = self.group.together("recording", graph)?;
        let replay =
            |times| (0..times).try_for_each(|_| self.group.check().and(graph.replay(self.stream)));
        replay(warmup)?;
        self.collectives.barrier(self.stream)?;
        let took = self.stream.time(|| replay(launches))?;
        self.group.together("timing", self.finish())?;
        Ok(took.as_secs_f64() * 1e6 / (launches * calls) as f64)
    }
}

impl Contest for Size<'_> {
    type Candidate = Choice;

    fn is_right(&mut self, choice: &Choice) -> Result<bool> {
        Ok(self.compare(*choice)?.mismatches == 0)
    }

    fn microseconds(&mut self, choice: &Choice) -> Result<f64> {
        self.time(*choice, self.job.tuning.as_ref().map_or(self.job.repeats, |it| it.repeats))
    }

    fn worst(&mut self, own: f64) -> Result<f64> {
        // As bits, so that a rank's own value is not treated differently from those that it reads.
        let all = self.group.share("comparing", Ok(own.to_bits()))?;
        Ok(all.into_iter().map(f64::from_bits).fold(0.0, f64::max))
    }
}
