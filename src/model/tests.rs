use std::{fs, sync::LazyLock};

use proptest::prelude::*;
use safetensors::{Dtype, tensor::TensorView};
use serde_json::{Value, json};

use super::{
    Model,
    layer::{Experts, Sizes},
    listing::Call,
    quantization::Scheme,
};
use crate::{
    Activation, DType, Device, Result, Stream, Target,
    jit::Variant,
    moe::Scoring,
    mxfp4,
    ops::{
        Format, Work,
        format::{int4, nvfp4},
    },
    runtime::Step,
    testing::assert_refused,
    view::DeviceId,
};

const CONFIG: &str = include_str!("../../examples/deepseek-v3.json");

const BLOCKS: Experts = Experts {
    intermediate: 2048,
    scheme: Scheme::of(Format::BLOCK),
    activation: Activation::Silu,
    is_gated: true,
};
const DEEPSEEK_V3: Sizes = Sizes {
    hidden: 7168,
    dtype: DType::Bf16,
    experts: 256,
    routed: BLOCKS,
    shared: Some(BLOCKS),
    has_shared_gate: false,
    latent: None,
    weights_input: false,
    has_biases: false,
    has_gate_bias: false,
    gate_norm: None,
    renormalize: true,
    scale: 2.5,
    top_k: 8,
    scoring: Scoring::Sigmoid,
    biased: true,
    groups: (8, 4),
};

fn read(text: impl AsRef<[u8]>) -> Result<Model> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), text).unwrap();
    Model::open(folder.path())
}

/// A small model of `family`, with `more` keys.
fn small(family: &str, more: Value) -> Result<Model> {
    let mut config = json!({
        "model_type": family, "hidden_size": 512, "intermediate_size": 1536,
        "moe_intermediate_size": 768, "num_experts": 16, "num_experts_per_tok": 2,
    });
    config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    read(config.to_string())
}

