//! Conformance cases of the whole layer.

use fastrand::Rng;

use super::{
    Case, Machine, Outcome, ensure,
    host::{Host, HostOperand},
    placed::{Placed, PlacedOperand, Placement},
    reference,
    route::Rule,
    stages::wild_ids,
};
use crate::{
    DType::{self, Bf16, Fp16, Fp32, Int32, Int64, Uint8},
    Gemm, Groups, Result, Stream, Tensor, TensorView,
    moe::{self, Layer, Mlp, Routing, Scoring},
    ops::{SCALE_BLOCK, gemm::problem::Scaling},
};

/// Random gate, up and down projections, on both sides.
pub(crate) struct Weights {
    pub host: [HostOperand; 3],
    placed: Vec<PlacedOperand>,
}

impl Weights {
    /// `shape` is that of the gate projection.
    pub fn random(
        stream: &Stream,
        rng: &mut Rng,
        (dtype, scaling): (DType, Scaling),
        shape: &[usize],
        placement: Placement,
    ) -> Result<Self> {
        let mut down = shape.to_vec();
        down.swap(shape.len() - 2, shape.len() - 1);
        let host = [shape, shape, &down].map(|shape| {
            let deviation = (shape[shape.len() - 1] as f64).sqrt().recip();
            HostOperand::random(rng, dtype, shape, scaling, SCALE_BLOCK, deviation)
        });
        let placed = host
            .iter()
            .map(|matrix| PlacedOperand::new(stream, matrix, placement, false))
            .collect::<Result<_>>()?;
        Ok(Self { host, placed })
    }

    pub fn mlp(&self) -> Mlp<'_> {
        Mlp::new(self.placed[0].operand(), self.placed[1].operand(), self.placed[2].operand())
    }

    /// The two products as separate calls.
    fn run(
        &self,
        stream: &Stream,
        x: &PlacedOperand,
        ends: Option<TensorView<'_>>,
        dtype: DType,
    ) -> Result<PlacedOperand> {
        let [_, rows, hidden] = x.values.view().extents();
        let gate = &self.host[0].values;
        let between = PlacedOperand::poisoned(
            stream,
            gate.dtype,
            &[rows, gate.extents()[1]],
            Placement::Padded,
        )?;
        let out = PlacedOperand::poisoned(stream, dtype, &[rows, hidden], Placement::Padded)?;
        let first = Gemm::new(x.operand(), self.placed[0].operand(), between.operand())
            .swiglu(self.placed[1].operand());
        for product in
            [first, Gemm::new(between.operand(), self.placed[2].operand(), out.operand())]
        {
            ends.map_or(product, |ends| product.grouped(Groups::Ends(ends))).run(stream)?;
        }
        stream.synchronize()?;
        Ok(out)
    }
}

#[derive(Clone, Copy, Debug)]
struct Spec {
    dtype: DType,
    experts: (DType, Scaling),
    shared: Option<(DType, Scaling)>,
    rule: Rule,
    /// Without it the ids are the caller's, and wild.
    gated: bool,
    tokens: usize,
    hidden: usize,
    intermediate: usize,
}

pub(super) fn cases(machine: Machine) -> Vec<Case> {
    let fp8 = machine.target.fp8();
    let blocks = (fp8, Scaling::Block);
    const BF16: (DType, Scaling) = (Bf16, Scaling::None);
    let rule = Rule { experts: 32, ..Rule::DEEPSEEK_V3 };
    let deepseek = Spec {
        dtype: Bf16,
        experts: blocks,
        shared: Some(blocks),
        rule,
        gated: true,
        tokens: 1,
        hidden: 512,
        intermediate: 256,
    };
    let few = Rule { renormalize: true, ..Rule::plain(Scoring::Softmax, 6, 2) };
    let ragged =
        Spec { shared: None, rule: few, tokens: 250, hidden: 360, intermediate: 200, ..deepseek };
    let specs = [
        deepseek,
        Spec { tokens: 90, ..deepseek },
        Spec { tokens: 33, shared: Some(BF16), gated: false, ..deepseek },
        ragged,
        Spec { gated: false, experts: (fp8, Scaling::Row), ..ragged },
        Spec { experts: BF16, shared: Some(blocks), ..ragged },
        Spec { dtype: Fp16, experts: (Fp16, Scaling::None), gated: false, tokens: 7, ..ragged },
    ];
    let case = |spec: Spec| {
        let Spec { experts: (dtype, scaling), tokens, hidden, intermediate, rule, .. } = spec;
        let shared = spec.shared.map_or(String::new(), |(dtype, _)| format!(", shared {dtype}"));
        let routing = if spec.gated { "gate" } else { "given ids" };
        let name = format!(
            "layer: {dtype}({}){shared}, {routing}, {tokens}x{hidden}x{intermediate}, {} of {}",
            scaling.name(),
            rule.top_k,
            rule.experts
        );
        // Other threads' allocations have no place beside a graph capture.
        Case::new(name, move |stream, rng| run(stream, rng, spec)).alone()
    };
    specs.map(case).into()
}

