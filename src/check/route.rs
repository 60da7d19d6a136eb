//! Conformance cases of routing.

use fastrand::Rng;

use super::{
    Case, Outcome, ensure,
    host::Host,
    placed::{Placed, Placement},
};
use crate::{
    DType::{self, Bf16, Fp16, Fp32, Int32},
    Stream, TensorView,
    moe::{Router, Scoring, route},
};

/// A router, in a form that the reference can read.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rule {
    pub scoring: Scoring,
    pub experts: usize,
    pub top_k: usize,
    pub biased: bool,
    /// How many there are, and how many are kept.
    pub groups: (usize, usize),
    pub renormalize: bool,
    pub scale: f32,
}

impl Rule {
    pub const DEEPSEEK_V3: Self = Self {
        scoring: Scoring::Sigmoid,
        experts: 256,
        top_k: 8,
        biased: true,
        groups: (8, 4),
        renormalize: true,
        scale: 2.5,
    };

    pub const fn plain(scoring: Scoring, experts: usize, top_k: usize) -> Self {
        Self {
            scoring,
            experts,
            top_k,
            biased: false,
            groups: (1, 1),
            renormalize: false,
            scale: 1.0,
        }
    }

    pub fn router<'a>(&self, bias: TensorView<'a>) -> Router<'a> {
        let router = Router::new(self.scoring, self.top_k)
            .groups(self.groups.0, self.groups.1)
            .renormalize(self.renormalize)
            .scale(self.scale);
        if self.biased { router.bias(bias) } else { router }
    }

    fn scores(&self, logits: &[f64]) -> Vec<f64> {
        let largest = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let total: f64 = logits.iter().map(|logit| (logit - largest).exp()).sum();
        let score = |logit: &f64| match self.scoring {
            Scoring::Sigmoid => 1.0 / (1.0 + (-logit).exp()),
            Scoring::SqrtSoftplus => (logit.max(0.0) + (-logit.abs()).exp().ln_1p()).sqrt(),
            _ => (logit - largest).exp() / total,
        };
        // Scores are fp32, and one that underflows is zero.
        let flushed = |score: f64| if score < f32::MIN_POSITIVE.into() { 0.0 } else { score };
        logits.iter().map(score).map(flushed).collect()
    }

    /// The chosen experts, or `None` if the choice hangs on less than fp32 can tell apart.
    fn choose(&self, logits: &[f64], bias: &[f64]) -> Option<Vec<usize>> {
        let biased = self.scores(logits).into_iter().zip(bias).map(|(score, bias)| score + bias);
        let merits: Vec<f64> = if self.biased { biased.collect() } else { logits.into() };
        let best = |mut among: Vec<usize>, merits: &[f64], count: usize| {
            among.sort_by(|&a, &b| {
                merits[b].partial_cmp(&merits[a]).unwrap_or(std::cmp::Ordering::Equal)
            });
            let is_close = |pair: &[usize]| {
                merits[pair[0]] - merits[pair[1]] < 2e-7 * (1.0 + merits[pair[0]].abs())
            };
            let is_doubtful = self.biased && among.windows(2).take(count).any(is_close);
            (!is_doubtful).then(|| among[..count].to_vec())
        };
        let (groups, kept) = self.groups;
        let size = self.experts / groups;
        let group_merit = |group: &[f64]| {
            let mut sorted = group.to_vec();
            sorted.sort_by(|a, b| b.total_cmp(a));
            sorted.iter().take(if self.biased { 2 } else { 1 }).sum()
        };
        let open = best(
            (0..groups).collect(),
            &merits.chunks(size).map(group_merit).collect::<Vec<f64>>(),
            kept,
        )?;
        best(
            (0..self.experts).filter(|expert| open.contains(&(expert / size))).collect(),
            &merits,
            self.top_k,
        )
    }

    fn weights(&self, logits: &[f64], ids: &[usize]) -> Vec<f64> {
        let scores = self.scores(logits);
        let divides = self.renormalize || self.scoring == Scoring::TopKSoftmax;
        let total =
            if divides { ids.iter().map(|&id| scores[id]).sum::<f64>() + 1e-20 } else { 1.0 };
        ids.iter().map(|&id| scores[id] / total * f64::from(self.scale)).collect()
    }
}

