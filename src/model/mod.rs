//! From a model's config, or a manifest, to the kernels that it needs; and from its checkpoint to
//! its weights.

mod assembly;
mod checkpoint;
mod cut;
mod description;
mod family;
mod files;
#[cfg(feature = "cli")]
mod gemm_table;
mod imaginary;
mod layer;
mod listing;
mod load;
#[cfg(feature = "cli")]
pub(crate) mod manifest;
mod matrices;
mod modules;
mod names;
mod part;
mod placement;
mod quantization;
mod reader;
mod shard;
mod sites;
#[cfg(test)]
mod tests;
mod weights;

use std::path::Path;

pub use self::weights::Weights;
use self::{
    description::Description, layer::Sizes, listing::Call, placement::Placement,
    quantization::Scheme,
};
use crate::{
    Device, Error, Result, Target,
    collective::{self, Accumulation},
    config::Config,
    error::require,
    group::Topology,
    jit::Variant,
    ops::{MAX_EXPERTS, Work},
};

pub(crate) const MAX_TOKENS: usize = 1 << 24;
pub(crate) const MAX_RANKS: usize = 1024;

/// The MoE layers of a model, as its Hugging Face `config.json` describes them.
///
/// ```no_run
/// use warpsmith::{Device, Model};
///
/// let model = Model::open("DeepSeek-V3/config.json")?.sharded(8, 1)?;
/// model.preload(&Device::cuda(0)?, 8192)?;
/// # Ok::<(), warpsmith::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Model {
    /// For messages.
    config: Config,
    description: Description,
    ep: usize,
    tp: usize,
    /// For listing the kernels between ranks.
    node_size: Option<usize>,
    is_batch_invariant: bool,
    has_own_tokens: bool,
    /// The family that it is read as, if the caller has named one.
    family: Option<String>,
    redundant: Vec<usize>,
    /// Whether its activations are FP8, if the caller has chosen.
    takes_fp8: Option<bool>,
    takes_fp4: bool,
}

impl Model {
    /// Reads the file, or the folder that holds it, and any `hf_quant_config.json` beside it. A dense
    /// model, or one whose family or quantisation is not known, is an error that names it.
    pub fn open(config: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(config.as_ref(), None)
    }

    /// The same for a `model_type` that is not known, whose MoE block is that of a known `family`,
    /// such as `"deepseek_v3"`.
    pub fn open_as(config: impl AsRef<Path>, family: &str) -> Result<Self> {
        Self::open_with(config.as_ref(), Some(family))
    }

    pub(crate) fn open_with(config: &Path, family: Option<&str>) -> Result<Self> {
        let config = Config::open_json(config)?;
        let quantization_file = config.beside(quantization::MODELOPT_FILE)?;
        Self::read(config, quantization_file.as_ref(), family)
    }

    fn read(
        config: Config,
        quantization_file: Option<&Config>,
        family: Option<&str>,
    ) -> Result<Self> {
        Ok(Self {
            description: Description::read(&config, quantization_file, family)?,
            config,
            ep: 1,
            tp: 1,
            node_size: None,
            is_batch_invariant: false,
            has_own_tokens: false,
            family: family.map(String::from),
            redundant: Vec::new(),
            takes_fp8: None,
            takes_fp4: false,
        })
    }

    /// What one rank holds, when `ep` ranks share out the experts and `tp` ranks each one's
    /// channels. A share of block-scaled weights is widened to whole blocks. If the experts do not
    /// divide, the first ranks hold one more; but see [`own_tokens`](Self::own_tokens).
    pub fn sharded(&self, ep: usize, tp: usize) -> Result<Self> {
        for (name, ranks) in [("ep", ep), ("tp", tp)] {
            require!(
                (1..=MAX_RANKS).contains(&ranks),
                name,
                "must be 1 to {MAX_RANKS}, not {ranks}"
            );
        }
        let (model, refuse) =
            (Self { ep, tp, ..self.clone() }, |why| self.config.refuse_whole(why));
        let slots = model.placement(false).len();
        if slots < ep {
            return Err(refuse(format!("has {slots} experts, which are fewer than ep {ep}")));
        }
        self.layers().try_for_each(|layer| layer.shards(&[], tp).map(drop).map_err(refuse))?;
        Ok(model)
    }

    /// Adds a copy of each of these experts, which may repeat, after the model's own. Ranks share
    /// out the copies like the others. Call it before [`sharded`](Self::sharded).
    pub fn redundant(self, experts: &[usize]) -> Result<Self> {
        let count = self.experts();
        if let Some(expert) = experts.iter().find(|&&expert| expert >= count) {
            return Err(Error::argument(
                "redundant",
                format!("must name experts under {count}, not {expert}"),
            ));
        }
        let slots = count + experts.len();
        require!(
            slots <= MAX_EXPERTS,
            "redundant",
            "may make {MAX_EXPERTS} experts in all, not {slots}"
        );
        Ok(Self { redundant: experts.into(), ..self })
    }

