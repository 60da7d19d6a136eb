//! The fused layer against the exact result, and bit for bit against its four stages.

use std::time::Duration;

use fastrand::Rng;

use crate::{
    Activation, DType, Deadlines, Error, Group, Result, Stream, Tensor,
    check::{
        Case, Machine, Outcome, ensure,
        host::Host,
        mlp::{Recipe, Weights},
        placed::{Placed, Placement},
        ranks::{self, OnEachGpu, on_devices},
        reference::compare_layer_row,
        stages::wild_ids,
    },
    ep::{Exchange, Options},
    moe::{Layer, Routing},
    ops::Format,
};

#[derive(Clone, Copy)]
pub(super) struct Spec {
    ranks: usize,
    options: Options,
    intermediate: usize,
    /// With a shared expert, and a clamp.
    is_rich: bool,
    is_gated: bool,
}

impl Spec {
    pub fn plain(ranks: usize, options: Options, intermediate: usize) -> Self {
        Self { ranks, options, intermediate, is_rich: false, is_gated: true }
    }
}

#[derive(Clone, Copy, Debug)]
enum Pattern {
    /// Full batches with repeated, unused and invalid ids.
    Wild,
    /// The same with any number of tokens, and none on the last of several ranks.
    Uneven,
    /// Full batches that name the last expert in every slot.
    OneExpert,
    /// Full batches that fill the first rank.
    OneRank,
}

const PATTERNS: [Pattern; 4] =
    [Pattern::Wild, Pattern::Uneven, Pattern::OneExpert, Pattern::OneRank];

pub(super) fn cases(machine: Machine) -> Vec<Case> {
    let spec = Spec::plain;
    // With so few multiprocessors the tokens are fetched in waves, and each block has many tiles.
    let small = spec(2, Options::new(8, 3, 272, 40).sms(2), 256);
    let specs = [
        small,
        Spec { is_rich: true, ..spec(4, Options::new(6, 2, 256, 9).tp(2), 256) },
        spec(1, Options::new(5, 4, 384, 330).sms(3), 136),
        // Each block draws many tiles.
        spec(1, Options::new(4, 4, 1024, 1300).sms(6), 1024),
        spec(1, Options::new(16, 6, 512, 3), 256),
        spec(1, Options::new(8, 1, 256, 200).sms(2), 256),
        spec(4, Options::new(24, 8, 256, 20), 128),
        spec(8, Options::new(8, 2, 256, 5).dtype(DType::Fp16), 384),
        Spec { is_gated: false, ..spec(2, Options::new(4, 2, 256, 6), 256) },
    ];
    let name = |spec: Spec| {
        let Options { experts, top_k, hidden, max_tokens, tp, .. } = spec.options;
        let sizes = format!("{max_tokens}x{hidden}x{}, {top_k} of {experts}", spec.intermediate);
        let ungated = if spec.is_gated { "" } else { ", ungated" };
        format!("fused layer on {} ranks tp={tp}, {sizes}{ungated}", spec.ranks)
    };
    let values =
        |spec| Case::new(name(spec), move |stream, rng| run(stream, rng, spec, check_values));
    let mut cases = Vec::from_iter(specs.map(values));
    cases.extend([
        Case::new("fused graphs with changing routing".into(), move |stream, rng| {
            run(stream, rng, small, check_replays)
        }),
        Case::new("fused with an absent rank or too many tokens".into(), move |stream, rng| {
            faults(stream, rng, small)
        }),
    ]);
    // In the cover, each size meets each main loop: the two AMD targets share one, and take turns.
    let (turn, largest) = (machine.target as usize % 2, 3);
    let is_covered = |index: usize| match machine.target.is_amd() || index >= specs.len() {
        true => index == 0 || index != largest && index % 2 == turn,
        false => index != largest,
    };
    let mark = |(index, case)| Case { in_cover: is_covered(index), ..case };
    cases.into_iter().enumerate().map(mark).collect()
}

