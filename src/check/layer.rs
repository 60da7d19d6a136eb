//! Conformance cases of the whole layer.

use fastrand::Rng;

use super::{
    Case, Machine, Outcome, ensure,
    gemm_inputs::partials,
    host::{Host, HostOperand},
    mlp::{Recipe, Weights},
    placed::{Placed, PlacedOperand, Placement},
    reference,
    route::Rule,
    stages::wild_ids,
};
use crate::{
    Activation,
    DType::{self, Bf16, Fp16, Fp32, Int32, Int64, Uint8},
    Gemm, Result, Stream, Tensor, TensorView,
    moe::{self, Layer, Routing, Scoring},
    mxfp4,
    ops::{
        Format,
        gemm::{Links, partials::sums_in_layer},
    },
};

#[derive(Clone, Copy, Debug)]
struct Spec {
    dtype: DType,
    /// With static scales the result is FP8 too, and with biases the gate has one.
    experts: Recipe,
    shared: Option<Recipe>,
    is_weighted: bool,
    rule: Rule,
    /// Without it the ids are the caller's, and wild.
    gated: bool,
    tokens: usize,
    hidden: usize,
    intermediate: usize,
}

pub(super) fn cases(machine: Machine) -> Vec<Case> {
    let fp8 = machine.target.fp8();
    let blocks = Recipe::plain(fp8, Format::BLOCK);
    const BF16: Recipe = Recipe::plain(Bf16, Format::UNSCALED);
    let clamped = Activation::ClampedSilu { alpha: 1.702, limit: 2.0 };
    let gpt_oss =
        Recipe { activation: clamped, biased: true, ..Recipe::plain(Bf16, mxfp4::FORMAT) };
    let per_tensor = Recipe { dtype: fp8, format: Format::TENSOR, is_static: true, ..gpt_oss };
    let limited = Recipe { activation: Activation::LimitedSilu { limit: 0.7 }, ..blocks };
    let rule = Rule { experts: 32, ..Rule::DEEPSEEK_V3 };
    let deepseek = Spec {
        dtype: Bf16,
        experts: blocks,
        shared: Some(blocks),
        is_weighted: true,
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
        Spec { tokens: 33, experts: limited, shared: Some(BF16), gated: false, ..deepseek },
        ragged,
        Spec { gated: false, experts: Recipe::plain(fp8, Format::ROW), ..ragged },
        Spec { experts: BF16, shared: Some(blocks), ..ragged },
        Spec {
            dtype: Fp16,
            experts: Recipe::plain(Fp16, Format::UNSCALED),
            gated: false,
            tokens: 7,
            ..ragged
        },
        Spec {
            experts: gpt_oss,
            rule: Rule::plain(Scoring::TopKSoftmax, 6, 2),
            tokens: 70,
            ..ragged
        },
        Spec { experts: per_tensor, is_weighted: false, tokens: 70, ..ragged },
        Spec {
            experts: Recipe { activation: Activation::Gelu, ..BF16 },
            shared: Some(gpt_oss),
            tokens: 9,
            ..ragged
        },
        Spec { experts: blocks.ungated(), shared: Some(BF16.ungated()), tokens: 20, ..ragged },
        Spec { experts: gpt_oss.ungated(), tokens: 21, ..ragged },
        // So many slots are counted in a launch of their own.
        Spec { tokens: 2100, hidden: 136, intermediate: 16, ..ragged },
        // Experts so wide, with so many rows, get a sorted copy of the tokens on every target.
        Spec {
            rule: Rule::plain(Scoring::Softmax, 2, 2),
            tokens: 200,
            hidden: 40,
            intermediate: 1544,
            ..ragged
        },
    ];
    let format = mxfp4::FORMAT.for_fp8(machine.target);
    let scaled = format.filter(|_| machine.has_scaled_mma() || machine.gathers()).map(|format| {
        [false, true].map(|is_static| Spec {
            experts: Recipe { dtype: fp8, format, is_static, ..gpt_oss },
            tokens: 40 + usize::from(is_static),
            ..ragged
        })
    });
    let specs = specs.into_iter().chain(scaled.into_iter().flatten());
    let case = |(index, spec): (usize, Spec)| {
        let Spec {
            experts: Recipe { dtype, format, .. }, tokens, hidden, intermediate, rule, ..
        } = spec;
        let shared = spec.shared.map_or(String::new(), |it| format!(", shared {}", it.dtype));
        let ungated = if spec.experts.is_gated { "" } else { " ungated" };
        let routing = if spec.gated { "gate" } else { "given ids" };
        let name = format!(
            "layer: {dtype}({}){ungated}{shared}, {routing}, {tokens}x{hidden}x{intermediate}, {} of {}",
            format.name, rule.top_k, rule.experts
        );
        // In the cover, a vendor's two targets take turns.
        let in_cover = (index + machine.target as usize).is_multiple_of(2);
        Case {
            in_cover,
            ..Case::new(name, move |stream, rng| run(stream, rng, spec)).alone_on_gpu()
        }
    };
    specs.enumerate().map(case).collect()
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
        let shared = spec.shared.map(|recipe| {
            Weights::random(stream, rng, recipe, &[intermediate + 8, hidden], padded)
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

    fn poisoned_out(&self, stream: &Stream) -> Result<PlacedOperand> {
        let Spec { dtype, experts, tokens, hidden, .. } = self.spec;
        let recipe =
            if experts.is_static { experts } else { Recipe::plain(dtype, Format::UNSCALED) };
        recipe.poisoned(stream, &[tokens, hidden])
    }

    fn gate_bias(&self) -> Option<TensorView<'_>> {
        self.spec.experts.biased.then(|| self.bias.view())
    }

    /// The layer as separate calls. With a gate, this leaves its choice in `ids` and `weights`.
    fn staged(&self, stream: &Stream) -> Outcome<Placed> {
        let Spec { dtype, rule, tokens, hidden, intermediate, experts, .. } = self.spec;
        let [gate_sums, shared_sums] =
            sums_in_layer([tokens, rule.top_k], [hidden, intermediate], experts.dtype);
        let poisoned = |dtype, shape: &[usize]| {
            PlacedOperand::poisoned(stream, dtype, shape, Placement::Padded)
        };
        let logits = poisoned(Fp32, &[tokens, rule.experts])?;
        if self.spec.gated {
            let gemm = Gemm::new(self.x.operand(), self.gate.view(), logits.operand());
            let partials = partials(stream, gate_sums)?;
            let links = Links { partials: Some(partials.view()), ..Links::default() };
            self.gate_bias().map_or(gemm, |bias| gemm.bias(bias)).linked(links).run(stream)?;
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
        let sorted = self.spec.experts.poisoned(stream, &[tokens * rule.top_k, hidden])?;
        moe::scatter(stream, self.x.operand(), rows.view(), sorted.operand())?;
        let routed = self.experts.run(stream, &sorted, Some(ends.view()), dtype, 0)?;

        let quantized = poisoned(stream.device().fp8(), &[tokens, hidden])?;
        crate::quantize(stream, self.x.values.view(), quantized.operand())?;
        let input =
            |shared: &Weights| if shared.recipe.dtype.is_fp8() { &quantized } else { &self.x };
        let shared = self
            .shared
            .as_ref()
            .map(|shared| shared.run(stream, input(shared), None, dtype, shared_sums))
            .transpose()?;
        let out = self.poisoned_out(stream)?;
        let shared_view = shared.as_ref().map(|shared| shared.values.view());
        moe::combine(
            stream,
            routed.values.view(),
            rows.view(),
            self.spec.is_weighted.then(|| self.weights.view()),
            shared_view,
            out.operand(),
        )?;
        stream.synchronize()?;
        Ok(out.values)
    }

    fn compare(&self, stream: &Stream, x: &Host, got: &HostOperand) -> Outcome {
        let (ids, weights) = (self.ids.read(stream)?, self.weights.read(stream)?);
        let has_fp8 = [Some(self.spec.experts), self.spec.shared]
            .into_iter()
            .flatten()
            .any(|recipe| recipe.dtype.is_fp8());
        for token in (0..self.spec.tokens).filter(|&token| !x.at(0, token, 0).is_nan()) {
            let factors = if self.spec.is_weighted {
                weights.row(0, token)
            } else {
                vec![1.0; self.spec.rule.top_k]
            };
            let terms = self.experts.terms(
                self.shared.as_ref(),
                &x.row(0, token),
                &ids.row(0, token),
                &factors,
            );
            reference::compare_layer_row(token, &got.row(0, token), &terms, has_fp8)?;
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
        true => Routing::gate(
            fixture.gate.view(),
            fixture.gate_bias(),
            spec.rule.router(fixture.bias.view()),
        ),
        false => Routing::given(fixture.ids.view(), fixture.weights.view(), None),
    };
    let routing = if spec.is_weighted { routing } else { routing.unweighted() };
    let size = layer.workspace_bytes(spec.tokens, spec.rule.top_k)?;
    let workspace = Tensor::zeros(stream, Uint8, &[size])?;
    let out = fixture.poisoned_out(stream)?;
    let call = || layer.run(stream, fixture.x.operand(), &routing, out.operand(), &workspace);
    // Before any eager call, so that the kernels are loaded under capture.
    let graph = stream.capture(call)?;

    for round in 0..3 {
        let x = fixture.refill(stream, rng)?;
        let staged = fixture.staged(stream)?.read_bytes(stream)?;
        for replays in [false, true] {
            let garbage: Vec<u8> = (0..size).map(|_| [0, 0xff, rng.u8(..)][round]).collect();
            workspace.write_bytes(stream, &garbage)?;
            out.values.poison_again(stream)?;
            if replays { graph.replay(stream) } else { call() }?;
            ensure!(
                out.values.read_bytes(stream)? == staged,
                "one call differs from its stages (round {round}, replayed: {replays})"
            );
        }
        if round == 0 {
            fixture.compare(stream, &x, &out.read(stream)?)?;
        }
    }
    Ok(())
}
