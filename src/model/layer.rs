//! One MoE layer of a model, and what each rank holds of it.

use std::ops::Range;

use super::quantization::Scheme;
use crate::{
    Activation, DType, TensorView,
    moe::{Router, Scoring},
};

/// The routed experts, or all the shared ones together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Experts {
    pub intermediate: usize,
    pub scheme: Scheme,
    pub activation: Activation,
    pub is_gated: bool,
}

/// One rank's channels of an expert.
#[derive(Clone, Debug)]
pub(super) struct Share {
    pub own: Range<usize>,
    /// Those, widened to whole scale blocks. The others are zero on this rank.
    pub held: Range<usize>,
}

impl Experts {
    /// What `rank` of `tp` holds, or why there is no such thing.
    pub fn share(self, rank: usize, tp: usize) -> Result<Share, String> {
        let (intermediate, format) = (self.intermediate, self.scheme.stored);
        let (block, unit) = (format.shard_block(), format.shard_unit());
        if !intermediate.is_multiple_of(tp * unit) && tp > 1 {
            let shares =
                if unit == 1 { "equal shares".into() } else { format!("multiples of {unit}") };
            return Err(format!(
                "has an intermediate size of {intermediate}, which tp {tp} does not divide into {shares}"
            ));
        }
        let own = rank * intermediate / tp..(rank + 1) * intermediate / tp;
        let held = own.start / block * block..own.end.next_multiple_of(block).min(intermediate);
        Ok(Share { own, held })
    }

    fn shard(self, rank: usize, tp: usize) -> Result<Self, String> {
        Ok(Self { intermediate: self.share(rank, tp)?.held.len(), ..self })
    }
}

/// The narrower space in which some models' routed experts work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct LatentSpace {
    pub width: usize,
    /// Of the projections into it and out of it.
    pub scheme: Scheme,
    /// The epsilon of an RMSNorm of the experts' sum.
    pub norm: Option<f32>,
}

/// What a config says of a layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Sizes {
    pub hidden: usize,
    /// Of the tokens.
    pub dtype: DType,
    pub experts: usize,
    pub routed: Experts,
    pub shared: Option<Experts>,
    pub has_shared_gate: bool,
    pub latent: Option<LatentSpace>,
    pub weights_input: bool,
    /// On every projection.
    pub has_biases: bool,
    pub has_gate_bias: bool,
    /// The epsilon of an RMSNorm of the gate's input.
    pub gate_norm: Option<f32>,
    pub top_k: usize,
    pub scoring: Scoring,
    /// Whether the scores have a bias, for choosing.
    pub biased: bool,
    pub renormalize: bool,
    pub scale: f32,
    /// How many there are, and how many are kept.
    pub groups: (usize, usize),
}

impl Sizes {
    /// Of the rows that the routed experts take.
    pub fn width(&self) -> usize {
        self.latent.map_or(self.hidden, |latent| latent.width)
    }

    /// With Step's limits of the routed and the shared experts, where they are not 0.
    pub fn with_limits(self, [routed, shared]: [f32; 2]) -> Self {
        let capped = |part: Experts, limit: f32| match limit > 0.0 {
            true => Experts { activation: Activation::CappedSilu { limit }, ..part },
            false => part,
        };
        Self {
            routed: capped(self.routed, routed),
            shared: self.shared.map(|it| capped(it, shared)),
            ..self
        }
    }

    /// With each part's scheme as `change` makes it.
    pub fn with_schemes(self, change: impl Fn(Scheme) -> Scheme) -> Self {
        let experts = |it: Experts| Experts { scheme: change(it.scheme), ..it };
        // No room is kept to round the rows of a latent projection to FP4.
        let latent =
            self.latent.map(|it| LatentSpace { scheme: change(it.scheme).taking_fp4(false), ..it });
        Self { routed: experts(self.routed), shared: self.shared.map(experts), latent, ..self }
    }

    /// The different layers that ranks hold with each of these `counts` of experts, or what does
    /// not divide.
    pub fn shards(&self, counts: &[usize], tp: usize) -> Result<Vec<Self>, String> {
        let mut shards = Vec::new();
        for rank in 0..tp {
            let routed = self.routed.shard(rank, tp)?;
            let shared = self.shared.map(|shared| shared.shard(rank, tp)).transpose()?;
            for shard in counts.iter().map(|&experts| Self { experts, routed, shared, ..*self }) {
                shards.extend((!shards.contains(&shard)).then_some(shard));
            }
        }
        Ok(shards)
    }

    /// `bias` is used only if the layer has one.
    pub fn router<'a>(&self, bias: Option<TensorView<'a>>) -> Router<'a> {
        let router = Router::new(self.scoring, self.top_k).groups(self.groups.0, self.groups.1);
        let router = router.renormalize(self.renormalize).scale(self.scale);
        bias.filter(|_| self.biased).map_or(router, |bias| router.bias(bias))
    }
}
