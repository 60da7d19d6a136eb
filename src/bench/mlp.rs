//! Times the layer of triton_kernels' `bench_mlp.py`, gate and routing included: over real
//! ranks, or one shard of it alone.

use fastrand::Rng;

use super::{roofline::Point, spread::DenseShard, time_graphs, time_over_ranks};
use crate::{
    Activation, DType, Error, Gemm, Group, Result, Stream, Tensor,
    check::{
        Outcome,
        host::{Host, HostOperand},
        mlp::{Recipe, STATIC_SCALE, Weights},
        placed::{Placed, PlacedOperand, Placement},
        reference,
    },
    ep::{Exchange, Options},
    moe::{self, Layer, Router, Routing, Scoring},
    mxfp4,
    ops::Format,
    parallel,
};

/// A point holds the totals of this many calls, as the script's do.
const CALLS: f64 = 100.0;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Size {
    /// Of the activations, in the target's own format.
    pub dtype: DType,
    pub is_mxfp4: bool,
    pub hidden: usize,
    /// Of this shard.
    pub intermediate: usize,
    /// Of the model; 1 is a dense MLP.
    pub experts: usize,
    pub top_k: usize,
    pub ep: usize,
    /// One, or all the shards.
    pub ranks: usize,
}

impl Size {
    fn recipe(&self) -> Recipe {
        let is_fp8 = self.dtype.is_fp8();
        let plain = if is_fp8 { Format::TENSOR } else { Format::UNSCALED };
        Recipe {
            is_gated: true,
            dtype: self.dtype,
            format: if self.is_mxfp4 { mxfp4::FORMAT } else { plain },
            activation: Activation::ClampedSilu { alpha: 1.0, limit: 1.0 },
            biased: true,
            is_static: is_fp8,
        }
    }

    /// Of one rank.
    pub fn tokens(&self, batch_per_expert: usize) -> usize {
        (batch_per_expert * self.experts / self.top_k / self.ranks).max(1)
    }

    /// Of one expert, without scales.
    fn weight_bytes(&self) -> f64 {
        let size = if self.is_mxfp4 { 0.5 } else { self.dtype.size() as f64 };
        3.0 * self.hidden as f64 * self.intermediate as f64 * size
    }

    /// An upper bound, with room for the copy from which MXFP4 is packed.
    pub fn device_bytes(&self, batch_per_expert: usize) -> f64 {
        let weights = (self.experts / self.ep) as f64 * self.weight_bytes();
        let per_token = 6 * self.hidden
            + 4 * self.experts
            + 2 * self.top_k * (self.hidden * self.ranks.min(2) + self.intermediate + 6);
        weights * if self.is_mxfp4 { 1.5 } else { 1.05 }
            + (self.tokens(batch_per_expert) * self.ranks) as f64 * per_token as f64
    }

    /// What the script counts: the GEMMs' operations, and their rows and weights once each.
    fn point(&self, x: usize, counts: &[usize], microseconds: f64) -> Point {
        let [tokens, rows, hidden, intermediate, experts] =
            [self.tokens(x), counts.iter().sum(), self.hidden, self.intermediate, self.experts]
                .map(|n| n as f64);
        let active = counts.iter().filter(|&&rows| rows > 0).count() as f64;
        let mut flops = 6.0 * rows * hidden * intermediate;
        let mut bytes = 2.0 * rows * (hidden + intermediate) * self.dtype.size() as f64
            + active * self.weight_bytes();
        if self.experts > 1 {
            flops += 2.0 * tokens * hidden * experts;
            bytes += 2.0 * (tokens * hidden + hidden * experts + tokens * experts);
        }
        Point {
            x: x as f64,
            flops: CALLS * flops,
            bytes: CALLS * bytes,
            time_ns: CALLS * 1e3 * microseconds,
        }
    }
}

/// Fails unless the device can give that much at once.
pub(crate) fn require_memory(stream: &Stream, bytes: f64) -> Result<()> {
    Tensor::unfilled(stream, DType::Uint8, &[bytes as usize]).map(drop).map_err(|_| {
        let rule = format!(
            "needs {:.1} GB, which {} does not have free; lower --batch-sizes, or raise --tp or --ep",
            bytes / 1e9,
            stream.device()
        );
        Error::argument("the sweep", rule)
    })
}

pub(crate) struct Bench<'a> {
    group: &'a Group,
    stream: &'a Stream,
    size: Size,
    weights: Weights,
    gate: Placed,
    gate_bias: Placed,
    rng: Rng,
}

impl<'a> Bench<'a> {
    /// Every rank gets the same weights, so that it can check its tokens alone.
    pub fn new(group: &'a Group, stream: &'a Stream, size: Size) -> Result<Self> {
        let Size { hidden, intermediate, experts, .. } = size;
        let mut rng = Rng::with_seed(0);
        let shape = &[experts / size.ep, intermediate, hidden][usize::from(experts == 1)..];
        let mut normal = |dtype, shape: &[usize]| {
            Placed::new(stream, &Host::normal(&mut rng, dtype, shape, 1.0), Placement::Dense)
        };
        let (gate, gate_bias) =
            (normal(DType::Bf16, &[experts, hidden])?, normal(DType::Fp32, &[experts])?);
        let placement = placement(size.dtype, hidden | intermediate);
        let weights = Weights::random(stream, &mut rng, size.recipe(), shape, placement)?;
        rng.seed(group.rank() as u64);
        Ok(Self { group, stream, size, weights, gate, gate_bias, rng })
    }

