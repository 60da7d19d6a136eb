//! Reads a model's MoE layer from its config.

use std::path::Path;

use super::{MoeModel, config::Config};
use crate::{DType, Result, error::one_of, moe::Scoring};

const FAMILIES: [&str; 4] = ["deepseek_v3", "qwen3_moe", "qwen3_vl_moe_text", "mixtral"];
const EXPERT_KEYS: [&str; 3] = ["n_routed_experts", "num_experts", "num_local_experts"];

impl MoeModel {
    pub fn read(path: &Path) -> Result<Self> {
        let outer = Config::open(path)?;
        let config = outer.section("text_config")?.unwrap_or_else(|| outer.clone());
        let family = config
            .word(&["model_type"])?
            .ok_or_else(|| config.refuse("model_type", "is missing"))?;
        if !FAMILIES.contains(&family.as_str()) {
            let problem = match config.optional_count(&EXPERT_KEYS)? {
                None | Some(0) => format!("{family:?} is a dense model: it has no experts"),
                Some(_) => format!("{family:?} is not supported; it must be {}", one_of(FAMILIES)),
            };
            return Err(config.refuse("model_type", problem));
        }
        expect(&config, "hidden_act", &["silu", "swish"])?;
        let dtype = half_type(&config)?.or(half_type(&outer)?).unwrap_or(DType::Bf16);
        let is_fp8 = is_block_fp8(&config)? || is_block_fp8(&outer)?;

        let intermediate = config.count(&[if family == "mixtral" {
            "intermediate_size"
        } else {
            "moe_intermediate_size"
        }])?;
        let plain = Self {
            hidden: config.count(&["hidden_size"])?,
            intermediate,
            shared_intermediate: 0,
            experts: config.count(&EXPERT_KEYS)?,
            top_k: config.count(&["num_experts_per_tok"])?,
            scoring: Scoring::Softmax,
            biased: false,
            groups: (1, 1),
            dtype,
            weights: if is_fp8 { DType::E4m3fn } else { dtype },
        };
        if family != "deepseek_v3" {
            return Ok(plain);
        }
        expect(&config, "scoring_func", &["sigmoid"])?;
        Ok(Self {
            shared_intermediate: intermediate
                * config.optional_count(&["n_shared_experts"])?.unwrap_or(0),
            scoring: Scoring::Sigmoid,
            biased: true,
            groups: (config.count(&["n_group"])?, config.count(&["topk_group"])?),
            ..plain
        })
    }
}

/// Refuses a key that is present with another value.
fn expect(config: &Config, key: &str, allowed: &[&str]) -> Result<()> {
    match config.word(&[key])? {
        Some(word) if !allowed.contains(&word.as_str()) => Err(config
            .refuse(key, format!("{word:?} is not supported; it must be {}", one_of(allowed)))),
        _ => Ok(()),
    }
}

fn half_type(config: &Config) -> Result<Option<DType>> {
    config.optional(&["dtype", "torch_dtype"], "bfloat16 or float16", |value| {
        value
            .as_str()?
            .trim()
            .parse()
            .ok()
            .filter(|dtype| matches!(dtype, DType::Bf16 | DType::Fp16))
    })
}

fn is_block_fp8(config: &Config) -> Result<bool> {
    let Some(format) = config.section("quantization_config")? else { return Ok(false) };
    format.word(&["quant_method"])?.ok_or_else(|| format.refuse("quant_method", "is missing"))?;
    expect(&format, "quant_method", &["fp8"])?;
    expect(&format, "fmt", &["e4m3"])?;
    expect(&format, "activation_scheme", &["dynamic"])?;
    let is_128_square = |value: &serde_json::Value| {
        let sides: Option<Vec<f64>> =
            value.as_array()?.iter().map(serde_json::Value::as_f64).collect();
        (sides? == [128.0, 128.0]).then_some(true)
    };
    let blocks = format.optional(&["weight_block_size"], "[128, 128]", is_128_square)?;
    blocks.ok_or_else(|| {
        format
            .refuse("weight_block_size", "is missing; only block-scaled FP8 is read from a config")
    })
}
