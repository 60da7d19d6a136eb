//! Times one shard of the layer of triton_kernels' `bench_mlp.py`, gate and routing included.

use fastrand::Rng;

use super::{roofline::Point, time_graphs};
use crate::{
    Activation, DType, Error, Gemm, Result, Stream, Tensor,
    check::{
        Outcome,
        host::{Host, HostOperand},
        mlp::{Format, STATIC_SCALE, Weights},
        placed::{Placed, PlacedOperand, Placement},
        reference,
    },
    moe::{self, Layer, Router, Routing, Scoring},
    ops::gemm::problem::Scaling,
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
}

impl Size {
    fn format(&self) -> Format {
        let is_fp8 = self.dtype.is_fp8();
        let plain = if is_fp8 { Scaling::Tensor } else { Scaling::None };
        Format {
            dtype: self.dtype,
            scaling: if self.is_mxfp4 { Scaling::Mxfp4 } else { plain },
            activation: Activation::ClampedSilu { alpha: 1.0, limit: 1.0 },
            biased: true,
            is_static: is_fp8,
        }
    }

    pub fn tokens(&self, batch_per_expert: usize) -> usize {
        (batch_per_expert * self.experts / self.top_k).max(1)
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
            + 2 * self.top_k * (self.hidden + self.intermediate + 6);
        weights * if self.is_mxfp4 { 1.5 } else { 1.05 }
            + self.tokens(batch_per_expert) as f64 * per_token as f64
    }

    /// What the script counts: the products' operations, and their rows and weights once each.
    fn point(&self, x: usize, ids: &[usize], microseconds: f64) -> Point {
        let [tokens, rows, hidden, intermediate, experts] =
            [self.tokens(x), ids.len(), self.hidden, self.intermediate, self.experts]
                .map(|n| n as f64);
        let active = ids.iter().collect::<std::collections::HashSet<_>>().len() as f64;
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
    stream: &'a Stream,
    size: Size,
    weights: Weights,
    gate: Placed,
    gate_bias: Placed,
    rng: Rng,
}

impl<'a> Bench<'a> {
    pub fn new(stream: &'a Stream, size: Size) -> Result<Self> {
        let Size { hidden, intermediate, experts, .. } = size;
        let mut rng = Rng::with_seed(0);
        let shape = &[experts / size.ep, intermediate, hidden][usize::from(experts == 1)..];
        let mut normal = |dtype, shape: &[usize]| {
            Placed::new(stream, &Host::normal(&mut rng, dtype, shape, 1.0), Placement::Dense)
        };
        let (gate, gate_bias) =
            (normal(DType::Bf16, &[experts, hidden])?, normal(DType::Fp32, &[experts])?);
        let placement = placement(size.dtype, hidden | intermediate);
        let weights = Weights::random(stream, &mut rng, size.format(), shape, placement)?;
        Ok(Self { stream, size, weights, gate, gate_bias, rng })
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
        let out = size.format().poisoned(stream, &[tokens, hidden])?;

        let mlp = self.weights.mlp();
        let layer =
            (experts > 1).then(|| Layer::new(mlp, None)?.part_of(0, experts)).transpose()?;
        let room = layer
            .map_or_else(|| mlp.workspace_bytes(tokens), |it| it.workspace_bytes(tokens, top_k))?;
        let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
        let (workspace, logits) =
            (zeros(DType::Uint8, &[room])?, zeros(DType::Fp32, &[tokens, experts])?);
        let (ids, factors) =
            (zeros(DType::Int32, &[tokens, top_k])?, zeros(DType::Fp32, &[tokens, top_k])?);
        let call = || {
            let Some(layer) = layer else {
                return mlp.run(stream, x.operand(), out.operand(), &workspace);
            };
            Gemm::new(wide.operand(), self.gate.view(), &logits)
                .bias(self.gate_bias.view())
                .run(stream)?;
            moe::route(stream, &Router::new(Scoring::TopKSoftmax, top_k), &logits, &ids, &factors)?;
            let routing = Routing::given(&ids, &factors, None).unweighted();
            layer.run(stream, x.operand(), &routing, out.operand(), &workspace)
        };

        call()?;
        let chosen = ids.to_values(stream)?;
        let own = |ids: &[f64]| {
            Vec::from_iter(ids.iter().map(|&id| id as usize).filter(|&id| id < experts / size.ep))
        };
        let last = Vec::from_iter(host.row(0, tokens - 1).iter().map(|value| value * scale));
        let results =
            parallel::map(&own(&chosen[chosen.len() - top_k..]), parallel::cores(), |&id| {
                self.weights.reference(&last, id)
            });
        let expected =
            Vec::from_iter((0..hidden).map(|column| results.iter().map(|it| it[column]).sum()));
        let got =
            Vec::from_iter(out.values.read_row(stream, 0, tokens - 1)?.iter().map(|it| it * scale));
        reference::compare_layer_row(tokens - 1, &got, &expected, dtype.is_fp8())?;

        const IN_A_GRAPH: usize = 3;
        let graph = stream.capture(|| (0..IN_A_GRAPH).try_for_each(|_| call()))?;
        Ok(size.point(
            batch_per_expert,
            &own(&chosen),
            time_graphs(stream, &[graph], IN_A_GRAPH)?[0],
        ))
    }
}

fn placement(dtype: DType, columns: usize) -> Placement {
    if (columns * dtype.size()).is_multiple_of(16) { Placement::Dense } else { Placement::Padded }
}
