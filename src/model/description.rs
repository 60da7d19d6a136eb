//! What a config says of its MoE layers.

use serde_json::Value;

use super::{
    family::{FAMILIES, Family, Method, Setting, Shared, Tensors},
    layer::{Experts, Sizes},
    quantization::Quantization,
};
use crate::{
    Activation, DType, Error, Result,
    config::Config,
    error::one_of,
    moe::Scoring,
    ops::{gemm::epilogue::FUNCTIONS, packed::Packing},
};

const MAX_COUNT: usize = 1 << 30;
// Every family's spellings of each setting.
const EXPERTS: [&str; 3] = ["n_routed_experts", "num_experts", "num_local_experts"];
const TOP_K: [&str; 3] = ["num_experts_per_tok", "num_experts_per_token", "experts_per_token"];
const SHARED_COUNT: [&str; 2] = ["n_shared_experts", "num_shared_experts"];
const SHARED_SIZE: [&str; 2] = ["shared_expert_intermediate_size", "shared_intermediate_size"];
const SCORING: [&str; 2] = ["scoring_func", "moe_router_activation_func"];
const GROUPS: [&str; 2] = ["n_group", "num_expert_group"];
const RENORMALIZE: [&str; 2] = ["norm_topk_prob", "moe_renormalize"];
/// Experts that work in a narrower space than the tokens.
const LATENT: [&str; 2] = ["moe_latent_size", "routed_expert_hidden_size"];

const METHODS: [(&str, Method); 3] = [
    ("greedy", (false, false)),
    ("group_limited_greedy", (false, true)),
    ("noaux_tc", (true, true)),
];

#[derive(Clone, Debug)]
pub(super) struct Description {
    /// Layers differ where a checkpoint leaves some unquantised.
    pub layers: Vec<Sizes>,
    pub tensors: &'static Tensors,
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
    pub fn read(outer: &Config, quantization_file: Option<&Config>) -> Result<Self> {
        let inner = outer.section("text_config")?;
        let config = inner.as_ref().unwrap_or(outer);
        let (family, model_type) = family_of(config, outer)?;
        if let Some(key) = LATENT.into_iter().find(|key| config.get(key).is_some()) {
            return Err(
                config.refuse(key, "gives the experts a latent space, which is not supported")
            );
        }
        let mut reader = Reader { config, family, model_type, conflict: None };
        let activation = reader.activation()?;
        let dtype = half_type(config)?.or(half_type(outer)?).unwrap_or(DType::Bf16);
        let quantization = Quantization::read(config, outer, quantization_file)?;
        if let Some(Packing { title, decoded, .. }) =
            quantization.packing().filter(|it| it.decoded != dtype)
        {
            let needed = if *decoded == DType::Bf16 { "bfloat16" } else { "float16" };
            return Err(config
                .refuse_whole(format!("has {title} weights, which need {needed}, not {dtype}")));
        }

        // The tensors' shapes check these sizes, so any family's spelling may give them.
        let hidden = reader.size(&["hidden_size"], family.hidden)?;
        let intermediate = reader.size(family.intermediate.keys, family.intermediate.default)?;
        let experts = reader.size(&EXPERTS, family.experts)?;
        let (shared, states_shared) = reader.shared(intermediate)?;

        let top_k = match reader
            .setting(family.top_k, &TOP_K, |key| config.count_in(&[key], 1..=MAX_COUNT))?
        {
            0 => config.count(family.top_k.keys)?,
            top_k => top_k,
        };
        let (scoring, biased, groups) = reader.routing(experts)?;
        // Python takes null for false.
        let flag = |key: &str| Ok(config.flag(key)?.or(config.has(key).then_some(false)));
        let renormalize = reader.setting(family.renormalize, &RENORMALIZE, flag)?;
        let scale =
            reader.setting(family.scale, &["routed_scaling_factor"], |key| config.positive(key))?;

        let layer = |(routed, shared_format)| Sizes {
            hidden,
            dtype,
            experts,
            routed: Experts { intermediate, format: routed },
            shared: (shared > 0).then_some(Experts { intermediate: shared, format: shared_format }),
            activation,
            has_biases: family.tensors.gate_bias.is_some(),
            renormalize,
            scale,
            top_k,
            scoring,
            biased,
            groups,
        };
        let layers = quantization.formats().into_iter().map(layer).collect();
        Ok(Self { layers, tensors: &family.tensors, states_shared, conflict: reader.conflict })
    }
}

