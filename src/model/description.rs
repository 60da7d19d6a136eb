//! What a config says of its MoE layers.

use serde_json::Value;

use super::{
    family::{Extra, FAMILIES, Family, Function, Method, Setting, Shared, fixed},
    layer::{Experts, LatentSpace, Sizes},
    quantization::{Quantization, Scheme},
};
use crate::{
    Activation, DType, Error, Result,
    config::Config,
    error::one_of,
    moe::Scoring,
    ops::{format::Packing, gemm::epilogue::FUNCTIONS},
};

const MAX_COUNT: usize = 1 << 30;
/// Those in which a model keeps its language model's keys, from the outside in.
const SECTIONS: [&str; 5] =
    ["thinker_config", "text_config", "language_config", "llm_config", "ffn_config"];
// Every family's spellings of each setting.
const HIDDEN: [&str; 2] = ["hidden_size", "d_model"];
const EXPERTS: [&str; 4] =
    ["n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"];
const TOP_K: [&str; 7] = [
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "moe_k",
    "moe_top_k",
    "moe_topk",
    "top_k_experts",
];
const SHARED_COUNT: [&str; 3] =
    ["n_shared_experts", "num_shared_experts", "moe_num_shared_experts"];
const SHARED_SIZE: [&str; 5] = [
    "shared_expert_intermediate_size",
    "shared_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "share_expert_dim",
    "share_expert_dims",
];
const SCORING: [&str; 6] = [
    "scoring_func",
    "moe_router_activation_func",
    "moe_router_activation",
    "expert_selection_fn",
    "score_func",
    "score_function",
];
const BIASED: [&str; 4] =
    ["use_routing_bias", "use_expert_bias", "use_moe_router_bias", "moe_router_enable_expert_bias"];
const GROUPS: [&str; 2] = ["n_group", "num_expert_group"];
const RENORMALIZE: [&str; 5] = [
    "norm_topk_prob",
    "moe_renormalize",
    "moe_normalize_expert_weights",
    "norm_expert_weight",
    "route_norm",
];
const SCALE: [&str; 5] = [
    "routed_scaling_factor",
    "moe_routed_scaling_factor",
    "moe_router_scaling_factor",
    "route_scale",
    "router_scaling_factor",
];
/// Experts that work in a narrower space than the tokens.
const LATENT: [&str; 2] = ["moe_latent_size", "routed_expert_hidden_size"];

const METHODS: [(&str, Method); 3] = [
    ("greedy", (false, false)),
    ("group_limited_greedy", (false, true)),
    ("noaux_tc", (true, true)),
];
const SCORINGS: [(&str, Scoring); 3] = [
    ("softmax", Scoring::Softmax),
    ("sigmoid", Scoring::Sigmoid),
    ("sqrtsoftplus", Scoring::SqrtSoftplus),
];

#[derive(Clone, Debug)]
pub(super) struct Description {
    /// Layers can differ in their formats, their activations and their way of choosing experts.
    pub layers: Vec<Sizes>,
    pub family: &'static Family,
    pub quantization: Quantization,
    /// Step's, of the routed and the shared experts, by layer. 0 is none.
    pub limits: [Vec<f32>; 2],
    /// Whether the config states the shared experts' size, and not just its family's default.
    pub states_shared: bool,
    /// A key that transformers' block ignores, and that an engine's may honour. Kernels follow the
    /// key. Weights are not loaded, as either result could be the wrong one.
    pub conflict: Option<Error>,
}

struct Reader<'c> {
    config: &'c Config,
    family: &'static Family,
    model_type: String,
    conflict: Option<Error>,
}