/// The whole model's weights.
struct Model {
    spec: Spec,
    routed: Weights,
    shared: Option<Weights>,
    /// All ranks draw all ranks' batches from it.
    seed: u64,
}

struct Batch {
    x: Host,
    ids: Host,
    weights: Host,
}

impl Model {
    fn new(stream: &Stream, rng: &mut Rng, spec: Spec) -> Result<Self> {
        let activation =
            if spec.is_rich { Activation::LimitedSilu { limit: 0.7 } } else { Activation::Silu };
        let recipe = Recipe { activation, ..Recipe::plain(stream.device().fp8(), Format::BLOCK) };
        let recipe = if spec.is_gated { recipe } else { recipe.ungated() };
        let Options { experts, hidden, .. } = spec.options;
        let mut weights =
            |shape: &[usize]| Weights::random(stream, rng, recipe, shape, Placement::Padded);
        let routed = weights(&[experts, spec.intermediate, hidden])?;
        let shared = spec.is_rich.then(|| weights(&[128, hidden])).transpose()?;
        Ok(Self { spec, routed, shared, seed: rng.u64(..) })
    }

    fn local_experts(&self) -> usize {
        self.spec.options.local_experts(self.spec.ranks)
    }

    fn first_expert(&self, rank: usize) -> usize {
        rank / self.spec.options.tp * self.local_experts()
    }

    fn layer(&self, rank: usize) -> Result<Layer<'_>> {
        let (tp, first) = (self.spec.options.tp, self.first_expert(rank));
        let (experts, channels) =
            (first..first + self.local_experts(), self.spec.intermediate / tp);
        let shard = rank % tp * channels;
        Layer::new(
            self.routed.shard(experts, shard..shard + channels)?,
            self.shared.as_ref().map(Weights::mlp),
        )
    }

    /// Rows past the tokens, and the weights of slots without an expert, are NaN.
    fn batch(&self, rank: usize, round: usize, pattern: Pattern) -> (usize, Batch) {
        let Options { experts, top_k, hidden, max_tokens, dtype, .. } = self.spec.options;
        let rng = &mut Rng::with_seed(self.seed ^ (round << 8 | rank) as u64);
        let tokens = match pattern {
            Pattern::Uneven if rank > 0 && rank == self.spec.ranks - 1 => 0,
            Pattern::Uneven => rng.usize(1..=max_tokens),
            _ => max_tokens,
        };
        let shape = [max_tokens, top_k];
        let ids = match pattern {
            Pattern::Wild | Pattern::Uneven => {
                wild_ids(rng, DType::Int64, [max_tokens, top_k, experts])
            }
            Pattern::OneExpert => Host::generate(DType::Int64, &shape, || (experts - 1) as f64),
            Pattern::OneRank => {
                let slots =
                    (0..max_tokens * top_k).map(|slot| (slot % self.local_experts()) as f64);
                Host::new(DType::Int64, &shape, slots)
            }
        };
        let weights = ids.iter().map(|id| if self.names_expert(id) { rng.f64() } else { f64::NAN });
        let weights = Host::new(DType::Fp32, &shape, weights);
        let mut x = Host::normal(rng, dtype, &[max_tokens, hidden], 1.0);
        (tokens..max_tokens).for_each(|row| x.fill_row(0, row, f64::NAN));
        (tokens, Batch { x, ids, weights })
    }

    fn names_expert(&self, id: f64) -> bool {
        (0.0..self.spec.options.experts as f64).contains(&id)
    }

    fn expected(&self, Batch { x, ids, weights }: &Batch, token: usize) -> Vec<Vec<f64>> {
        let [x, ids, weights] = [x, ids, weights].map(|it| it.row(0, token));
        self.routed.terms(self.shared.as_ref(), &x, &ids, &weights)
    }
}

/// One rank's tensors. They are made first, as an allocation can wait for another rank's kernel.
pub(super) struct Rank<'a> {
    model: &'a Model,
    pub group: &'a Group,
    pub stream: &'a Stream,
    layer: Layer<'a>,
    fused: Exchange,
    /// `x`, the ids and their weights.
    inputs: [Placed; 3],
    received: Tensor,
    workspace: Placed,
    out: Placed,
}