impl Reader<'_> {
    fn size(&self, keys: &[&str], default: usize) -> Result<usize> {
        let is_absent = default > 0 && !keys.iter().any(|key| self.config.has(key));
        if is_absent { Ok(default) } else { self.config.count(keys) }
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
        let setting = match self.family.shared {
            Shared::Count(count) => Setting { default: count.default * intermediate, ..count },
            Shared::Gated(default) => Setting { keys: &SHARED_SIZE[..1], default },
        };
        let spellings = [SHARED_COUNT, SHARED_SIZE].concat();
        // A null among another family's keys states nothing.
        let is_stated =
            |key: &&str| config.get(key).is_some() || setting.keys.contains(key) && config.has(key);
        let stated = Vec::from_iter(spellings.into_iter().filter(is_stated));
        Ok((self.setting(setting, &stated, channels)?, !stated.is_empty()))
    }

    fn activation(&mut self) -> Result<Activation> {
        let config = self.config;
        let limit = config.positive("swiglu_limit")?;
        if let Some(Activation::ClampedSilu { alpha, limit: usual }) = self.family.activation {
            let alpha = Setting { keys: &[], default: alpha };
            let alpha = self.setting(alpha, &["swiglu_alpha"], |key| config.positive(key))?;
            return Ok(Activation::ClampedSilu { alpha, limit: limit.unwrap_or(usual) });
        }
        if limit.is_some() {
            return Err(config.refuse("swiglu_limit", "is supported only in gpt-oss"));
        }
        if let Some(fixed) = self.family.activation {
            return Ok(fixed);
        }
        let names =
            FUNCTIONS.iter().flat_map(|it| it.hidden_acts.iter().map(|&name| (name, it.usual)));
        Ok(config.choice(&["hidden_act"], &Vec::from_iter(names))?.unwrap_or_default())
    }

    /// The scoring, whether it is biased, and the groups with how many of them are kept.
    fn routing(&mut self, experts: usize) -> Result<(Scoring, bool, (usize, usize))> {
        let (config, family) = (self.config, self.family);
        // No key of a config can name that scoring.
        if family.scoring.default == Scoring::TopKSoftmax {
            return Ok((family.scoring.default, false, (1, 1)));
        }
        let scorings = [("softmax", Scoring::Softmax), ("sigmoid", Scoring::Sigmoid)];
        let scoring =
            self.setting(family.scoring, &SCORING, |key| config.choice(&[key], &scorings))?;
        let method = |key: &str| config.choice(&[key], &METHODS);
        let (biased, is_grouped) = self.setting(family.method, &["topk_method"], method)?;
        if biased && !family.method.default.0 {
            self.note_conflict("topk_method");
        }
        let bias = Setting { keys: &[], default: biased };
        let biased = self.setting(bias, &["use_routing_bias"], |key| config.flag(key))?;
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
        Ok((scoring, biased, (groups, self.size(&["topk_group"], family.top_groups)?)))
    }
}

fn family_of(config: &Config, outer: &Config) -> Result<(&'static Family, String)> {
    let named = if config.word(&["model_type"])?.is_some() { config } else { outer };
    let model_type = named.word(&["model_type"])?;
    let model_type = model_type.ok_or_else(|| config.refuse("model_type", "is missing"))?;
    let stem = model_type.strip_suffix("_text").unwrap_or(&model_type);
    let known = FAMILIES.iter().find(|family| family.names.contains(&stem));
    let has_none =
        EXPERTS.iter().find_map(|key| config.get(key)).is_some_and(|it| it.as_f64() == Some(0.0));
    let problem = match known {
        Some(family) if !has_none => return Ok((family, model_type)),
        None if !has_none && mentions_experts(outer) => {
            let mut names = Vec::from_iter(FAMILIES.iter().flat_map(|family| family.names));
            names.sort();
            format!("is not supported; it must be {}", one_of(names))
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
