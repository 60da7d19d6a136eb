//! What checkpoints call the tensors of a block, originally or as transformers saves them.
//!
//! Any family may use any of these. That is safe because a tensor of the block that finds no place
//! is refused. The first of each list is the one that a message asks for.

/// Which of a layer's tensors are the block's. Each prefix follows `layers.N.`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tensors {
    /// The names below follow one of these.
    pub blocks: &'static [&'static str],
    /// These are part of the names below.
    pub beside: &'static [&'static str],
}

pub(super) const USUAL: Tensors = Tensors { blocks: &["mlp.", "block_sparse_moe."], beside: &[] };

/// What comes before a language model's layer number.
pub(super) const ROOTS: [&str; 10] = [
    "model.layers.",
    "model.language_model.layers.",
    "language_model.model.layers.",
    "language_model.layers.",
    "layers.",
    "backbone.layers.",
    "model.decoder.layers.",
    "model.language_model.model.layers.",
    "thinker.model.layers.",
    "transformer.blocks.",
];

pub(super) const GATE: &[&str] = &[
    "gate.weight",
    "router.weight",
    "gate.wg.weight",
    "moe.gate.weight",
    "router.gate.weight",
    "router.layer.weight",
    "router.proj.weight",
];
/// Added to the logits.
pub(super) const GATE_BIAS: &[&str] = &["router.bias"];
/// Added to the scores, for choosing.
pub(super) const ROUTER_BIAS: &[&str] = &[
    "gate.e_score_correction_bias",
    "e_score_correction_bias",
    "expert_bias",
    "experts.e_score_correction_bias",
    "gate.bias",
    "gate.expert_bias",
    "gate.moe_statics.e_score_correction_bias",
    "moe.router_bias",
    "moe_statics.e_score_correction_bias",
];
pub(super) const HASH_TABLE: &[&str] = &["gate.tid2eid"];
pub(super) const GATE_NORM: &[&str] = &["router.scale"];
pub(super) const EXPERT_SCALES: &[&str] = &["router.per_expert_scale"];
pub(super) const SHARED_GATE: &[&str] = &["shared_expert_gate.weight"];
pub(super) const OUTPUT_BIAS: &[&str] = &["bias"];
pub(super) const LATENT_NORM: &[&str] = &["routed_expert_norm.weight"];
/// Into the latent space, and out of it.
pub(super) const LATENT: [[&str; 2]; 2] =
    [["fc1_latent_proj", "fc2_latent_proj"], ["routed_expert_down_proj", "routed_expert_up_proj"]];

/// The stems of gate, up and down. One that comes twice holds both.
pub(super) type Stems = [&'static str; 3];

const APART: Stems = ["gate_proj", "up_proj", "down_proj"];
const NUMBERED: Stems = ["w1", "w3", "w2"];
const FUSED: Stems = ["gate_up_proj", "gate_up_proj", "down_proj"];
// transformers gives the shared experts the name of the attention's gate when it saves them.
const HY_V4: Stems = ["linear_gate", "up_proj", "down_proj"];
const GRANITE: Stems = ["input_linear", "input_linear", "output_linear"];

/// Those of one expert: after `experts.N.`, or after one of [`SHARED`].
pub(super) const SINGLE: [Stems; 5] = [APART, NUMBERED, FUSED, GRANITE, HY_V4];
pub(super) const SHARED: [&str; 4] =
    ["shared_experts.", "shared_expert.", "shared_mlp.", "share_expert."];

/// Tensors that hold all routed experts, each after its prefix.
pub(super) const STACKED: [(&str, Stems); 6] = [
    ("experts.", FUSED),
    ("experts.", APART),
    ("experts.", ["fc1", "fc1", "fc2"]),
    ("moe.", APART),
    ("", GRANITE),
    (DBRX, ["w1", "v1", "w2"]),
];
/// Its experts follow each other in one matrix, and those of down are transposed.
pub(super) const DBRX: &str = "experts.mlp.";

// What follows a stem.
pub(super) const VALUES: &[&str] = &[".weight", "", ".weight_packed", ".qweight", "_blocks"];
pub(super) const SCALES: &[&str] = &[
    ".weight_scale",
    ".weight_scale_inv",
    ".scale",
    ".scales",
    "_scale",
    "_scale_inv",
    "_scales",
    "_weight_scale",
];
/// NVFP4's. The weights are multiplied by ModelOpt's, and divided by [`GLOBAL_DIVISOR`].
pub(super) const GLOBAL_SCALES: &[&str] = &[".weight_scale_2", "_weight_scale_2", GLOBAL_DIVISOR];
pub(super) const GLOBAL_DIVISOR: &str = ".weight_global_scale";
pub(super) const INPUT_SCALES: &[&str] = &[
    ".input_scale",
    "_input_scale",
    ".activation_scale",
    "_activation_scale",
    ".input_global_scale",
];
pub(super) const BIASES: &[&str] = &["_bias", ".bias"];