    /// Checks the last token, and then times the layer.
    pub fn run(&mut self, batch_per_expert: usize) -> Outcome<Point> {
        let (stream, size @ Size { dtype, hidden, experts, top_k, .. }) = (self.stream, self.size);
        let tokens = size.tokens(batch_per_expert);
        let scale = if dtype.is_fp8() { STATIC_SCALE } else { 1.0 };
        let host = Host::normal(&mut self.rng, dtype, &[tokens, hidden], scale.recip());
        let place = |host: &Host| {
            PlacedOperand::new(
                stream,
                &HostOperand::from(host.clone()),
                placement(host.dtype, hidden),
                false,
            )
        };
        let x =
            if dtype.is_fp8() { place(&host)?.with_scale(stream, scale)? } else { place(&host)? };
        // As in the script, the gate gets its own bf16 copy of the tokens.
        let wide =
            place(&Host::new(DType::Bf16, &host.shape, host.values.iter().map(|it| it * scale)))?;
        let out =
            PlacedOperand::poisoned(stream, dtype, &[tokens, hidden], placement(dtype, hidden))?;
        let out = if dtype.is_fp8() { out.with_scale(stream, scale)? } else { out };

        let mlp = self.weights.mlp();
        let layer =
            (experts > 1).then(|| Layer::new(mlp, None)?.part_of(0, experts)).transpose()?;
        let (group, tp) = (self.group, size.ranks.div_ceil(size.ep));
        let (mut exchange, mut dense) = (None, None);
        let room = match layer {
            Some(layer) if size.ranks > 1 => {
                let half = if dtype.is_fp8() { DType::Bf16 } else { dtype };
                let options = Options::new(experts, top_k, hidden, tokens).dtype(half).tp(tp);
                let options = options.capacity(options.contiguous_rows(size.ranks));
                let exchange = exchange.insert(Exchange::new(group, stream, &options)?);
                layer.prepare(stream, exchange, None)?;
                layer.workspace_bytes_over(exchange)?
            }
            Some(layer) => layer.workspace_bytes(tokens, top_k)?,
            None if size.ranks > 1 => {
                let shard =
                    dense.insert(DenseShard::new(group, stream, &mlp, dtype, [tokens, hidden])?);
                shard.multiply(stream, &mlp, x.operand().scales).map(|()| 0)?
            }
            None => mlp.workspace_bytes(tokens)?,
        };
        let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
        let (workspace, logits) =
            (zeros(DType::Uint8, &[room])?, zeros(DType::Fp32, &[tokens, experts])?);
        let (ids, factors) =
            (zeros(DType::Int32, &[tokens, top_k])?, zeros(DType::Fp32, &[tokens, top_k])?);
        let route = || {
            if experts > 1 {
                Gemm::new(wide.operand(), self.gate.view(), &logits)
                    .bias(self.gate_bias.view())
                    .run(stream)?;
                moe::route(
                    stream,
                    &Router::new(Scoring::TopKSoftmax, top_k),
                    &logits,
                    &ids,
                    &factors,
                )?;
            }
            Ok(())
        };
        let call = || {
            route()?;
            let (x, routing, out) =
                (x.operand(), Routing::given(&ids, &factors, None).unweighted(), out.operand());
            match (layer, &exchange, &dense) {
                (Some(layer), Some(exchange), _) => {
                    layer.run_over(stream, exchange, x, &routing, out, &workspace)
                }
                (Some(layer), ..) => layer.run(stream, x, &routing, out, &workspace),
                (.., Some(shard)) => shard.run(stream, &mlp, x, out),
                _ => mlp.run(stream, x, out, &workspace),
            }
        };

        group.together("loading kernels", route())?;
        group.together("checking", call().and(stream.synchronize()).and(group.check()))?;
        let chosen = Vec::from_iter(ids.to_values(stream)?.into_iter().map(|id| id as usize));
        let held = experts / size.ep;
        let served =
            chosen[chosen.len() - top_k..].iter().filter(|&&id| size.ranks > 1 || id < held);
        let last = Vec::from_iter(host.row(0, tokens - 1).iter().map(|value| value * scale));
        let results = parallel::map(&Vec::from_iter(served), crate::resources::cores(), |&id| {
            self.weights.reference(&last, id % held, tp as f64)
        });
        let got =
            Vec::from_iter(out.values.read_row(stream, 0, tokens - 1)?.iter().map(|it| it * scale));
        reference::compare_layer_row(tokens - 1, &got, &results, dtype.is_fp8())?;

        // The table counts the work of rank 0, as the script's does.
        let own = Vec::from_iter(
            (0..held).map(|expert| chosen.iter().filter(|&&id| id == expert).count()),
        );
        let all = group.share("counting", Ok(own))?;
        let counts =
            Vec::from_iter((0..held).map(|expert| all.iter().map(|counts| counts[expert]).sum()));
        const IN_A_GRAPH: usize = 3;
        let microseconds = if size.ranks > 1 {
            time_over_ranks(group, stream, &call)?
        } else {
            let graph = stream.capture(|| (0..IN_A_GRAPH).try_for_each(|_| call()))?;
            time_graphs(stream, &[graph], IN_A_GRAPH)?[0]
        };
        Ok(size.point(batch_per_expert, &counts, microseconds))
    }
}

fn placement(dtype: DType, columns: usize) -> Placement {
    if (columns * dtype.size()).is_multiple_of(16) { Placement::Dense } else { Placement::Padded }
}