impl<'a> Rank<'a> {
    fn new(model: &'a Model, group: &'a Group, stream: &'a Stream) -> Result<Self> {
        let Options { top_k, hidden, max_tokens, dtype, .. } = model.spec.options;
        let layer = model.layer(group.rank())?;
        let fused = Exchange::new(group, stream, &model.spec.options.fused(true))?;
        // One row more than a call may have.
        let rows = |dtype, columns| {
            Placed::poisoned(stream, dtype, &[max_tokens + 1, columns], Placement::Dense)
        };
        let room = [layer.workspace_bytes_over(&fused)?];
        let rank = Self {
            inputs: [rows(dtype, hidden)?, rows(DType::Int64, top_k)?, rows(DType::Fp32, top_k)?],
            received: Tensor::zeros(stream, DType::Int32, &[model.local_experts()])?,
            workspace: Placed::poisoned(stream, DType::Uint8, &room, Placement::Dense)?,
            out: rows(dtype, hidden)?,
            model,
            group,
            stream,
            layer,
            fused,
        };
        rank.prepare(&rank.fused).map(|()| rank)
    }

    pub fn staged(&self) -> Result<Exchange> {
        let staged = Exchange::new(self.group, self.stream, &self.model.spec.options.fused(false))?;
        self.prepare(&staged).map(|()| staged)
    }

    /// Emulated ranks hold nothing up while they wait, and need few of the kernels.
    fn prepare(&self, exchange: &Exchange) -> Result<()> {
        match ranks::is_emulated(self.stream.device()) {
            true => self.group.together("preparing", Ok(())),
            false => self.layer.prepare(self.stream, exchange, None),
        }
    }

    fn load(&self, batch: &Batch) -> Result<()> {
        let hosts = [&batch.x, &batch.ids, &batch.weights];
        self.inputs.iter().zip(hosts).try_for_each(|(placed, host)| placed.write(self.stream, host))
    }

    fn call(&self, exchange: &Exchange, tokens: usize) -> Result<()> {
        let [x, ids, weights] = self.inputs.each_ref().map(|it| it.view().slice(0, 0..tokens));
        let routing = Routing::given(ids?, weights?, None).received(&self.received);
        let out = self.out.view().slice(0, 0..tokens)?;
        self.layer.run_over(self.stream, exchange, x?, &routing, out, self.workspace.view())
    }

    /// The bytes of all rows after `call`, which starts from poisoned memory.
    fn result_of(&self, call: impl FnOnce() -> Result<()>) -> Outcome<Vec<u8>> {
        self.out.poison_again(self.stream)?;
        self.workspace.poison_again(self.stream)?;
        let done = call().and(self.stream.synchronize()).and(self.group.check());
        self.group.together("finishing", done)?;
        self.out.read_bytes(self.stream)
    }
}