pub(super) fn cases() -> Vec<Case> {
    use Scoring::{Sigmoid, Softmax, TopKSoftmax};
    let deepseek = Rule::DEEPSEEK_V3;
    let rules = [
        (deepseek, Fp32),
        (deepseek, Bf16),
        (Rule { experts: 384, groups: (1, 1), ..deepseek }, Fp32),
        (Rule { experts: 12, top_k: 3, groups: (12, 5), ..deepseek }, Fp32),
        (Rule { groups: (8, 3), scale: 16.0, ..Rule::plain(Softmax, 160, 6) }, Bf16),
        (Rule { renormalize: true, ..Rule::plain(Softmax, 128, 8) }, Bf16),
        (Rule { biased: true, ..Rule::plain(Softmax, 896, 16) }, Fp32),
        (Rule::plain(Softmax, 1024, 32), Fp16),
        (Rule::plain(Softmax, 8, 8), Fp32),
        (Rule::plain(TopKSoftmax, 33, 4), Bf16),
        (Rule::plain(Sigmoid, 16, 1), Fp16),
        (Rule::plain(Sigmoid, 1, 1), Fp32),
        (Rule { scoring: Scoring::SqrtSoftplus, top_k: 6, groups: (1, 1), ..deepseek }, Fp32),
    ];
    let case = |(rule, dtype): (Rule, DType), placement| {
        let Rule { scoring, experts, top_k, groups: (groups, kept), .. } = rule;
        let far = if placement == Placement::Far { " far offsets" } else { "" };
        let biased = if rule.biased { " biased" } else { "" };
        let name = format!(
            "route{far}: {dtype} {scoring:?}{biased} {top_k} of {experts}, {kept} of {groups} groups"
        );
        Case::new(name, move |stream, rng| run(stream, rng, rule, dtype, placement))
    };
    let far = case((deepseek, Bf16), Placement::Far).alone();
    rules.into_iter().map(|rule| case(rule, Placement::Unaligned)).chain([far]).collect()
}

fn run(
    stream: &mut Stream,
    rng: &mut Rng,
    rule: Rule,
    dtype: DType,
    placement: Placement,
) -> Outcome {
    const TOKENS: usize = 203;
    stream.limit_sms(1)?;
    let random = Host::normal(rng, dtype, &[TOKENS, rule.experts], 2.0);
    let spoiled = random.iter().enumerate().map(|(i, logit)| match i / rule.experts {
        0 => f64::NAN,
        1 => f64::INFINITY,
        2 => f64::NEG_INFINITY,
        3 if i % 2 == 0 => f64::NAN,
        4 => 0.5,
        5 => -200.0,
        // Its exponential underflows, but not the root of that.
        6 => -100.0,
        _ => logit,
    });
    let logits = Host::new(dtype, &random.shape, spoiled);
    // In this range bf16 has only a few values, so a bias that was narrowed would choose wrongly.
    let bias = Host::generate(Fp32, &[rule.experts], || 6.8 + 0.3 * rng.f64());

    let (placed_logits, placed_bias) = (
        Placed::new(stream, &logits, placement)?,
        Placed::new(stream, &bias, Placement::Unaligned)?,
    );
    let ids = Placed::poisoned(stream, Int32, &[TOKENS, rule.top_k], Placement::Unaligned)?;
    let weights = Placed::poisoned(stream, Fp32, &[TOKENS, rule.top_k], Placement::Unaligned)?;
    route(
        stream,
        &rule.router(placed_bias.view()),
        placed_logits.view(),
        ids.view(),
        weights.view(),
    )?;
    let (ids, weights) = (ids.read(stream)?, weights.read(stream)?);

    let mut decided = 0;
    for token in 0..TOKENS {
        let (logits, got) = (logits.row(0, token), ids.row(0, token));
        let is_valid = |(slot, id): (usize, &f64)| {
            (0.0..rule.experts as f64).contains(id) && !got[..slot].contains(id)
        };
        ensure!(got.iter().enumerate().all(is_valid), "token {token} has the ids {got:?}");
        if !logits.iter().all(|logit| logit.is_finite()) {
            continue;
        }
        let got: Vec<usize> = got.iter().map(|&id| id as usize).collect();
        if let Some(expected) = rule.choose(&logits, &bias.values) {
            ensure!(got == expected, "token {token} has the ids {got:?}, not {expected:?}");
            decided += 1;
        }
        for (got, expected) in weights.row(0, token).into_iter().zip(rule.weights(&logits, &got)) {
            ensure!(
                (got - expected).abs() <= 1e-5 * expected + 1e-30,
                "token {token} has the weight {got}, not {expected}"
            );
        }
    }
    ensure!(decided > TOKENS * 3 / 4, "only {decided} tokens were clear enough to compare");
    Ok(())
}
