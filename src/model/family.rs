//! What each family of models means by the keys of its config.

use super::{
    layer::{Experts, Sizes},
    quantization::Quantization,
};
use crate::{Activation, DType, Result, config::Config, error::one_of, moe::Scoring};

/// How a family routes where its config is silent.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Style {
    /// Softmax, within groups if `topk_method` says so.
    DeepSeekV2,
    /// Sigmoid with a bias, within groups.
    DeepSeekV3,
    /// Sigmoid with a bias, and experts of `intermediate_size`.
    MiniMaxM2,
    /// Softmax, and experts of `intermediate_size`.
    Mixtral,
    /// Softmax.
    Qwen,
    /// Top-k and then softmax, with biases and a clamped activation.
    GptOss,
}

/// By `model_type`, without the `_text` that a multimodal model's inner one ends in.
const FAMILIES: [(&str, Style); 22] = [
    ("deepseek", Style::DeepSeekV2),
    ("deepseek_v2", Style::DeepSeekV2),
    ("deepseek_v3", Style::DeepSeekV3),
    ("deepseek_v32", Style::DeepSeekV3),
    ("glm4_moe", Style::DeepSeekV3),
    ("glm4_moe_lite", Style::DeepSeekV3),
    ("glm4v_moe", Style::DeepSeekV3),
    ("glm_moe_dsa", Style::DeepSeekV3),
    ("gpt_oss", Style::GptOss),
    ("kimi_k2", Style::DeepSeekV3),
    ("kimi_linear", Style::DeepSeekV3),
    ("kimi_vl", Style::DeepSeekV3),
    ("minimax", Style::Mixtral),
    ("minimax_m1", Style::Mixtral),
    ("minimax_m2", Style::MiniMaxM2),
    ("minimax_text_01", Style::Mixtral),
    ("mixtral", Style::Mixtral),
    ("qwen2_moe", Style::Qwen),
    ("qwen3_5_moe", Style::Qwen),
    ("qwen3_moe", Style::Qwen),
    ("qwen3_next", Style::Qwen),
    ("qwen3_vl_moe", Style::Qwen),
];
const EXPERTS: [&str; 3] = ["n_routed_experts", "num_experts", "num_local_experts"];
const TOP_K: [&str; 3] = ["num_experts_per_tok", "num_experts_per_token", "experts_per_token"];

/// The different MoE layers of a model.
pub(super) fn read(outer: &Config) -> Result<Vec<Sizes>> {
    let inner = outer.section("text_config")?;
    let config = inner.as_ref().unwrap_or(outer);
    let style = style(config, outer)?;
    let activation = activation(config, style)?;
    let dtype = half_type(config)?.or(half_type(outer)?).unwrap_or(DType::Bf16);
    let quantization = Quantization::read(config, outer)?;

    let intermediate = config.count(match style {
        Style::Mixtral | Style::MiniMaxM2 | Style::GptOss => &["intermediate_size"],
        _ => &["moe_intermediate_size"],
    })?;
    let shared = match config.optional_count(&["n_shared_experts", "num_shared_experts"])? {
        Some(count) => count * intermediate,
        None => {
            // MiniMax gives a list of one.
            let sizes = ["shared_expert_intermediate_size", "shared_intermediate_size"];
            config.counts(&sizes, 0..=1 << 30)?.into_iter().max().unwrap_or(0)
        }
    };
    let (scoring, biased, groups) = routing(config, style)?;
    let (hidden, experts) = (config.count(&["hidden_size"])?, config.count(&EXPERTS)?);
    let top_k = config.count(&TOP_K)?;

    if quantization.is_mxfp4() && dtype != DType::Bf16 {
        return Err(
            config.refuse_whole(format!("has MXFP4 weights, which need bfloat16, not {dtype}"))
        );
    }
    let usually_renormalizes = !matches!(style, Style::DeepSeekV2 | Style::Qwen);
    let renormalize = config.flag("norm_topk_prob")?.or(config.flag("moe_renormalize")?);
    let scale = config.positive("routed_scaling_factor")?.unwrap_or(1.0);

    let layer = |(routed, shared_scaling)| Sizes {
        hidden,
        dtype,
        experts,
        routed: Experts { intermediate, scaling: routed },
        shared: (shared > 0).then_some(Experts { intermediate: shared, scaling: shared_scaling }),
        activation,
        has_biases: style == Style::GptOss,
        renormalize: renormalize.unwrap_or(usually_renormalizes),
        scale,
        top_k,
        scoring,
        biased,
        groups,
    };
    Ok(quantization.scalings().into_iter().map(layer).collect())
}