    /// Whether quantised weights are multiplied by FP8 activations, or by 16-bit ones. By default
    /// only FP8 weights take FP8. MXFP4 can on Hopper, Blackwell and gfx950, MXFP8 on sm_100a and
    /// sm_103, and int4 on Hopper.
    pub fn fp8_activations(self, is_on: bool) -> Result<Self> {
        let usual = self.description.layers[0].routed.scheme;
        require!(
            usual.taking_fp8(is_on).takes_fp8 == is_on,
            "fp8_activations",
            "need FP8, MXFP8, MXFP4 or int4 weights, and the model's are {}",
            usual.stored.packing().map_or("not quantised", |it| it.title)
        );
        Ok(Self { takes_fp8: Some(is_on), ..self })
    }

    /// Whether experts with NVFP4 weights round their activations to NVFP4 too, which sm_100a and
    /// sm_103 can multiply. By default they do not.
    pub fn fp4_activations(self, is_on: bool) -> Result<Self> {
        let usual = self.description.layers[0].routed.scheme;
        require!(
            usual.taking_fp4(is_on).takes_fp4 == is_on,
            "fp4_activations",
            "need NVFP4 weights, and the model's are {}",
            usual.stored.packing().map_or("not of four bits", |it| it.title)
        );
        Ok(Self { takes_fp4: is_on, ..self })
    }

    /// Without redundant copies.
    pub(crate) fn experts(&self) -> usize {
        self.description.layers[0].experts
    }

    fn layers(&self) -> impl Iterator<Item = Sizes> {
        self.description.layers.iter().map(|&layer| self.with_chosen_activations(layer))
    }

    fn with_chosen_activations(&self, layer: Sizes) -> Sizes {
        layer.with_schemes(|scheme| self.as_chosen(scheme))
    }

    fn as_chosen(&self, scheme: Scheme) -> Scheme {
        self.takes_fp8.map_or(scheme, |it| scheme.taking_fp8(it)).taking_fp4(self.takes_fp4)
    }

    fn placement(&self, is_for_exchange: bool) -> Placement {
        Placement::new(self.experts(), &self.redundant, self.ep, is_for_exchange)
    }

    /// Whether its kernels are those of [batch-invariant](crate::Stream::set_batch_invariant) calls.
    #[must_use]
    pub fn batch_invariant(self, is_on: bool) -> Self {
        Self { is_batch_invariant: is_on, ..self }
    }

    /// Whether each rank brings its own tokens to [`run_over`](crate::moe::Layer::run_over), and so
    /// loads the shared experts whole. Otherwise the ranks' results for the same tokens add up.
    ///
    /// An exchange needs equal shares, so copies of the first experts then fill them.
    #[must_use]
    pub fn own_tokens(self, is_on: bool) -> Self {
        Self { has_own_tokens: is_on, ..self }
    }

    /// Loads every kernel that the layers can need for calls of up to `max_tokens`, so that none is
    /// compiled or read in the middle of traffic. Nothing is launched. Gives their number.
    pub fn preload(&self, device: &Device, max_tokens: usize) -> Result<usize> {
        let variants = self.variants(device.target(), max_tokens)?;
        Ok(device.kernels().get(device.backend(), variants.iter())?.len())
    }

    fn topology_of(&self, ranks: usize) -> Option<Topology> {
        Topology::expected(ranks, self.node_size).filter(|_| ranks > 1)
    }

    /// Every variant that a call of up to `max_tokens` can choose, on a device of any size.
    pub(crate) fn variants(&self, target: Target, max_tokens: usize) -> Result<Vec<Variant>> {
        require!(
            (1..=MAX_TOKENS).contains(&max_tokens),
            "max_tokens",
            "must be 1 to {MAX_TOKENS}, not {max_tokens}"
        );
        // Every rank's tokens can choose the experts of one.
        let received = (max_tokens * self.ep).min(MAX_TOKENS);
        let plan = |work: &mut Work| {
            work.is_batch_invariant = self.is_batch_invariant;
            for layer in self.layers() {
                layer.plan_routing(work, max_tokens)?;
                if let Some(topology) = self.topology_of(self.ep * self.tp) {
                    layer.plan_exchange(
                        work,
                        (topology, self.tp),
                        self.placement(true).len(),
                        max_tokens,
                    )?;
                }
                for shard in
                    layer.shards(&self.placement(false).counts(), self.tp).unwrap_or_default()
                {
                    shard.plan_every_form(work, received)?;
                    shard.plan(work, max_tokens, Call::Gated(layer.experts))?;
                    shard.plan_with_shared_as_routed(work, received)?;
                    if self.ep > 1 {
                        shard.plan_masked(work, received)?;
                    }
                }
            }
            Ok(())
        };
        let mut variants = Work::list(target, plan).map_err(|error: Error| {
            self.config.refuse_whole(format!("describes a layer that cannot run: {error}"))
        })?;
        if let Some(topology) = self.topology_of(self.tp) {
            let dtypes = [self.description.layers[0].dtype];
            variants.extend(collective::variants(topology, &dtypes, Accumulation::Fp32, false));
        }
        Ok(variants)
    }
}
