//! The families of models, each as transformers' config class and MoE block have it.

use super::names::{self, Tensors};
use crate::{Activation, moe::Scoring};

/// A setting of the block, and where its value comes from.
#[derive(Clone, Copy, Debug)]
pub(super) struct Setting<T> {
    /// Those that the family's block reads. With none, the value is fixed.
    pub keys: &'static [&'static str],
    /// Where the config has none of them.
    pub default: T,
}

pub(super) const fn fixed<T>(value: T) -> Setting<T> {
    Setting { keys: &[], default: value }
}

const fn keyed<T>(keys: &'static [&'static str], default: T) -> Setting<T> {
    Setting { keys, default }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Shared {
    /// So many of the routed experts' size.
    Count(Setting<usize>),
    /// One of so many channels.
    Size(Setting<usize>),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Function {
    /// The config names it.
    Named(Setting<Activation>),
    /// gpt-oss's, with `swiglu_limit`, and with this slope.
    Clamped(Setting<f32>),
    /// SwiGLU with `swiglu_limit`.
    Limited { is_shared_too: bool },
    /// Step's, with a limit for each layer, and another for its shared experts.
    Capped,
}

/// What a block does beyond routing to gated experts and adding the shared ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Extra {
    Ungated,
    /// On the gate and on every projection.
    Biases,
    /// On the sum of the experts, whose weights add up to 1.
    OutputBias,
    /// Gate and up alternate by rows where one tensor has both.
    Interleaved,
    SharedGate,
    /// Cohere's: the mean of the routed and the shared experts, unless a key asks for their sum.
    Averaged,
    Latent,
    WeightOnInput,
    /// Gemma's: the gate's input is normalised, and each expert has a scale.
    GateNorm,
    /// Some layers choose experts by token id.
    HashLayers,
    /// Groups count by their best two scores even without a bias, as they do with one of zeros.
    ZeroBias,
    /// Not supported, unless this key is absent, false or 0.
    Refused(&'static str),
}

/// Whether scores have a bias for choosing, and whether experts are chosen within groups.
pub(super) type Method = (bool, bool);

#[derive(Clone, Copy, Debug)]
pub(super) struct Family {
    /// Each `model_type`, without the `_text` that a multimodal model's inner one ends in.
    pub names: &'static [&'static str],
    /// Where a size has no default, this is 0.
    pub hidden: usize,
    pub intermediate: Setting<usize>,
    pub experts: usize,
    pub top_k: Setting<usize>,
    pub shared: Shared,
    pub scoring: Setting<Scoring>,
    pub method: Setting<Method>,
    /// Flags that turn the method's bias on or off.
    pub bias_keys: &'static [&'static str],
    pub groups: Setting<usize>,
    pub top_groups: usize,
    pub renormalize: Setting<bool>,
    pub scale: Setting<f32>,
    pub activation: Function,
    pub extras: &'static [Extra],
    pub tensors: Tensors,
}

impl Family {
    pub fn has(&self, extra: Extra) -> bool {
        self.extras.contains(&extra)
    }
}

const TOP_K: &[&str] = &["num_experts_per_tok"];
const MOE_TOP_K: &[&str] = &["moe_topk", "num_experts_per_tok"];
const MOE_SIZE: &[&str] = &["moe_intermediate_size"];
const MLP_SIZE: &[&str] = &["intermediate_size"];
const NORM: &[&str] = &["norm_topk_prob"];
const SCALE: &[&str] = &["routed_scaling_factor"];
const GROUPS: &[&str] = &["n_group"];
const SHARED: &[&str] = &["n_shared_experts"];
const NUM_SHARED: &[&str] = &["num_shared_experts"];
const MOE_SHARED: &[&str] = &["moe_num_shared_experts"];
const SHARED_SIZE: &[&str] = &["shared_intermediate_size"];
const SHARED_EXPERT_SIZE: &[&str] = &["shared_expert_intermediate_size"];
const NO_SHARED: Shared = Shared::Count(fixed(0));

const fn named(keys: &'static [&'static str], default: Activation) -> Function {
    Function::Named(keyed(keys, default))
}