fn style(config: &Config, outer: &Config) -> Result<Style> {
    let named = if config.word(&["model_type"])?.is_some() { config } else { outer };
    let family = named.word(&["model_type"])?;
    let family = family.ok_or_else(|| config.refuse("model_type", "is missing"))?;
    let stem = family.strip_suffix("_text").unwrap_or(&family);
    let known = FAMILIES.iter().find(|(name, _)| *name == stem);
    let problem = match (known, config.optional_count(&EXPERTS)?) {
        (Some((_, style)), None | Some(1..)) => return Ok(*style),
        (None, None) if !config.mentions("expert") => "is a dense model: it has no experts".into(),
        (_, Some(0)) => "is a dense model: it has no experts".into(),
        _ => format!("is not supported; it must be {}", one_of(FAMILIES.map(|(name, _)| name))),
    };
    Err(named.refuse("model_type", format!("{family:?} {problem}")))
}

fn activation(config: &Config, style: Style) -> Result<Activation> {
    let limit = config.positive("swiglu_limit")?;
    if style == Style::GptOss {
        let alpha = config.positive("swiglu_alpha")?.unwrap_or(1.702);
        return Ok(Activation::ClampedSilu { alpha, limit: limit.unwrap_or(7.0) });
    }
    if limit.is_some() {
        return Err(config.refuse("swiglu_limit", "is supported only in gpt-oss"));
    }
    let names = [
        ("silu", Activation::Silu),
        ("swish", Activation::Silu),
        ("gelu", Activation::Gelu),
        ("gelu_pytorch_tanh", Activation::GeluTanh),
    ];
    Ok(config.choice(&["hidden_act"], &names)?.unwrap_or_default())
}

/// The scoring, whether it is biased, and the groups with how many of them are kept.
fn routing(config: &Config, style: Style) -> Result<(Scoring, bool, (usize, usize))> {
    if style == Style::GptOss {
        return Ok((Scoring::TopKSoftmax, false, (1, 1)));
    }
    let is_sigmoid = matches!(style, Style::DeepSeekV3 | Style::MiniMaxM2);
    let scorings = [("softmax", Scoring::Softmax), ("sigmoid", Scoring::Sigmoid)];
    let scoring = (config.choice(&["scoring_func", "moe_router_activation_func"], &scorings)?)
        .unwrap_or(if is_sigmoid { Scoring::Sigmoid } else { Scoring::Softmax });

    let methods = [
        ("greedy", (false, false)),
        ("group_limited_greedy", (false, true)),
        ("noaux_tc", (true, true)),
    ];
    let (biased, is_grouped) = (config.choice(&["topk_method"], &methods)?)
        .unwrap_or((is_sigmoid, style == Style::DeepSeekV3));
    let biased = config.flag("use_routing_bias")?.unwrap_or(biased);
    let groups = config.optional_count(&["n_group", "num_expert_group"])?.filter(|_| is_grouped);
    let groups = match groups {
        Some(groups @ 2..) => (groups, config.count(&["topk_group"])?),
        _ => (1, 1),
    };
    Ok((scoring, biased, groups))
}

fn half_type(config: &Config) -> Result<Option<DType>> {
    config.optional(&["dtype", "torch_dtype"], "bfloat16 or float16", |value| {
        let dtype = value.as_str()?.trim().parse().ok();
        dtype.filter(|dtype| matches!(dtype, DType::Bf16 | DType::Fp16))
    })
}
