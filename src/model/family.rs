//! The families of models, each as transformers' config class and MoE block have it.

use crate::{Activation, moe::Scoring};

/// A setting of the block, and where its value comes from.
#[derive(Clone, Copy, Debug)]
pub(super) struct Setting<T> {
    /// Those that the family's block reads. With none, the value is fixed.
    pub keys: &'static [&'static str],
    /// Where the config has none of them.
    pub default: T,
}

const fn fixed<T>(value: T) -> Setting<T> {
    Setting { keys: &[], default: value }
}

const fn keyed<T>(keys: &'static [&'static str], default: T) -> Setting<T> {
    Setting { keys, default }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Shared {
    /// So many of the routed experts' size.
    Count(Setting<usize>),
    /// One of so many channels, which a gate of its own scales.
    Gated(usize),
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
    pub groups: Setting<usize>,
    pub top_groups: usize,
    pub renormalize: Setting<bool>,
    pub scale: Setting<f32>,
    /// Without one, `hidden_act` names it.
    pub activation: Option<Activation>,
    pub tensors: Tensors,
}

/// What a checkpoint calls the block's tensors, and how it lays out the experts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tensors {
    /// What follows `model.layers.N.`. The other names follow this one.
    pub block: &'static str,
    pub gate: &'static str,
    /// A family that has one has a bias on each projection too.
    pub gate_bias: Option<&'static str>,
    /// The bias for choosing, where the method has one.
    pub router_bias: &'static str,
    pub experts: &'static str,
    pub layout: ExpertLayout,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum ExpertLayout {
    /// A tensor for each projection of each expert: gate, up and down.
    Separate { projections: [&'static str; 3], shared: &'static str },
    /// A tensor holds all experts, and the rows of gate and up alternate in one. Each name is
    /// followed by those of its codes, its scales and its bias.
    Stacked { gate_up: &'static str, down: &'static str, ends: [&'static str; 3] },
}

const SEPARATE: Tensors = Tensors {
    block: "mlp.",
    gate: "gate.weight",
    gate_bias: None,
    router_bias: "gate.e_score_correction_bias",
    experts: "experts.",
    layout: ExpertLayout::Separate {
        projections: ["gate_proj", "up_proj", "down_proj"],
        shared: "shared_experts",
    },
};

const TOP_K: &[&str] = &["num_experts_per_tok"];
const MOE_SIZE: &[&str] = &["moe_intermediate_size"];
const MLP_SIZE: &[&str] = &["intermediate_size"];
const NORM: &[&str] = &["norm_topk_prob"];
const SCALE: &[&str] = &["routed_scaling_factor"];
const GROUPS: &[&str] = &["n_group"];
const SHARED: &[&str] = &["n_shared_experts"];

const MIXTRAL: Family = Family {
    names: &["minimax", "minimax_m1", "minimax_text_01", "mixtral"],
    hidden: 4096,
    intermediate: keyed(MLP_SIZE, 14336),
    experts: 8,
    top_k: keyed(TOP_K, 2),
    shared: Shared::Count(fixed(0)),
    scoring: fixed(Scoring::Softmax),
    method: fixed((false, false)),
    groups: fixed(1),
    top_groups: 1,
    renormalize: fixed(true),
    scale: fixed(1.0),
    activation: None,
    tensors: SEPARATE,
};

const DEEPSEEK_V2: Family = Family {
    names: &["deepseek_v2"],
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
    activation: None,
    tensors: SEPARATE,
};

const GLM: Family = Family {
    names: &["glm_moe_dsa"],
    hidden: 6144,
    groups: keyed(GROUPS, 1),
    top_groups: 1,
    ..DEEPSEEK_V3
};

const QWEN2: Family = Family {
    names: &["qwen2_moe"],
    hidden: 2048,
    intermediate: keyed(MOE_SIZE, 1408),
    experts: 60,
    top_k: keyed(TOP_K, 4),
    shared: Shared::Gated(5632),
    renormalize: keyed(NORM, false),
    ..MIXTRAL
};

pub(super) const FAMILIES: &[Family] = &[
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
        names: &["glm4_moe", "glm4v_moe"],
        hidden: 4096,
        intermediate: keyed(MOE_SIZE, 1408),
        experts: 128,
        scale: keyed(SCALE, 1.0),
        ..GLM
    },
    Family {
        names: &["glm4_moe_lite"],
        hidden: 2048,
        intermediate: keyed(MOE_SIZE, 1536),
        experts: 64,
        top_k: keyed(TOP_K, 4),
        scale: keyed(SCALE, 1.8),
        ..GLM
    },
    GLM,
    Family {
        names: &["gpt_oss"],
        hidden: 2880,
        intermediate: keyed(MLP_SIZE, 2880),
        experts: 128,
        top_k: keyed(TOP_K, 4),
        scoring: fixed(Scoring::TopKSoftmax),
        activation: Some(Activation::ClampedSilu { alpha: 1.702, limit: 7.0 }),
        tensors: Tensors {
            gate: "router.weight",
            gate_bias: Some("router.bias"),
            layout: ExpertLayout::Stacked {
                gate_up: "gate_up_proj",
                down: "down_proj",
                ends: ["_blocks", "_scales", "_bias"],
            },
            ..SEPARATE
        },
        ..MIXTRAL
    },
    Family {
        names: &["kimi_linear"],
        hidden: 2304,
        intermediate: keyed(MOE_SIZE, 1024),
        top_k: keyed(&["num_experts_per_tok", "num_experts_per_token"], 8),
        shared: Shared::Count(keyed(&["n_shared_experts", "num_shared_experts"], 1)),
        groups: keyed(&["n_group", "num_expert_group"], 1),
        renormalize: keyed(&["norm_topk_prob", "moe_renormalize"], true),
        scale: keyed(SCALE, 2.446),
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
    MIXTRAL,
    QWEN2,
    Family {
        names: &["qwen3_5_moe"],
        intermediate: keyed(MOE_SIZE, 512),
        experts: 256,
        top_k: keyed(TOP_K, 8),
        shared: Shared::Gated(512),
        renormalize: fixed(true),
        ..QWEN2
    },
    Family {
        names: &["qwen3_moe"],
        intermediate: keyed(MOE_SIZE, 768),
        experts: 128,
        top_k: keyed(TOP_K, 8),
        shared: MIXTRAL.shared,
        ..QWEN2
    },
    Family {
        names: &["qwen3_next"],
        intermediate: keyed(MOE_SIZE, 512),
        experts: 512,
        top_k: keyed(TOP_K, 10),
        shared: Shared::Gated(512),
        renormalize: keyed(NORM, true),
        ..QWEN2
    },
    Family { names: &["qwen3_vl_moe"], shared: MIXTRAL.shared, renormalize: fixed(true), ..QWEN2 },
];