const MIXTRAL: Family = Family {
    names: &["minimax", "minimax_m1", "minimax_text_01", "mixtral"],
    hidden: 4096,
    intermediate: keyed(MLP_SIZE, 14336),
    experts: 8,
    top_k: keyed(TOP_K, 2),
    shared: NO_SHARED,
    scoring: fixed(Scoring::Softmax),
    method: fixed((false, false)),
    bias_keys: &[],
    groups: fixed(1),
    top_groups: 1,
    renormalize: fixed(true),
    scale: fixed(1.0),
    activation: named(&["hidden_act"], Activation::Silu),
    extras: &[],
    tensors: names::USUAL,
};

const DEEPSEEK_V2: Family = Family {
    names: &["deepseek_ocr2", "deepseek_v2"],
    intermediate: keyed(MOE_SIZE, 1407),
    experts: 64,
    top_k: keyed(TOP_K, 0),
    shared: Shared::Count(keyed(SHARED, 2)),
    method: keyed(&["topk_method"], (false, false)),
    groups: keyed(GROUPS, 1),
    top_groups: 0,
    renormalize: fixed(false),
    scale: keyed(SCALE, 1.0),
    ..MIXTRAL
};

const DEEPSEEK_V3: Family = Family {
    names: &["deepseek_v3", "deepseek_v32", "kimi_k2", "kimi_vl"],
    hidden: 7168,
    intermediate: keyed(MOE_SIZE, 2048),
    experts: 256,
    top_k: keyed(TOP_K, 8),
    shared: Shared::Count(keyed(SHARED, 1)),
    scoring: fixed(Scoring::Sigmoid),
    method: fixed((true, true)),
    groups: keyed(GROUPS, 8),
    top_groups: 4,
    renormalize: keyed(NORM, true),
    scale: keyed(SCALE, 2.5),
    ..MIXTRAL
};

const GLM: Family = Family {
    names: &["glm_moe_dsa"],
    hidden: 6144,
    groups: keyed(GROUPS, 1),
    top_groups: 1,
    ..DEEPSEEK_V3
};

const GLM4: Family = Family {
    names: &["glm4_moe", "glm4v_moe"],
    hidden: 4096,
    intermediate: keyed(MOE_SIZE, 1408),
    experts: 128,
    scale: keyed(SCALE, 1.0),
    ..GLM
};

/// DeepSeek-V3's router with no groups, whose weights are always renormalised.
const BIASED_SIGMOID: Family =
    Family { names: &[], hidden: 4096, groups: fixed(1), renormalize: fixed(true), ..GLM };

const QWEN2: Family = Family {
    names: &["qwen2_moe"],
    hidden: 2048,
    intermediate: keyed(MOE_SIZE, 1408),
    experts: 60,
    top_k: keyed(TOP_K, 4),
    shared: Shared::Size(keyed(SHARED_EXPERT_SIZE, 5632)),
    renormalize: keyed(NORM, false),
    extras: &[Extra::SharedGate],
    ..MIXTRAL
};

const QWEN3: Family = Family {
    names: &["qwen3_moe"],
    intermediate: keyed(MOE_SIZE, 768),
    experts: 128,
    top_k: keyed(TOP_K, 8),
    shared: NO_SHARED,
    extras: &[],
    ..QWEN2
};

const QWEN3_NEXT: Family = Family {
    names: &["qwen3_next", "qwen4_exp"],
    intermediate: keyed(MOE_SIZE, 512),
    experts: 512,
    top_k: keyed(TOP_K, 10),
    shared: Shared::Size(keyed(SHARED_EXPERT_SIZE, 512)),
    renormalize: keyed(NORM, true),
    ..QWEN2
};

const GPT_OSS: Family = Family {
    names: &["gpt_oss"],
    hidden: 2880,
    intermediate: keyed(MLP_SIZE, 2880),
    experts: 128,
    top_k: keyed(TOP_K, 4),
    scoring: fixed(Scoring::TopKSoftmax),
    activation: Function::Clamped(fixed(1.702)),
    extras: &[Extra::Biases, Extra::Interleaved],
    ..MIXTRAL
};

const GRANITE: Family = Family {
    names: &["granitemoe"],
    intermediate: keyed(MLP_SIZE, 11008),
    scoring: fixed(Scoring::TopKSoftmax),
    tensors: Tensors { blocks: &["block_sparse_moe."], beside: &["shared_mlp."] },
    ..MIXTRAL
};

const FEED_FORWARD: Tensors = Tensors { blocks: &["feed_forward."], beside: &[] };