/// A layer's tensors on the device.
struct Fixture {
    spec: Spec,
    experts: Weights,
    shared: Option<Weights>,
    gate: Placed,
    bias: Placed,
    x: PlacedOperand,
    ids: Placed,
    weights: Placed,
}

impl Fixture {
    fn new(stream: &Stream, rng: &mut Rng, spec: Spec) -> Result<Self> {
        let Spec { dtype, rule, tokens, hidden, intermediate, .. } = spec;
        let padded = Placement::Padded;
        let shared = spec.shared.map(|format| {
            Weights::random(stream, rng, format, &[intermediate + 8, hidden], padded)
        });
        Ok(Self {
            spec,
            shared: shared.transpose()?,
            experts: Weights::random(
                stream,
                rng,
                spec.experts,
                &[rule.experts, intermediate, hidden],
                padded,
            )?,
            gate: Placed::new(
                stream,
                &Host::normal(rng, dtype, &[rule.experts, hidden], 0.05),
                padded,
            )?,
            bias: Placed::new(stream, &Host::normal(rng, Fp32, &[rule.experts], 0.1), padded)?,
            x: PlacedOperand::poisoned(stream, dtype, &[tokens, hidden], padded)?,
            ids: Placed::poisoned(
                stream,
                if spec.gated { Int32 } else { Int64 },
                &[tokens, rule.top_k],
                padded,
            )?,
            weights: Placed::poisoned(stream, Fp32, &[tokens, rule.top_k], padded)?,
        })
    }

    /// New tokens and routing in the same memory. Large batches get a zero token and a NaN one.
    fn refill(&self, stream: &Stream, rng: &mut Rng) -> Result<Host> {
        let Spec { dtype, rule, tokens, hidden, .. } = self.spec;
        let mut x = Host::normal(rng, dtype, &[tokens, hidden], 1.0);
        if tokens > 5 {
            x.fill_row(0, 1, 0.0);
            x.fill_row(0, 3, f64::NAN);
        }
        self.x.values.write(stream, &x)?;
        if !self.spec.gated {
            let ids = wild_ids(rng, Int64, [tokens, rule.top_k, rule.experts]);
            let weights = ids.iter().map(|id| {
                if (0.0..rule.experts as f64).contains(&id) { rng.f64() } else { f64::NAN }
            });
            self.weights.write(stream, &Host::new(Fp32, &ids.shape, weights))?;
            self.ids.write(stream, &ids)?;
        }
        Ok(x)
    }

