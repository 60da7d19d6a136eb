//! What the machine code must show on chips that cannot be timed, for the variants of three models.
//! docs/targets.md has the table.

mod blackwell;
mod cdna;
mod tile_order;

use std::fs;

use indexmap::IndexSet;
use serde_json::{Value as Json, json};

use super::{Machine, compile_tests::builder, machine_code::flaw_of};
use crate::{
    Device, Target, cache::Entry, compiler::disassemble, jit::Variant, model::Model,
    ops::gemm::trial, parallel, template::Value,
};

fn open(config: &Json) -> Model {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Model::open(folder.path()).unwrap()
}

/// DeepSeek-V3, Qwen3-235B and gpt-oss-120b. The last also takes FP8 activations where it can.
fn models(target: Target) -> Vec<Model> {
    let deepseek = serde_json::from_str(include_str!("../../../examples/deepseek-v3.json"));
    let qwen = json!({
        "model_type": "qwen3_moe", "hidden_size": 4096, "moe_intermediate_size": 1536,
        "num_experts": 128, "num_experts_per_tok": 8,
    });
    let gpt_oss = json!({
        "model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880,
        "num_local_experts": 128, "num_experts_per_tok": 4,
        "quantization_config": { "quant_method": "mxfp4" },
    });
    let mut all = Vec::from_iter([&deepseek.unwrap(), &qwen, &gpt_oss].map(open));
    all.extend((target != Target::Gfx942).then(|| open(&gpt_oss).fp8_activations(true).unwrap()));
    all
}

/// A GEMM's kernel, with its machine code.
struct Built {
    entry: Entry,
    code: String,
}

impl Built {
    fn number(&self, name: &str) -> usize {
        match self.entry.description.parameters[name] {
            Value::Int(number) => number as usize,
            ref other => panic!("{name} is {other}"),
        }
    }

    fn word(&self, name: &str) -> String {
        self.entry.description.parameters[name].to_string()
    }

    fn matrices(&self) -> usize {
        1 + usize::from(self.word("GATED") == "true")
    }
}

fn build(variant: &Variant, target: Target) -> Built {
    let platform = Device::imaginary(target.name()).unwrap().facts().platform;
    let entry = builder(13).build(&variant.bind().unwrap(), platform).unwrap().entry;
    Built { code: disassemble(&entry.binary, target).unwrap(), entry }
}

/// Fails with the `flaws` of each of the models' variants that `is_kept`.
fn hold(
    target: Target,
    is_kept: fn(&Variant) -> bool,
    flaws: impl Fn(&Built) -> Vec<String> + Sync,
) {
    let listed = models(target).into_iter().flat_map(|it| it.variants(target, 65_536).unwrap());
    let is_of_trial = |it: &Variant| it.setting("N") == Some(&trial::N.into());
    let variants = Vec::from_iter(IndexSet::<_>::from_iter(
        listed.filter(is_kept).filter(|it| !is_of_trial(it)),
    ));
    assert!(variants.len() >= 10, "only {} variants", variants.len());
    let found = parallel::map(&variants, crate::resources::cores(), |variant| {
        let built = build(variant, target);
        let own = flaws(&built);
        let named = (!own.is_empty())
            .then(|| format!("{own:?} in {}", json!(built.entry.description.parameters)));
        [named, flaw_of(&built.entry, Machine::new(target))]
    });
    let found = Vec::from_iter(found.into_iter().flatten().flatten());
    assert!(found.is_empty(), "{}", found.join("\n"));
}