pub(super) const FAMILIES: &[Family] = &[
    Family {
        names: &["afmoe"],
        hidden: 2048,
        intermediate: keyed(MOE_SIZE, 1408),
        experts: 64,
        top_k: keyed(TOP_K, 6),
        shared: Shared::Count(keyed(NUM_SHARED, 2)),
        scale: keyed(&["route_scale"], 1.0),
        ..BIASED_SIGMOID
    },
    Family {
        names: &["aria"],
        intermediate: keyed(MLP_SIZE, 4096),
        top_k: keyed(&["moe_topk"], 2),
        shared: Shared::Count(keyed(MOE_SHARED, 2)),
        scoring: fixed(Scoring::TopKSoftmax),
        ..MIXTRAL
    },
    Family {
        names: &["axk2"],
        hidden: 2048,
        intermediate: keyed(MOE_SIZE, 512),
        experts: 128,
        ..GLM
    },
    // transformers lacks Ling, so this follows vLLM's model.
    Family {
        names: &["bailing_moe", "bailing_moe_linear", "bailing_moe_v2"],
        hidden: 0,
        intermediate: keyed(MOE_SIZE, 0),
        experts: 0,
        top_k: keyed(TOP_K, 0),
        shared: Shared::Count(keyed(NUM_SHARED, 0)),
        scoring: keyed(&["score_function"], Scoring::Softmax),
        method: fixed((false, true)),
        bias_keys: &["moe_router_enable_expert_bias"],
        ..GLM4
    },
    Family {
        names: &["cohere2_moe"],
        hidden: 8192,
        intermediate: keyed(MLP_SIZE, 22528),
        shared: Shared::Count(keyed(NUM_SHARED, 0)),
        scoring: keyed(&["expert_selection_fn"], Scoring::Softmax),
        renormalize: keyed(NORM, true),
        extras: &[Extra::Averaged],
        ..MIXTRAL
    },
    Family {
        names: &["dbrx"],
        hidden: 2048,
        intermediate: keyed(&["ffn_hidden_size"], 3584),
        experts: 4,
        top_k: keyed(&["moe_top_k"], 1),
        renormalize: keyed(&["moe_normalize_expert_weights"], true),
        activation: named(&["ffn_act_fn"], Activation::Silu),
        tensors: Tensors { blocks: &["ffn."], beside: &[] },
        ..MIXTRAL
    },
    // transformers lacks this one, so it follows the code in its own repository.
    Family {
        names: &["deepseek"],
        experts: 0,
        shared: Shared::Count(keyed(SHARED, 0)),
        renormalize: keyed(NORM, false),
        ..DEEPSEEK_V2
    },
    DEEPSEEK_V2,
    DEEPSEEK_V3,
    Family {
        names: &["deepseek_ref", "deepseek_v4"],
        top_k: keyed(TOP_K, 6),
        shared: Shared::Count(fixed(1)),
        scoring: keyed(&["scoring_func"], Scoring::SqrtSoftplus),
        scale: keyed(SCALE, 1.5),
        activation: Function::Limited { is_shared_too: true },
        extras: &[Extra::HashLayers],
        tensors: Tensors { blocks: &["ffn.", "mlp."], beside: &[] },
        ..BIASED_SIGMOID
    },
    Family {
        names: &["diffusion_gemma", "gemma4"],
        hidden: 2304,
        intermediate: keyed(&["moe_intermediate_size", "expert_intermediate_size"], 0),
        experts: 0,
        top_k: keyed(&["top_k_experts"], 0),
        activation: named(&["hidden_activation"], Activation::GeluTanh),
        extras: &[Extra::GateNorm],
        // Its `mlp` is a dense one, with norms of its own around it.
        tensors: Tensors { blocks: &[], beside: &["experts.", "router."] },
        ..MIXTRAL
    },
    Family {
        names: &["dots1"],
        hidden: 4608,
        experts: 0,
        top_k: keyed(TOP_K, 0),
        shared: Shared::Count(keyed(SHARED, 0)),
        renormalize: keyed(NORM, false),
        ..GLM4
    },
    Family {
        names: &["ernie4_5_moe"],
        hidden: 2560,
        intermediate: keyed(MOE_SIZE, 1536),
        experts: 64,
        top_k: keyed(&["moe_k", "num_experts_per_tok"], 6),
        shared: Shared::Count(keyed(MOE_SHARED, 2)),
        scoring: fixed(Scoring::Softmax),
        scale: fixed(1.0),
        ..BIASED_SIGMOID
    },
    Family {
        names: &["exaone_moe"],
        hidden: 4096,
        intermediate: keyed(MOE_SIZE, 1024),
        experts: 64,
        shared: Shared::Count(keyed(NUM_SHARED, 1)),
        ..GLM
    },
    Family {
        names: &["flex_olmo"],
        hidden: 4096,
        intermediate: keyed(MLP_SIZE, 11008),
        experts: 7,
        top_k: keyed(TOP_K, 5),
        ..QWEN3
    },
    GLM4,
    Family {
        names: &["glm4_moe_lite"],
        hidden: 2048,
        intermediate: keyed(MOE_SIZE, 1536),
        experts: 64,
        top_k: keyed(TOP_K, 4),
        scale: keyed(SCALE, 1.8),
        ..GLM
    },
    Family {
        names: &["glm5_next"],
        hidden: 4096,
        experts: 288,
        activation: Function::Limited { is_shared_too: true },
        ..GLM
    },
    GLM,
    GPT_OSS,
    GRANITE,
    Family {
        names: &["granitemoe_swa", "granitemoeshared"],
        shared: Shared::Size(keyed(SHARED_SIZE, 0)),
        ..GRANITE
    },
    Family {
        names: &["granitemoehybrid"],
        shared: Shared::Size(keyed(SHARED_SIZE, 1024)),
        ..GRANITE
    },
    Family {
        names: &["hunyuan_v1_moe"],
        intermediate: keyed(MLP_SIZE, 11008),
        experts: 1,
        top_k: keyed(MOE_TOP_K, 1),
        shared: Shared::Count(fixed(1)),
        ..MIXTRAL
    },
    Family {
        names: &["hy_v3"],
        intermediate: keyed(MOE_SIZE, 1536),
        experts: 192,
        shared: Shared::Count(keyed(NUM_SHARED, 1)),
        scale: keyed(&["router_scaling_factor"], 2.826),
        ..BIASED_SIGMOID
    },
    Family {
        names: &["hy_v4"],
        hidden: 2816,
        intermediate: keyed(MOE_SIZE, 768),
        scale: keyed(SCALE, 2.827),
        activation: Function::Limited { is_shared_too: false },
        ..GLM
    },
    Family {
        names: &["jamba"],
        experts: 16,
        renormalize: fixed(false),
        tensors: FEED_FORWARD,
        ..MIXTRAL
    },
    Family {
        names: &["jetmoe"],
        hidden: 2048,
        intermediate: keyed(MLP_SIZE, 5632),
        activation: named(&["activation_function"], Activation::Silu),
        extras: &[Extra::OutputBias],
        tensors: names::USUAL,
        ..GRANITE
    },
    // transformers lacks the latent space and the activation of Kimi K3, which follow vLLM's model.
    Family {
        names: &["kimi_linear"],
        hidden: 2304,
        intermediate: keyed(MOE_SIZE, 1024),
        top_k: keyed(&["num_experts_per_tok", "num_experts_per_token"], 8),
        shared: Shared::Count(keyed(&["n_shared_experts", "num_shared_experts"], 1)),
        groups: keyed(&["n_group", "num_expert_group"], 1),
        renormalize: keyed(&["norm_topk_prob", "moe_renormalize"], true),
        scale: keyed(SCALE, 2.446),
        extras: &[Extra::Latent],
        ..GLM
    },
    Family {
        names: &["laguna"],
        hidden: 2048,
        intermediate: keyed(MOE_SIZE, 512),
        shared: Shared::Size(keyed(SHARED_EXPERT_SIZE, 512)),
        scale: keyed(&["moe_routed_scaling_factor"], 1.0),
        extras: &[
            Extra::Refused("moe_router_logit_softcapping"),
            Extra::Refused("moe_apply_router_weight_on_input"),
        ],
        ..BIASED_SIGMOID
    },
    Family {
        names: &["lfm2_moe"],
        hidden: 2048,
        intermediate: keyed(MOE_SIZE, 1792),
        experts: 32,
        top_k: keyed(TOP_K, 4),
        shared: NO_SHARED,
        bias_keys: &["use_expert_bias"],
        renormalize: keyed(NORM, true),
        scale: keyed(SCALE, 1.0),
        activation: named(&[], Activation::Silu),
        tensors: FEED_FORWARD,
        ..BIASED_SIGMOID
    },
    Family {
        names: &["llama4"],
        hidden: 5120,
        intermediate: keyed(MLP_SIZE, 8192),
        experts: 16,
        top_k: keyed(TOP_K, 1),
        shared: Shared::Count(fixed(1)),
        scoring: fixed(Scoring::Sigmoid),
        renormalize: fixed(false),
        extras: &[Extra::WeightOnInput],
        tensors: FEED_FORWARD,
        ..MIXTRAL
    },
    Family {
        names: &["mellum"],
        hidden: 2304,
        intermediate: keyed(MOE_SIZE, 896),
        experts: 64,
        renormalize: keyed(NORM, true),
        ..QWEN3
    },
    Family {
        names: &["mimo_v2_flash"],
        hidden: 4096,
        shared: NO_SHARED,
        scale: keyed(SCALE, 1.0),
        ..GLM
    },
    Family {
        names: &["minimax_m2"],
        hidden: 3072,
        intermediate: keyed(MLP_SIZE, 1536),
        experts: 256,
        top_k: keyed(TOP_K, 8),
        scoring: fixed(Scoring::Sigmoid),
        method: fixed((true, false)),
        ..MIXTRAL
    },
    Family {
        names: &["minimax_m3", "minimax_m3_vl"],
        hidden: 6144,
        intermediate: keyed(MLP_SIZE, 3072),
        experts: 128,
        top_k: keyed(TOP_K, 4),
        shared: Shared::Size(keyed(SHARED_SIZE, 3072)),
        scale: keyed(SCALE, 2.0),
        activation: Function::Clamped(keyed(&["swiglu_alpha"], 1.702)),
        ..BIASED_SIGMOID
    },
    Family {
        names: &["mistral4"],
        intermediate: keyed(MOE_SIZE, 2048),
        top_k: keyed(TOP_K, 4),
        scoring: fixed(Scoring::Softmax),
        method: fixed((false, true)),
        extras: &[Extra::ZeroBias],
        ..GLM4
    },
    MIXTRAL,
    Family {
        names: &["nemotron_h"],
        intermediate: keyed(MOE_SIZE, 7688),
        experts: 8,
        top_k: keyed(TOP_K, 2),
        shared: Shared::Size(keyed(&["moe_shared_expert_intermediate_size"], 7688)),
        activation: named(&["mlp_hidden_act"], Activation::Relu2),
        extras: &[Extra::Ungated, Extra::Latent],
        tensors: Tensors { blocks: &["mixer."], beside: &[] },
        ..GLM4
    },
    Family { names: &["olmoe"], intermediate: keyed(MLP_SIZE, 2048), experts: 64, ..QWEN3 },
    Family {
        names: &["openai_privacy_filter"],
        hidden: 640,
        intermediate: keyed(MLP_SIZE, 640),
        extras: &[Extra::Biases],
        ..GPT_OSS
    },
    QWEN2,
    Family {
        names: &["qwen3_5_moe"],
        experts: 256,
        top_k: keyed(TOP_K, 8),
        renormalize: fixed(true),
        ..QWEN3_NEXT
    },
    QWEN3,
    QWEN3_NEXT,
    Family { names: &["qwen3_omni_moe"], renormalize: keyed(NORM, true), ..QWEN3 },
    Family {
        names: &["qwen3_vl_moe"],
        shared: NO_SHARED,
        renormalize: fixed(true),
        extras: &[],
        ..QWEN2
    },
    Family { names: &["solar_open"], intermediate: keyed(MOE_SIZE, 1280), ..GLM4 },
    Family {
        names: &["step3p5", "step3p7"],
        intermediate: keyed(MOE_SIZE, 1280),
        experts: 288,
        top_k: keyed(&["num_experts_per_tok", "moe_top_k"], 8),
        shared: Shared::Size(keyed(&["share_expert_dim", "share_expert_dims"], 1280)),
        scale: keyed(&["moe_router_scaling_factor"], 1.0),
        activation: Function::Capped,
        tensors: Tensors { blocks: &["mlp."], beside: &["moe.", "share_expert."] },
        ..BIASED_SIGMOID
    },
];