    /// The layer as separate calls. With a gate, this leaves its choice in `ids` and `weights`.
    fn staged(&self, stream: &Stream) -> Outcome<Placed> {
        let Spec { dtype, rule, tokens, hidden, .. } = self.spec;
        let poisoned = |dtype, shape: &[usize]| {
            PlacedOperand::poisoned(stream, dtype, shape, Placement::Padded)
        };
        let logits = poisoned(Fp32, &[tokens, rule.experts])?;
        if self.spec.gated {
            Gemm::new(self.x.operand(), self.gate.view(), logits.operand()).run(stream)?;
            moe::route(
                stream,
                &rule.router(self.bias.view()),
                logits.values.view(),
                self.ids.view(),
                self.weights.view(),
            )?;
        }
        let rows = poisoned(Int32, &[tokens, rule.top_k])?.values;
        let ends = Placed::poisoned(stream, Int32, &[rule.experts], Placement::Padded)?;
        moe::sort(stream, self.ids.view(), rows.view(), ends.view(), None)?;
        let sorted = poisoned(self.spec.experts.0, &[tokens * rule.top_k, hidden])?;
        moe::scatter(stream, self.x.operand(), rows.view(), sorted.operand())?;
        let routed = self.experts.run(stream, &sorted, Some(ends.view()), dtype)?;

        let quantized = poisoned(stream.device().fp8(), &[tokens, hidden])?;
        crate::quantize(stream, self.x.values.view(), quantized.operand())?;
        let input =
            |shared: &Weights| if shared.host[0].scales.is_some() { &quantized } else { &self.x };
        let shared = self
            .shared
            .as_ref()
            .map(|shared| shared.run(stream, input(shared), None, dtype))
            .transpose()?;
        let out = poisoned(dtype, &[tokens, hidden])?.values;
        let shared_view = shared.as_ref().map(|shared| shared.values.view());
        moe::combine(
            stream,
            routed.values.view(),
            rows.view(),
            self.weights.view(),
            shared_view,
            out.view(),
        )?;
        stream.synchronize()?;
        Ok(out)
    }

    fn compare(&self, stream: &Stream, x: &Host, got: &Host) -> Outcome {
        let (ids, weights) = (self.ids.read(stream)?, self.weights.read(stream)?);
        let has_fp8 = [Some(self.spec.experts), self.spec.shared]
            .into_iter()
            .flatten()
            .any(|(dtype, _)| dtype.is_fp8());
        for token in (0..self.spec.tokens).filter(|&token| !x.at(0, token, 0).is_nan()) {
            let input = x.row(0, token);
            let shared = self.shared.as_ref().map(|shared| reference::mlp(&input, &shared.host, 0));
            let mut expected = shared.unwrap_or(vec![0.0; input.len()]);
            for (id, weight) in ids.row(0, token).into_iter().zip(weights.row(0, token)) {
                if (0.0..self.spec.rule.experts as f64).contains(&id) {
                    let output = reference::mlp(&input, &self.experts.host, id as usize);
                    expected.iter_mut().zip(output).for_each(|(sum, value)| *sum += weight * value);
                }
            }
            reference::compare_layer_row(token, &got.row(0, token), &expected, has_fp8)?;
        }
        Ok(())
    }
}

/// One call must equal its stages bit for bit, as those are checked closely on their own. It must
/// do so whatever the workspace held, and when a graph replays it with other routing.
fn run(stream: &mut Stream, rng: &mut Rng, spec: Spec) -> Outcome {
    let stream = &*stream;
    let fixture = Fixture::new(stream, rng, spec)?;
    let layer = Layer::new(fixture.experts.mlp(), fixture.shared.as_ref().map(Weights::mlp))?;
    let routing = match spec.gated {
        true => Routing::gate(fixture.gate.view(), spec.rule.router(fixture.bias.view())),
        false => Routing::given(fixture.ids.view(), fixture.weights.view(), None),
    };
    let size = layer.workspace_bytes(spec.tokens, spec.rule.top_k)?;
    let workspace = Tensor::zeros(stream, Uint8, &[size])?;
    let out = Placed::poisoned(stream, spec.dtype, &[spec.tokens, spec.hidden], Placement::Padded)?;
    let call = || layer.run(stream, fixture.x.operand(), &routing, out.view(), &workspace);
    // Before any eager call, so that the kernels are loaded under capture.
    let graph = stream.capture(call)?;

    for round in 0..3 {
        let x = fixture.refill(stream, rng)?;
        let staged = fixture.staged(stream)?.read_bytes(stream)?;
        for replays in [false, true] {
            let garbage: Vec<u8> = (0..size).map(|_| [0, 0xff, rng.u8(..)][round]).collect();
            workspace.write_bytes(stream, &garbage)?;
            out.poison_again(stream)?;
            if replays { graph.replay(stream) } else { call() }?;
            ensure!(
                out.read_bytes(stream)? == staged,
                "one call differs from its stages (round {round}, replayed: {replays})"
            );
        }
        if round == 0 {
            fixture.compare(stream, &x, &out.read(stream)?)?;
        }
    }
    Ok(())
}