fn on_ranks(
    stream: &Stream,
    models: &OnEachGpu<Model>,
    deadlines: Deadlines,
    body: impl Fn(&Rank<'_>) -> Outcome + Sync,
) -> Outcome {
    let (devices, main_loop) = (
        ranks::spread(stream.device(), models.on(stream).spec.ranks),
        Machine::of(stream).main_loop,
    );
    on_devices(&devices, deadlines, |group, stream| {
        stream.force(main_loop.name());
        // The stages then add in the order of the fused kernel, whose tiles are never split.
        stream.set_batch_invariant(true);
        body(&Rank::new(models.on(stream), group, stream)?)
    })
    .map(drop)
}

pub(super) fn run(
    stream: &Stream,
    rng: &mut Rng,
    spec: Spec,
    body: impl Fn(&Rank<'_>) -> Outcome + Sync,
) -> Outcome {
    let models = OnEachGpu::new(stream, rng, |stream, rng| Model::new(stream, rng, spec))?;
    on_ranks(stream, &models, ranks::deadlines(stream.device()), body)
}

pub(super) fn check_values(rank: &Rank<'_>) -> Outcome {
    compare(rank, &rank.staged()?)
}

pub(super) fn compare(rank: &Rank<'_>, staged: &Exchange) -> Outcome {
    let Rank { model, group, stream, .. } = *rank;
    let mut slots = vec![0.0; model.spec.options.experts];
    for (round, pattern) in PATTERNS.into_iter().enumerate() {
        let batches = Vec::from_iter((0..group.size()).map(|it| model.batch(it, round, pattern)));
        let (tokens, batch) = &batches[group.rank()];
        rank.load(batch)?;
        let of_stages = rank.result_of(|| rank.call(staged, *tokens))?;
        let of_fused = rank.result_of(|| rank.call(&rank.fused, *tokens))?;
        let got = rank.out.read(stream)?;
        for token in (0..*tokens).step_by(tokens.div_ceil(8).max(1)) {
            compare_layer_row(token, &got.row(0, token), &model.expected(batch, token), true)?;
        }
        ensure!(
            got.row(0, *tokens).iter().all(|it| it.is_nan()),
            "{pattern:?}: a row too many is written"
        );
        let differing = of_fused.iter().zip(&of_stages).position(|(one, other)| one != other);
        ensure!(
            differing.is_none(),
            "{pattern:?}: byte {differing:?} is not as the stages give it"
        );

        for (tokens, batch) in &batches {
            let ids = batch.ids.iter().take(tokens * model.spec.options.top_k);
            // Both calls have counted.
            ids.filter(|&id| model.names_expert(id)).for_each(|id| slots[id as usize] += 2.0);
        }
        let expected = &slots[model.first_expert(group.rank())..][..model.local_experts()];
        let counted = rank.received.to_values(stream)?;
        ensure!(counted == expected, "{pattern:?}: the slots are {expected:?}, not {counted:?}");
    }
    Ok(())
}

fn check_replays(rank: &Rank<'_>) -> Outcome {
    let Rank { model, group, stream, .. } = *rank;
    let call = || rank.call(&rank.fused, model.spec.options.max_tokens);
    let graph = group.together("recording", stream.capture(call))?;
    for round in 0..if ranks::is_emulated(stream.device()) { 2 } else { 1000 } {
        let pattern =
            [Pattern::Wild, Pattern::OneRank, Pattern::Wild, Pattern::OneExpert][round % 4];
        let (_, batch) = model.batch(group.rank(), round, pattern);
        rank.load(&batch)?;
        let replayed = rank.result_of(|| graph.replay(stream))?;
        compare_layer_row(0, &rank.out.read_row(stream, 0, 0)?, &model.expected(&batch, 0), true)?;
        ensure!(replayed == rank.result_of(call)?, "replay {round} differs from an eager call");
    }
    Ok(())
}

/// Rank 1 stays away, or brings a token too many. Rank 0 must end, and name it.
fn faults(stream: &Stream, rng: &mut Rng, spec: Spec) -> Outcome {
    let models = OnEachGpu::new(stream, rng, |stream, rng| Model::new(stream, rng, spec))?;
    let short = Deadlines::default().call(Duration::from_secs(1));
    for (tokens, deadlines, cause) in [
        (None, short, "deadline"),
        (Some(spec.options.max_tokens + 1), ranks::deadlines(stream.device()), "max_tokens"),
    ] {
        on_ranks(stream, &models, deadlines, |rank| {
            let tokens = if rank.group.rank() == 0 { Some(0) } else { tokens };
            let launched = tokens.map_or(Ok(()), |tokens| rank.call(&rank.fused, tokens));
            let told = launched.and(rank.stream.synchronize()).and(rank.group.check());
            rank.group.together("finishing", Ok(()))?;
            let is_named =
                matches!(&told, Err(Error::Rank { rank: 1, message }) if message.contains(cause));
            ensure!(is_named || tokens.is_none(), "rank {} was told {told:?}", rank.group.rank());
            Ok(())
        })?;
    }
    Ok(())
}