impl Description {
    /// With `read_as`, the config's own `model_type` does not count.
    pub fn read(
        outer: &Config,
        quantization_file: Option<&Config>,
        read_as: Option<&str>,
    ) -> Result<Self> {
        let mut nested = vec![outer.clone()];
        for key in SECTIONS {
            nested.extend(nested[nested.len() - 1].section(key)?);
        }
        nested.reverse();
        let (config, (family, model_type)) = (&nested[0], family_of(&nested, read_as)?);
        let mut reader = Reader { config, family, model_type, conflict: None };
        reader.refuse_unsupported()?;

        let dtypes = nested.iter().filter_map(|it| half_type(it).transpose());
        let dtype = dtypes.into_iter().next().transpose()?.unwrap_or(DType::Bf16);
        let quantization = Quantization::read(&nested, quantization_file, &family.tensors)?;
        if let Some(Packing { title, .. }) =
            quantization.packings().find(|it| !it.decoded.contains(&dtype))
        {
            return Err(config
                .refuse_whole(format!("has {title} weights, which need bfloat16, not {dtype}")));
        }

        // The tensors' shapes check these sizes, so any family's spelling may give them.
        let hidden = match outer.optional_count(&HIDDEN[1..])? {
            Some(dbrx) if family.names == ["dbrx"] => dbrx,
            _ => reader.size(&HIDDEN[..1], family.hidden)?,
        };
        let intermediate = reader.size(family.intermediate.keys, family.intermediate.default)?;
        let experts = reader.size(&EXPERTS, family.experts)?;
        let (shared, states_shared) = reader.shared(intermediate)?;
        let [activation, shared_activation] = reader.activations()?;
        let is_gated = !family.has(Extra::Ungated);
        let part = |intermediate, activation| Experts {
            intermediate,
            scheme: Scheme::UNSCALED,
            activation,
            is_gated,
        };

        let top_k =
            match reader.setting(family.top_k, &TOP_K, |key| same_in_all_layers(config, &[key]))? {
                0 => config.count(family.top_k.keys)?,
                top_k => top_k,
            };
        let (scoring, biased, groups) = reader.routing(experts)?;
        let is_averaged = shared > 0 && reader.is_averaged()?;
        let scale = reader.setting(family.scale, &SCALE, |key| config.positive(key))?;
        let epsilon = || config.positive("rms_norm_eps");
        let norm = (config.flag("latent_moe_use_norm")? == Some(true))
            .then_some(epsilon()?.unwrap_or(1e-5));
        let latent = config.count_in(&LATENT, 1..=MAX_COUNT)?;
        let first = Sizes {
            hidden,
            dtype,
            experts,
            routed: part(intermediate, activation),
            shared: (shared > 0).then_some(part(shared, shared_activation)),
            has_shared_gate: family.has(Extra::SharedGate) || is_averaged,
            latent: latent.map(|width| LatentSpace { width, scheme: Scheme::UNSCALED, norm }),
            weights_input: family.has(Extra::WeightOnInput),
            has_biases: family.has(Extra::Biases) || family.has(Extra::OutputBias),
            has_gate_bias: family.has(Extra::Biases),
            gate_norm: family.has(Extra::GateNorm).then_some(epsilon()?.unwrap_or(1e-6)),
            // Cohere's softmax is over the chosen experts, whatever the key says.
            renormalize: reader.renormalize()?
                || family.has(Extra::Averaged) && scoring == Scoring::Softmax,
            scale: if is_averaged { scale / 2.0 } else { scale },
            top_k,
            scoring,
            biased,
            groups,
        };

        let limits = reader.limits()?;
        let mut kinds = vec![first];
        kinds.extend(family.has(Extra::HashLayers).then_some(Sizes { biased: false, ..first }));
        let largest = limits.each_ref().map(|limits| limits.iter().copied().fold(0.0, f32::max));
        kinds.extend((largest != [0.0; 2]).then(|| first.with_limits(largest)));
        let layers = kinds.into_iter().flat_map(|kind| quantization.layers_like(kind)).collect();
        Ok(Self { layers, family, quantization, limits, states_shared, conflict: reader.conflict })
    }
}

