use std::{fs, sync::LazyLock};

use proptest::prelude::*;

use super::MoeModel;
use crate::{
    DType, Result, Target, jit::Variant, moe::Scoring, ops::Work, runtime::Step, target::MainLoop,
    testing::assert_refused, view::DeviceId,
};

const CONFIG: &str = include_str!("../../examples/deepseek-v3.json");

const DEEPSEEK_V3: MoeModel = MoeModel {
    hidden: 7168,
    intermediate: 2048,
    shared_intermediate: 2048,
    experts: 256,
    top_k: 8,
    scoring: Scoring::Sigmoid,
    biased: true,
    groups: (8, 4),
    dtype: DType::Bf16,
    weights: DType::E4m3fn,
};

fn read(text: &str) -> Result<MoeModel> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), text).unwrap();
    MoeModel::read(folder.path())
}

#[test]
fn a_config_reads_the_same_however_it_was_saved() {
    for text in [
        CONFIG.to_owned(),
        format!("\u{feff}{}", CONFIG.replace('\n', "\r\n")),
        CONFIG.replacen(
            '{',
            r#"{"a": NaN, "b": [-Infinity], "c": "NaN \" NaN", "text_config": null,"#,
            1,
        ),
        CONFIG.replace("bfloat16", "BFloat16").replace("fp8", "FP8").replace("7168", "7168.0"),
        format!(r#"{{"model_type": "outer", "text_config": {CONFIG}}}"#),
    ] {
        assert_eq!(read(&text).unwrap(), DEEPSEEK_V3, "{text}");
    }
}

#[test]
fn other_families_route_by_softmax() {
    let mixtral = r#"{"model_type": "mixtral", "hidden_size": 64, "intermediate_size": 96,
        "num_local_experts": 8, "num_experts_per_tok": 2, "torch_dtype": "float16"}"#;
    let model = read(mixtral).unwrap();
    assert_eq!(
        (model.intermediate, model.experts, model.weights, model.scoring),
        (96, 8, DType::Fp16, Scoring::Softmax)
    );
}

#[test]
fn what_cannot_be_served_is_refused_by_key() {
    for (from, to, part) in [
        ("\"hidden_size\"", "\"width\"", "hidden_size is missing"),
        ("7168", "\"wide\"", "hidden_size must be a whole number"),
        ("7168", "NaN", "hidden_size must be a whole number"),
        ("7168", "-8", "hidden_size must be a whole number"),
        ("7168", "", "is not valid JSON"),
        ("deepseek_v3", "novel", "model_type \"novel\" is not supported"),
        ("silu", "gelu", "hidden_act \"gelu\""),
        ("\"fp8\"", "\"awq\"", "quantization_config.quant_method \"awq\""),
        ("128, 128", "64, 64", "quantization_config.weight_block_size must be [128, 128]"),
    ] {
        assert_refused(read(&CONFIG.replace(from, to)), "/", part);
    }
    assert_refused(read(r#"{"model_type": "llama"}"#), "/", "dense model");
    assert_refused(read(&"[".repeat(100_000)), "/", "recursion limit");
}

proptest! {
    #![proptest_config(crate::testing::seeded())]
    #[test]
    fn every_call_up_to_the_maximum_uses_listed_variants(
        tokens in prop_oneof![1..300usize, 1..=8192usize],
        sms in 1..200usize,
        target in 0..Target::ALL.len(),
        falls_back in any::<bool>(),
        ids in prop::sample::select(vec![None, Some(DType::Int32), Some(DType::Int64)]),
    ) {
        static LISTS: LazyLock<[Vec<Variant>; 8]> = LazyLock::new(|| Target::ALL.map(|target| DEEPSEEK_V3.variants(target, 8192).unwrap()));
        let listed = &LISTS[target];
        prop_assert!(listed.len() <= 64);
        let mut work = Work::new(DeviceId::Imaginary, Target::ALL[target], sms);
        if falls_back && work.main_loop == MainLoop::Tcgen05 {
            work.main_loop = MainLoop::Warp;
        }
        DEEPSEEK_V3.plan(&mut work, tokens, ids).unwrap();
        prop_assert!(work.steps.iter().filter_map(Step::variant).all(|variant| listed.contains(variant)));
    }
}
