//! Reads a `quantization_config`, or ModelOpt's `hf_quant_config.json`.

use serde_json::Value;

use super::spared::{Matching, Spared};
use crate::{Result, config::Config, ops::Scaling};

pub(super) const MODELOPT_FILE: &str = "hf_quant_config.json";

pub(super) struct Quantization {
    /// What one scale of the weights covers. There are two where the config leaves it open.
    scalings: Vec<Scaling>,
    spared: Spared,
}

#[derive(Clone, Copy)]
enum Method {
    Fp8,
    Fbgemm,
    Mxfp4,
    CompressedTensors,
    ModelOpt,
}

const METHODS: [(&str, Method); 5] = [
    ("fp8", Method::Fp8),
    ("fbgemm_fp8", Method::Fbgemm),
    ("compressed-tensors", Method::CompressedTensors),
    ("mxfp4", Method::Mxfp4),
    ("modelopt", Method::ModelOpt),
];

impl Quantization {
    /// `file` is [`MODELOPT_FILE`], which counts where the config does not name another method.
    pub fn read(config: &Config, outer: &Config, file: Option<&Config>) -> Result<Self> {
        let section = |key| Ok::<_, crate::Error>(config.section(key)?.or(outer.section(key)?));
        let stated = section("quantization_config")?.or(section("compression_config")?);
        let method = match &stated {
            Some(format)
                if format.get("quant_algo").is_some() && format.get("quant_method").is_none() =>
            {
                Some(Method::ModelOpt)
            }
            Some(format) => Some(format.required_choice("quant_method", &METHODS)?),
            None => None,
        };
        if let Some(file) = file
            && matches!(method, None | Some(Method::ModelOpt))
        {
            let format = file.section("quantization")?.unwrap_or_else(|| file.clone());
            // Without an algorithm, only the cache of keys and values is quantised.
            if format.get("quant_algo").is_some() || !format.has("quant_algo") && method.is_none() {
                return Self::of(&format, Method::ModelOpt);
            }
        }
        if let Some((format, method)) = stated.zip(method) {
            return Self::of(&format, method);
        }
        if outer.get("quantization").is_some_and(|it| it.get("bits").is_some()) {
            return Err(outer.refuse("quantization", "is MLX's, which is not supported"));
        }
        Ok(Self { scalings: vec![Scaling::None], spared: Spared::default() })
    }

    fn of(format: &Config, method: Method) -> Result<Self> {
        let scalings = match method {
            Method::Fp8 => fp8(format)?,
            Method::Fbgemm => vec![Scaling::Row],
            Method::Mxfp4 => vec![Scaling::Mxfp4],
            Method::CompressedTensors => vec![compressed_tensors(format)?],
            Method::ModelOpt => {
                vec![format.required_choice("quant_algo", &[("fp8", Scaling::Tensor)])?]
            }
        };
        let matching = match method {
            Method::CompressedTensors => Matching::CompressedTensors,
            Method::ModelOpt => Matching::ModelOpt,
            Method::Fp8 | Method::Fbgemm | Method::Mxfp4 => Matching::Transformers,
        };
        let mut patterns = Vec::new();
        for key in ["modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"] {
            patterns.extend(format.list(&[key], "a name", Value::as_str)?);
        }
        // Whatever a group does not target is spared too.
        let is_selective = format.any_within(|key, value| {
            key == "targets"
                && value.as_array().is_some_and(|names| !names.iter().any(|it| it == "Linear"))
        });
        let spared = if is_selective { Spared::ALL } else { Spared::by(&patterns, matching) };
        Ok(Self { scalings, spared })
    }

    pub fn is_mxfp4(&self) -> bool {
        self.scalings == [Scaling::Mxfp4]
    }

    /// Those of the routed and the shared experts, for each kind of layer that there can be.
    pub fn scalings(&self) -> Vec<(Scaling, Scaling)> {
        let kept = |scaling, is_spared| {
            [Some(scaling), Some(Scaling::None).filter(|_| is_spared)].into_iter().flatten()
        };
        let mut all = indexmap::IndexSet::new();
        for &scaling in &self.scalings {
            for routed in kept(scaling, self.spared.routed) {
                all.extend(kept(scaling, self.spared.shared).map(|shared| (routed, shared)));
            }
        }
        all.into_iter().collect()
    }
}

fn fp8(format: &Config) -> Result<Vec<Scaling>> {
    const KEY: &str = "weight_block_size";
    format.choice(&["fmt"], &[("e4m3", ()), ("e4m3fn", ()), ("float8_e4m3fn", ())])?;
    let is_static = format.word(&["activation_scheme"])?.is_some_and(|it| it == "static");
    Ok(match blocks(format, KEY)? {
        Some(blocks) => vec![blocks],
        None if is_static || format.has(KEY) => vec![Scaling::Tensor],
        // Engines take a missing key for a scale per tensor, and transformers for blocks.
        None => vec![Scaling::Tensor, Scaling::Block],
    })
}

fn blocks(format: &Config, key: &str) -> Result<Option<Scaling>> {
    format.optional(&[key], "[128, 128]", |value| {
        let sides: Option<Vec<f64>> = value.as_array()?.iter().map(Value::as_f64).collect();
        (sides? == [128.0, 128.0]).then_some(Scaling::Block)
    })
}

fn compressed_tensors(format: &Config) -> Result<Scaling> {
    let groups = format.required_section("config_groups")?;
    let mut scalings = Vec::new();
    for name in groups.keys() {
        let weights = groups.required_section(name)?.required_section("weights")?;
        weights.required_choice("type", &[("float", ())])?;
        let bits = weights.count(&["num_bits"])?;
        if bits != 8 {
            return Err(
                weights.refuse("num_bits", format!("{bits} is not supported; it must be 8"))
            );
        }
        let strategies =
            [("tensor", Scaling::Tensor), ("channel", Scaling::Row), ("block", Scaling::Block)];
        scalings.push(weights.required_choice("strategy", &strategies)?);
        blocks(&weights, "block_structure")?;
    }
    scalings.dedup();
    match scalings[..] {
        [scaling] => Ok(scaling),
        _ => Err(format.refuse("config_groups", "must give all weights one format")),
    }
}