impl Reader<'_> {
    fn refuse_unsupported(&self) -> Result<()> {
        let (config, family) = (self.config, self.family);
        let is_on =
            |key: &&str| config.get(key).is_some_and(|it| it != false && it.as_f64() != Some(0.0));
        let keys = family.extras.iter().filter_map(|extra| match extra {
            Extra::Refused(key) => Some(*key),
            _ => None,
        });
        let latent = LATENT.into_iter().filter(|_| !family.has(Extra::Latent));
        let is_limited =
            matches!(family.activation, Function::Clamped(_) | Function::Limited { .. });
        let limit = Some("swiglu_limit").filter(|_| !is_limited);
        match keys.chain(latent).chain(limit).find(is_on) {
            Some(key) => {
                Err(config.refuse(key, format!("is not supported in {}", self.model_type)))
            }
            None => Ok(()),
        }
    }

    fn size(&self, keys: &[&str], default: usize) -> Result<usize> {
        let is_absent = default > 0 && !keys.iter().any(|key| self.config.has(key));
        match same_in_all_layers(self.config, keys)? {
            Some(size) => Ok(size),
            None if is_absent => Ok(default),
            None => self.config.count(keys),
        }
    }

    fn note_conflict(&mut self, key: &str) {
        let problem = format!(
            "is {:.60}, but transformers' {} block computes as if it were not; remove the key to load that block",
            self.config.get(key).unwrap_or(&Value::Null).to_string(),
            self.model_type
        );
        self.conflict.get_or_insert(self.config.refuse(key, problem));
    }

    /// The value that the config states in any of the `spellings`, or else the default.
    fn setting<T: Copy + PartialEq>(
        &mut self,
        setting: Setting<T>,
        spellings: &[&str],
        read: impl Fn(&str) -> Result<Option<T>>,
    ) -> Result<T> {
        let mut own = setting.keys.iter().filter_map(|key| read(key).transpose());
        let own = own.next().transpose()?;
        let mut value = own;
        for key in spellings {
            let Some(stated) = read(key)? else { continue };
            if stated != own.unwrap_or(setting.default) {
                self.note_conflict(key);
            }
            value.get_or_insert(stated);
        }
        Ok(value.unwrap_or(setting.default))
    }

    /// The channels of all shared experts, and whether the config states them.
    fn shared(&mut self, intermediate: usize) -> Result<(usize, bool)> {
        let config = self.config;
        let channels = |key: &str| -> Result<Option<usize>> {
            // MiniMax gives its size as a list of one.
            let stated = config.counts(&[key], 0..=MAX_COUNT)?.into_iter().max().unwrap_or(0);
            let unit = if SHARED_COUNT.contains(&key) { intermediate } else { 1 };
            Ok(config.has(key).then_some(stated * unit))
        };
        let (setting, counts) = match self.family.shared {
            Shared::Count(count) => {
                (Setting { default: count.default * intermediate, ..count }, &SHARED_COUNT[..])
            }
            // Such a family's count says nothing of the size.
            Shared::Size(size) => (size, &[][..]),
        };
        // A null among another family's keys states nothing.
        let is_stated =
            |key: &&str| config.get(key).is_some() || setting.keys.contains(key) && config.has(key);
        let stated = Vec::from_iter([counts, &SHARED_SIZE].concat().into_iter().filter(is_stated));
        let is_fixed = setting.keys.is_empty();
        Ok((self.setting(setting, &stated, channels)?, is_fixed || !stated.is_empty()))
    }

    fn is_averaged(&self) -> Result<bool> {
        let ways = [("average", true), ("sum", false)];
        let stated = || self.config.choice(&["shared_expert_combination_strategy"], &ways);
        Ok(self.family.has(Extra::Averaged) && stated()?.unwrap_or(true))
    }

    fn renormalize(&mut self) -> Result<bool> {
        let config = self.config;
        // Python takes null for false. DBRX gives the order of a norm, of which 1 is the sum.
        let flag = |key: &str| {
            let read = |it: &Value| it.as_bool().or((it.as_f64() == Some(1.0)).then_some(true));
            Ok(config.optional(&[key], "true or false", read)?.or(config.has(key).then_some(false)))
        };
        self.setting(self.family.renormalize, &RENORMALIZE, flag)
    }

    /// Of the routed experts and of the shared ones.
    fn activations(&mut self) -> Result<[Activation; 2]> {
        let config = self.config;
        let limit = config.positive("swiglu_limit")?;
        let only_silu = || config.choice(&["hidden_act"], &[("silu", ()), ("swish", ())]);
        Ok(match self.family.activation {
            Function::Clamped(alpha) => {
                let alpha = self.setting(alpha, &["swiglu_alpha"], |key| config.positive(key))?;
                [Activation::ClampedSilu { alpha, limit: limit.unwrap_or(7.0) }; 2]
            }
            Function::Limited { is_shared_too } => {
                only_silu()?;
                let limited = Activation::LimitedSilu { limit: limit.unwrap_or(10.0) };
                [limited, if is_shared_too { limited } else { Activation::Silu }]
            }
            Function::Capped => only_silu().map(|_| [Activation::Silu; 2])?,
            Function::Named(setting) => [self.named_activation(setting)?; 2],
        })
    }

    fn named_activation(
        &self,
        Setting { keys, default }: Setting<Activation>,
    ) -> Result<Activation> {
        let config = self.config;
        let names =
            FUNCTIONS.iter().flat_map(|it| it.hidden_acts.iter().map(|&name| (name, it.usual)));
        let names = Vec::from_iter(names);
        // DBRX has the name in an object.
        let named = match keys.first().filter(|key| config.get(key).is_some_and(Value::is_object)) {
            Some(key) => config.required_section(key)?.choice(&["name"], &names)?,
            None => config.choice(keys, &names)?,
        };
        Ok(match named.unwrap_or(default) {
            Activation::Situ { .. } => Activation::Situ {
                beta: config.positive("activation_situ_beta")?.unwrap_or(1.0),
                linear_beta: config
                    .positive("activation_situ_linear_beta")?
                    .unwrap_or(f32::INFINITY),
            },
            other => other,
        })
    }

    fn limits(&self) -> Result<[Vec<f32>; 2]> {
        if !matches!(self.family.activation, Function::Capped) {
            return Ok(Default::default());
        }
        let limit =
            |it: &Value| it.as_f64().or(it.is_null().then_some(0.0)).filter(|it| *it >= 0.0);
        let of = |key| self.config.list(&[key], "a number from 0 up", |it| Some(limit(it)? as f32));
        Ok([of("swiglu_limits")?, of("swiglu_limits_shared")?])
    }

    /// The scoring, whether it is biased, and the groups with how many of them are kept.
    fn routing(&mut self, experts: usize) -> Result<(Scoring, bool, (usize, usize))> {
        let (config, family) = (self.config, self.family);
        // No key of a config can name that scoring.
        if family.scoring.default == Scoring::TopKSoftmax {
            return Ok((family.scoring.default, false, (1, 1)));
        }
        let scoring =
            self.setting(family.scoring, &SCORING, |key| config.choice(&[key], &SCORINGS))?;
        let method = |key: &str| config.choice(&[key], &METHODS);
        let (biased, is_grouped) = self.setting(family.method, &["topk_method"], method)?;
        if biased && !family.method.default.0 {
            self.note_conflict("topk_method");
        }
        let bias = Setting { keys: family.bias_keys, ..fixed(biased) };
        let biased = self.setting(bias, &BIASED, |key| config.flag(key))?;
        if !is_grouped {
            return Ok((scoring, biased, (1, 1)));
        }

        let count = |key: &str| {
            Ok(config.has(key).then_some(config.optional_count(&[key])?.unwrap_or(1).max(1)))
        };
        let groups = self.setting(family.groups, &GROUPS, count)?;
        if groups == 1 {
            return Ok((scoring, biased, (1, 1)));
        }
        if !GROUPS.iter().any(|key| config.has(key))
            && (!experts.is_multiple_of(groups) || experts == groups)
        {
            let problem =
                format!("is missing, and its default of {groups} does not suit {experts} experts");
            self.conflict.get_or_insert(config.refuse(GROUPS[0], problem));
            return Ok((scoring, biased, (1, 1)));
        }
        let kept = self.size(&["topk_group"], family.top_groups)?;
        Ok((scoring, biased || family.has(Extra::ZeroBias), (groups, kept)))
    }
}