#[test]
fn a_config_reads_the_same_however_it_was_saved() {
    let extra = r#"{"a": NaN, "b": [-Infinity], "c": "NaN \" NaN", "text_config": null,"#;
    for text in [
        CONFIG.to_owned(),
        format!("\u{feff}{}", CONFIG.replace('\n', "\r\n")),
        CONFIG.replacen('{', extra, 1),
        CONFIG.replace("bfloat16", "BFloat16").replace("fp8", "FP8").replace("7168", "7168.0"),
        format!(r#"{{"model_type": "outer", "text_config": {CONFIG}}}"#),
    ] {
        assert_eq!(read(&text).unwrap().description.layers, [DEEPSEEK_V3], "{text}");
        let marked = format!("\u{feff}{}", text.trim_start_matches('\u{feff}'));
        let wide: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(read(wide).unwrap().description.layers, [DEEPSEEK_V3], "{text}");
    }
}

#[test]
fn each_family_has_its_own_routing_and_sizes() {
    use Scoring::{Sigmoid, Softmax};
    let groups = |method: &str| json!({ "n_group": 4, "topk_group": 2, "topk_method": method, "n_shared_experts": 2 });
    let linear = json!({ "num_expert_group": 2, "topk_group": 1, "num_shared_experts": 1 });
    for (family, more, expected) in [
        ("deepseek_v2", groups("greedy"), (Softmax, false, (1, 1), 768, 1536)),
        ("deepseek_v2", groups("group_limited_greedy"), (Softmax, false, (4, 2), 768, 1536)),
        ("deepseek_v32", groups("noaux_tc"), (Sigmoid, true, (4, 2), 768, 1536)),
        ("kimi_k2", json!({ "n_group": 1, "topk_group": 1 }), (Sigmoid, true, (1, 1), 768, 768)),
        ("kimi_linear", linear, (Sigmoid, true, (2, 1), 768, 768)),
        ("glm4v_moe_text", json!({ "n_shared_experts": 1 }), (Sigmoid, true, (1, 1), 768, 768)),
        ("minimax_m2", json!({ "use_routing_bias": false }), (Sigmoid, false, (1, 1), 1536, 0)),
        (
            "minimax_text_01",
            json!({ "shared_intermediate_size": [0] }),
            (Softmax, false, (1, 1), 1536, 0),
        ),
        (
            "gpt_oss",
            json!({ "quantization_config": { "quant_method": "mxfp4" } }),
            (Scoring::TopKSoftmax, false, (1, 1), 1536, 0),
        ),
        ("mixtral", json!({}), (Softmax, false, (1, 1), 1536, 0)),
        (
            "qwen3_next",
            json!({ "shared_expert_intermediate_size": 64 }),
            (Softmax, false, (1, 1), 768, 64),
        ),
    ] {
        let model = small(family, more).unwrap();
        let Sizes { scoring, biased, groups, routed, shared, .. } = model.description.layers[0];
        let shared = shared.map_or(0, |shared| shared.intermediate);
        assert_eq!((scoring, biased, groups, routed.intermediate, shared), expected, "{family}");
        assert!(model.variants(Target::Gfx942, 64).is_ok());
    }
}

#[test]
fn a_quantisation_gives_each_format_that_a_layer_can_have() {
    let (block, none, row, tensor) = (Format::BLOCK, Format::UNSCALED, Format::ROW, Format::TENSOR);
    let int4 = int4::in_groups_of(64, false).unwrap();
    let compressed = |kind: &str, strategy: &str| {
        let weights = json!({ "type": kind, "num_bits": 8, "strategy": strategy });
        json!({ "quant_method": "compressed-tensors", "config_groups": { "group_0": { "weights": weights } } })
    };
    let sparing = |name: &str| json!({ "quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": [name] });
    let modelopt = || json!({ "quant_method": "modelopt", "quant_algo": "FP8" });
    let with = |mut format: Value, key: &str, pattern: &str| {
        format[key] = json!([pattern]);
        format
    };
    let read =
        |format| small("glm4_moe", json!({ "n_shared_experts": 1, "quantization_config": format }));
    for (format, expected) in [
        (json!({ "quant_method": "fp8", "activation_scheme": "static" }), vec![(tensor, tensor)]),
        (modelopt(), vec![(tensor, tensor)]),
        (compressed("float", "channel"), vec![(row, row)]),
        (json!({ "quant_method": "gptq", "group_size": 64.0 }), vec![(int4, int4)]),
        (sparing("model.layers.3.mlp.gate"), vec![(block, block)]),
        (sparing("model.layers.3.mlp.shared_expert_gate"), vec![(block, block)]),
        (sparing("model.layers.3.self_attn.o_proj"), vec![(block, block)]),
        (sparing(".*shared_experts"), vec![(block, block), (block, none)]),
        (sparing("shared_experts.down_proj"), vec![(block, block), (block, none)]),
        (sparing("model.layers.61.mlp.experts.112.up_proj"), vec![(block, block), (none, block)]),
        (sparing(r"model\.layers\.(7|58)\.mlp\.experts"), vec![(block, block), (none, block)]),
        (
            sparing("model.layers.61"),
            vec![(block, block), (block, none), (none, block), (none, none)],
        ),
        (
            json!({ "quant_method": "fp8" }),
            vec![(tensor, tensor), (tensor, block), (block, tensor), (block, block)],
        ),
        (
            json!({ "quant_method": "modelopt", "quant_algo": "NVFP4" }),
            vec![(nvfp4::FORMAT, nvfp4::FORMAT)],
        ),
        (
            with(compressed("float", "channel"), "ignore", "re:.*mlp.shared_e"),
            vec![(row, row), (row, none)],
        ),
        (
            with(compressed("float", "channel"), "ignore", "model.layers.3.mlp.shared_e"),
            vec![(row, row)],
        ),
        (
            with(modelopt(), "exclude_modules", "*.mlp.shared_e*"),
            vec![(tensor, tensor), (tensor, none)],
        ),
        (with(modelopt(), "exclude_modules", "*.mlp.gate"), vec![(tensor, tensor)]),
    ] {
        let model = read(format.clone()).unwrap();
        let found = model
            .description
            .layers
            .iter()
            .map(|it| (it.routed.scheme.stored, it.shared.unwrap().scheme.stored));
        assert_eq!(Vec::from_iter(found), expected, "{format}");
        assert!(model.variants(Target::Sm90a, 64).is_ok());
    }
    for (format, part) in [
        (compressed("int", "group"), "group_0.weights.num_bits 8 is not supported"),
        (
            json!({ "quant_method": "modelopt", "quant_algo": "W4A8_AWQ" }),
            "quant_algo \"w4a8_awq\"",
        ),
        (
            json!({ "quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32 }),
            "group_size must be 16",
        ),
        (json!({ "quant_method": "awq", "group_size": 48 }), "group_size must be 32, 64 or 128"),
        (json!({ "quant_method": "awq", "group_size": 64, "version": "gemv" }), "version \"gemv\""),
        (json!({ "quant_method": "gptq", "group_size": 64, "bits": 3 }), "bits must be 4"),
        (
            json!({ "quant_method": "gptq", "group_size": 64, "desc_act": true }),
            "desc_act asks for activation order",
        ),
    ] {
        assert_refused(read(format), "/", part);
    }
}

#[test]
fn what_cannot_be_served_is_refused_by_key() {
    for (from, to, part) in [
        ("7168", "null", "hidden_size is missing"),
        (
            "\"hidden_act\"",
            "\"moe_latent_size\"",
            "moe_latent_size is not supported in deepseek_v3",
        ),
        ("7168", "\"wide\"", "hidden_size must be a whole number"),
        ("7168", "NaN", "hidden_size must be a whole number"),
        ("7168", "-8", "hidden_size must be a whole number"),
        ("7168", "", "is not valid JSON"),
        ("deepseek_v3", "novel", "model_type \"novel\" is not supported"),
        ("silu", "relu", "hidden_act \"relu\""),
        ("sigmoid", "tanh", "scoring_func \"tanh\""),
        ("\"fp8\"", "\"hqq\"", "quantization_config.quant_method \"hqq\""),
        ("128, 128", "64, 64", "quantization_config.weight_block_size must be [128, 128]"),
    ] {
        assert_refused(read(CONFIG.replace(from, to)), "/", part);
    }
    assert_refused(read(r#"{"model_type": "llama"}"#), "/", "dense model");
    assert_refused(read("[".repeat(100_000)), "/", "recursion limit");
    assert_refused(
        read(CONFIG).unwrap().sharded(257, 1),
        "/",
        "256 experts, which are fewer than ep 257",
    );
    assert_refused(read(CONFIG).unwrap().sharded(1, 3), "/", "2048, which tp 3 does not divide");
    let odd = read(CONFIG.replace("7168", "7164")).unwrap();
    assert_refused(odd.variants(Target::Sm90a, 8), "/", "cannot run");
}

#[test]
fn a_config_with_experts_anywhere_is_not_called_dense() {
    for config in [
        json!({ "model_type": "other", "ffn_config": { "moe_num_experts": 16 } }),
        json!({ "model_type": "outer", "parts": [{ "language": { "n_routed_experts": 64 } }] }),
        json!({ "model_type": "outer", "talker_config": { "model_type": "qwen3_moe" } }),
    ] {
        let refusal = read(config.to_string()).unwrap_err().to_string();
        assert!(refusal.contains("is not supported") && !refusal.contains("dense"), "{refusal}");
    }
    let dense = json!({ "model_type": "gemma4", "num_experts": null, "enable_moe_block": false });
    assert_refused(read(dense.to_string()), "/", "dense model");
}

#[test]
fn modelopts_own_file_gives_the_format() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), r#"{"model_type": "qwen3_moe"}"#).unwrap();
    let format = |algorithm: Value| {
        let file = json!({ "quantization": { "quant_algo": algorithm } });
        fs::write(folder.path().join("hf_quant_config.json"), file.to_string()).unwrap();
        Model::open(folder.path()).map(|model| model.description.layers[0].routed.scheme.stored)
    };
    assert_eq!(format("FP8".into()).unwrap(), Format::TENSOR);
    assert_eq!(format(Value::Null).unwrap(), Format::UNSCALED);
    assert_eq!(format("NVFP4".into()).unwrap(), nvfp4::FORMAT);
    assert_refused(
        format("INT8".into()),
        "/",
        "hf_quant_config.json: quantization.quant_algo \"int8\"",
    );
}

#[test]
fn a_huge_value_is_left_out_and_is_an_error_only_if_it_is_read() {
    let huge = format!("[{}0]", "0,".repeat(1 << 20));
    let ignored = CONFIG.replacen('{', &format!(r#"{{"a": {huge}, "b": {{"c": {huge}}},"#), 1);
    assert_eq!(read(ignored).unwrap().description.layers, [DEEPSEEK_V3]);
    let needed =
        CONFIG.replace("\"quant_method\"", &format!(r#""ignore": {huge}, "quant_method""#));
    assert_refused(read(needed), "/", "quantization_config.ignore passes the limit");
}

#[test]
fn a_shard_of_block_scaled_weights_is_widened_to_whole_blocks() {
    let widths = |intermediate, format, tp| {
        let layer = Sizes {
            routed: Experts { intermediate, scheme: Scheme::of(format), ..BLOCKS },
            shared: None,
            ..DEEPSEEK_V3
        };
        Vec::from_iter(layer.shards(&[256], tp).unwrap().iter().map(|it| it.routed.intermediate))
    };
    assert_eq!(widths(1536, Format::BLOCK, 8), [256]);
    assert_eq!(widths(768, Format::BLOCK, 8), [128, 256]);
    assert_eq!(widths(1536, Format::UNSCALED, 8), [192]);
    assert_eq!(widths(2880, mxfp4::FORMAT, 4), [736]);
}

const RANKS: [(usize, usize); 3] = [(1, 1), (8, 1), (4, 32)];

#[test]
fn deepseek_v3_on_eight_ranks_has_at_most_96_variants() {
    let model = read(CONFIG).unwrap().sharded(8, 1).unwrap();
    assert!(model.variants(Target::Sm90a, 8192).unwrap().len() <= 96);
}

#[test]
fn a_model_on_several_nodes_lists_what_its_exchange_loads() {
    let options = crate::ep::Options::new(256, 8, 7168, 128);
    for (ep, node_size, nodes) in
        [(16, None, 2), (16, Some(16), 1), (64, Some(4), 16), (256, None, 32)]
    {
        let model = Model { node_size, ..read(CONFIG).unwrap().sharded(ep, 1).unwrap() };
        let listed = model.variants(Target::Sm90a, 8192).unwrap();
        let topology = crate::group::Topology::new(ep, nodes).unwrap();
        let loaded = crate::ep::plan::Planner::variants(options, topology);
        assert!(loaded.iter().all(|it| listed.contains(it)), "{ep} ranks on {nodes} nodes");
        assert_eq!(listed.iter().any(|it| it.template.name() == "moe_fused"), nodes == 1);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, ..crate::testing::seeded() })]
    #[test]
    fn every_call_up_to_the_maximum_uses_listed_variants(
        max_tokens in prop::sample::select(vec![24usize, 8192]),
        (tokens, halvings) in (any::<usize>(), 0..12usize),
        sms in 1..320usize,
        (target, ranks) in (0..Target::ALL.len(), 0..RANKS.len()),
        (falls_back, has_shared, is_quantized, is_gated) in any::<(bool, bool, bool, bool)>(),
        ids in prop::sample::select(vec![DType::Int32, DType::Int64]),
        weights in prop::sample::select(vec![DType::Fp32, DType::Bf16]),
    ) {
        static LISTS: LazyLock<dashmap::DashMap<[usize; 3], Vec<Variant>>> = LazyLock::new(Default::default);
        let ((ep, tp), key, target) = (RANKS[ranks], [target, ranks, max_tokens], Target::ALL[target]);
        let listed = LISTS.entry(key).or_insert_with(|| {
            let model = read(CONFIG).unwrap().sharded(ep, tp).unwrap();
            model.variants(target, max_tokens).unwrap()
        });

        let mut work = Work::new(DeviceId::Imaginary, target, sms);
        work.forced = (falls_back && target != Target::Sm90a).then_some("warp");
        let call = if is_gated { Call::Gated(DEEPSEEK_V3.experts) } else { Call::Given { ids, weights, is_quantized } };
        let tokens = 1 + ((tokens % (max_tokens * if is_gated { 1 } else { ep })) >> halvings);
        for shard in DEEPSEEK_V3.shards(&[256 / ep], tp).unwrap() {
            let shared = shard.shared.filter(|_| has_shared);
            Sizes { shared, ..shard }.plan(&mut work, tokens, call).unwrap();
        }
        prop_assert!(work.steps.iter().filter_map(Step::variant).all(|variant| listed.contains(variant)));
    }
}

#[cfg(feature = "cli")]
mod manifests {
    use std::path::Path;

    use super::*;
    use crate::model::manifest::{List, Options};

    /// Each variant as text.
    fn list_file(path: &Path, options: &Options) -> Result<Vec<String>> {
        let mut list = List::default();
        list.add_manifest(path, options)?;
        let jobs = list.into_jobs().into_iter();
        Ok(jobs
            .map(|(target, it)| format!("{target} {} {}", it.template.name(), it.describe()))
            .collect())
    }

    fn list(text: impl AsRef<[u8]>, options: &Options) -> Result<Vec<String>> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("config.json"), CONFIG).unwrap();
        fs::write(folder.path().join("list.toml"), text).unwrap();
        list_file(&folder.path().join("list.toml"), options)
    }

    const MANIFEST: &str = include_str!("../../tests/data/format-1.toml");

    #[test]
    fn a_manifest_of_format_1_lists_the_same_however_it_was_saved() {
        let expected = list(MANIFEST, &Options::default()).unwrap();
        for part in [
            "sm_90a sort EXPERTS=32 TOP_K=8",
            "gfx942 gemm_warp N=4096 K=7168 DTYPE=e4m3fnuz OUT=bf16 A_SCALES=block B_SCALES=row B_GROUP=32 B_ZERO_POINTS=false A_SCALE=fp32 B_SCALE=fp32 OUT_SCALES=block GROUPING=masked",
            "gfx950 pack DTYPE=fp16 OUT=fp16",
        ] {
            assert!(expected.iter().any(|line| line.starts_with(part)), "{part}");
        }
        let windows = format!("\u{feff}{}", MANIFEST.replace('\n', "\r\n"));
        let shouted = MANIFEST.replace("gfx", "GFX").replace("fp", "FP");
        let wide: Vec<u8> = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for text in [windows.into_bytes(), shouted.into_bytes(), wide] {
            assert_eq!(list(text, &Options::default()).unwrap(), expected);
        }
    }

    #[test]
    fn the_other_keys_of_format_1_are_read() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/format-1-more.toml");
        let listed = list_file(path.as_ref(), &Options::default()).unwrap();
        for parts in [
            ["gfx942 ep_pack ", "NODE_SIZE=2"],
            ["sm_90a gemm N=256 ", "OUT_SCALES=tensor"],
            ["sm_90a gemm N=4096 ", "SPLIT_K=2"],
            ["sm_90a ", "RANKS=2 DTYPE=bf16 ACCUMULATOR=bf16"],
            ["sm_90a stored ", "N=64"],
            ["sm_90a idle", ""],
        ] {
            let is_it = |line: &String| line.starts_with(parts[0]) && line.contains(parts[1]);
            assert!(listed.iter().any(is_it), "{parts:?} in {listed:#?}");
        }
    }

    #[test]
    fn the_command_line_wins_but_moves_no_kernel_to_another_target() {
        let options = Options { targets: vec![Target::Sm89], ep: vec![4], ..Options::default() };
        let listed = list(MANIFEST, &options).unwrap();
        assert!(listed.iter().all(|line| line.starts_with("sm_89 ") && !line.contains("fp16")));
        assert!(listed.iter().any(|line| line.contains("sort EXPERTS=64")));
    }

    #[test]
    fn a_faulty_manifest_is_refused_by_key() {
        let many = format!("parameters = {{ N = {0:?}, K = {0:?} }}", Vec::from_iter(1..200));
        let unknown = String::from_iter((0..100).map(|key| format!(", KEY_{key} = 1")));
        let unknown = format!("parameters = {{ DTYPE = {:?}{unknown} }}", ["fp16"; 20_000]);
        let endless = format!("ep = 8{}", "\n".repeat(1 << 22));
        for (from, to, part) in [
            (
                "parameters = { DTYPE = [\"fp16\"], OUT = \"fp16\" }",
                &*unknown,
                "no parameter \"KEY_0\"",
            ),
            ("ep = 8", &endless, "passes the limit of 4194304"),
            ("format = 1", "", "needs the line `format = 1`"),
            ("format = 1", "format = 2", "format is 2"),
            ("format = 1", "format = 1\nTarget = 1", "Target is not known"),
            ("ep = 8", "ep = inf", "model[1].ep must be a whole number"),
            ("ep = 8", "ep = NaN", "is not valid TOML: line 8"),
            ("ep = 8", "ep = 300", "fewer than ep 300"),
            ("config.json", "absent.json", "absent.json"),
            ("\"gfx942\"", "\"mi300\"", "target must be sm_90a"),
            ("k = 7168", "k = 7164", "gemm[1] cannot run"),
            ("groups = 32", "", "gemm[1].groups is missing"),
            ("\"pack\"", "\"peck\"", "kernel[1].template must be gemm"),
            ("OUT", "OUTPUT", "kernel[1] does not suit gemm/pack.cu: has no parameter \"OUTPUT\""),
            (
                "parameters = { DTYPE = [\"fp16\"], OUT = \"fp16\" }",
                &many,
                "limit of 20000 variants",
            ),
            ("ep = 8", &format!("ep = {}", "[".repeat(100_000)), "is not valid TOML"),
        ] {
            assert!(MANIFEST.contains(from));
            assert_refused(list(MANIFEST.replace(from, to), &Options::default()), "/", part);
        }
        assert_refused(list("format = 1", &Options::default()), "/", "lists nothing");
    }

    #[test]
    fn the_shipped_manifests_list_variants_for_every_target() {
        for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/cache")).unwrap() {
            let options = Options { targets: Target::ALL[..4].into(), ..Options::default() };
            assert!(list_file(&file.unwrap().path(), &options).unwrap().len() > 40);
        }
    }
}

#[test]
fn a_reload_refuses_a_checkpoint_whose_config_routes_otherwise() {
    let folder = tempfile::tempdir().unwrap();
    let configure = |top_k: usize| {
        let config = json!({
            "model_type": "qwen3_moe", "hidden_size": 64, "moe_intermediate_size": 32,
            "num_experts": 2, "num_experts_per_tok": top_k, "dtype": "bfloat16",
        });
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    };
    let zeros = [0; 2 * 64 * 32];
    let matrix = |name: String, shape: [usize; 2]| {
        let bytes = &zeros[..2 * shape[0] * shape[1]];
        let values = TensorView::new(Dtype::BF16, shape.into(), bytes).unwrap();
        (format!("model.layers.0.mlp.{name}.weight"), values)
    };
    let mut tensors = vec![matrix("gate".into(), [2, 64])];
    for (part, shape) in [("gate", [32, 64]), ("up", [32, 64]), ("down", [64, 32])] {
        tensors.extend([0, 1].map(|it| matrix(format!("experts.{it}.{part}_proj"), shape)));
    }
    let saved = safetensors::serialize(tensors, None).unwrap();
    fs::write(folder.path().join("model.safetensors"), saved).unwrap();

    configure(1);
    let stream = Stream::new(&Device::imaginary("sm_90a").unwrap()).unwrap();
    let weights = Model::open(folder.path()).unwrap().load(&stream, folder.path(), 0, 0).unwrap();
    weights.reload(&stream, folder.path(), 0).unwrap();
    configure(2);
    assert_refused(weights.reload(&stream, folder.path(), 0), "", "top_k");
}