/// Hunyuan gives its sizes as lists, with an entry for each layer.
fn same_in_all_layers(config: &Config, keys: &[&str]) -> Result<Option<usize>> {
    let all = config.counts(keys, 1..=MAX_COUNT)?;
    match keys.iter().find(|key| config.get(key).is_some()) {
        Some(key) if all.iter().any(|it| *it != all[0]) => {
            Err(config.refuse(key, "must be the same in all layers"))
        }
        _ => Ok(all.first().copied()),
    }
}

fn known_names() -> String {
    let mut names = Vec::from_iter(FAMILIES.iter().flat_map(|family| family.names));
    names.sort();
    one_of(names)
}

/// `nested` goes from the innermost section out. The first `model_type` that is known counts.
fn family_of(nested: &[Config], read_as: Option<&str>) -> Result<(&'static Family, String)> {
    let find = |name: &str| {
        let stem = name.strip_suffix("_text").unwrap_or(name);
        FAMILIES.iter().find(|family| family.names.contains(&stem))
    };
    if let Some(name) = read_as {
        let unknown =
            || Error::argument("family", format!("must be {}, not {name:?}", known_names()));
        return Ok((find(name).ok_or_else(unknown)?, name.into()));
    }
    let (config, mut stated) = (&nested[0], Vec::new());
    for section in nested {
        let name = section.word(&["model_type"])?.filter(|name| !name.is_empty());
        stated.extend(name.map(|name| (section, name)));
    }
    let (named, model_type) = (stated.iter().find(|(_, name)| find(name).is_some()))
        .or(stated.first())
        .ok_or_else(|| config.refuse("model_type", "is missing"))?;
    let has_none = config.get("enable_moe_block").is_some_and(|it| it == false)
        || EXPERTS
            .iter()
            .find_map(|key| config.get(key))
            .is_some_and(|it| it.as_f64() == Some(0.0));
    let problem = match find(model_type) {
        Some(family) if !has_none => return Ok((family, model_type.clone())),
        None if !has_none && mentions_experts(&nested[nested.len() - 1]) => {
            format!(
                "is not supported; it must be {}, unless one of those is given as its family",
                known_names()
            )
        }
        Some(_) => "is a dense model: it has no experts".into(),
        None => "is not supported, and reads as a dense model: no key speaks of experts".into(),
    };
    Err(named.refuse("model_type", format!("{model_type:?} {problem}")))
}

fn mentions_experts(config: &Config) -> bool {
    let is_about_them = |text: &str| text.contains("expert") || text.contains("moe");
    config.any_within(|key, value| match value {
        Value::Null | Value::Bool(false) => false,
        Value::String(name) if key == "model_type" => is_about_them(name),
        _ => is_about_them(key) && value.as_f64() != Some(0.0),
    })
}

fn half_type(config: &Config) -> Result<Option<DType>> {
    config.optional(&["dtype", "torch_dtype"], "bfloat16 or float16", |value| {
        let dtype = value.as_str()?.trim().parse().ok();
        dtype.filter(|dtype| matches!(dtype, DType::Bf16 | DType::Fp16))
    })
}
