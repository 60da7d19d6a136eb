//! Reads a `quantization_config`, or ModelOpt's `hf_quant_config.json`.

use serde_json::Value;

use super::spared::{Matching, Spared};
use crate::{
    Result,
    config::Config,
    mxfp4,
    ops::{Format, packed::Packing},
};

pub(super) const MODELOPT_FILE: &str = "hf_quant_config.json";

pub(super) struct Quantization {
    /// There are two where the config leaves it open.
    formats: Vec<Format>,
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
            Some(table)
                if table.get("quant_algo").is_some() && table.get("quant_method").is_none() =>
            {
                Some(Method::ModelOpt)
            }
            Some(table) => Some(table.required_choice("quant_method", &METHODS)?),
            None => None,
        };
        if let Some(file) = file
            && matches!(method, None | Some(Method::ModelOpt))
        {
            let table = file.section("quantization")?.unwrap_or_else(|| file.clone());
            // Without an algorithm, only the cache of keys and values is quantised.
            if table.get("quant_algo").is_some() || !table.has("quant_algo") && method.is_none() {
                return Self::of(&table, Method::ModelOpt);
            }
        }
        if let Some((table, method)) = stated.zip(method) {
            return Self::of(&table, method);
        }
        if outer.get("quantization").is_some_and(|it| it.get("bits").is_some()) {
            return Err(outer.refuse("quantization", "is MLX's, which is not supported"));
        }
        Ok(Self { formats: vec![Format::UNSCALED], spared: Spared::default() })
    }

    fn of(table: &Config, method: Method) -> Result<Self> {
        let formats = match method {
            Method::Fp8 => fp8(table)?,
            Method::Fbgemm => vec![Format::ROW],
            Method::Mxfp4 => vec![mxfp4::FORMAT],
            Method::CompressedTensors => vec![compressed_tensors(table)?],
            Method::ModelOpt => {
                vec![table.required_choice("quant_algo", &[("fp8", Format::TENSOR)])?]
            }
        };
        let matching = match method {
            Method::CompressedTensors => Matching::CompressedTensors,
            Method::ModelOpt => Matching::ModelOpt,
            Method::Fp8 | Method::Fbgemm | Method::Mxfp4 => Matching::Transformers,
        };
        let mut patterns = Vec::new();
        for key in ["modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"] {
            patterns.extend(table.list(&[key], "a name", Value::as_str)?);
        }
        // Whatever a group does not target is spared too.
        let is_selective = table.any_within(|key, value| {
            key == "targets"
                && value.as_array().is_some_and(|names| !names.iter().any(|it| it == "Linear"))
        });
        let spared = if is_selective { Spared::ALL } else { Spared::by(&patterns, matching) };
        Ok(Self { formats, spared })
    }

    pub fn packing(&self) -> Option<&'static Packing> {
        self.formats.iter().find_map(Format::packing)
    }

    /// Those of the routed and the shared experts, for each kind of layer that there can be.
    pub fn formats(&self) -> Vec<(Format, Format)> {
        let kept = |format, is_spared| {
            [Some(format), Some(Format::UNSCALED).filter(|_| is_spared)].into_iter().flatten()
        };
        let mut all = indexmap::IndexSet::new();
        for &format in &self.formats {
            for routed in kept(format, self.spared.routed) {
                all.extend(kept(format, self.spared.shared).map(|shared| (routed, shared)));
            }
        }
        all.into_iter().collect()
    }
}

fn fp8(table: &Config) -> Result<Vec<Format>> {
    const KEY: &str = "weight_block_size";
    table.choice(&["fmt"], &[("e4m3", ()), ("e4m3fn", ()), ("float8_e4m3fn", ())])?;
    let is_static = table.word(&["activation_scheme"])?.is_some_and(|it| it == "static");
    Ok(match blocks(table, KEY)? {
        Some(blocks) => vec![blocks],
        None if is_static || table.has(KEY) => vec![Format::TENSOR],
        // Engines take a missing key for a scale per tensor, and transformers for blocks.
        None => vec![Format::TENSOR, Format::BLOCK],
    })
}

fn blocks(table: &Config, key: &str) -> Result<Option<Format>> {
    table.optional(&[key], "[128, 128]", |value| {
        let sides: Option<Vec<f64>> = value.as_array()?.iter().map(Value::as_f64).collect();
        (sides? == [128.0, 128.0]).then_some(Format::BLOCK)
    })
}

fn compressed_tensors(table: &Config) -> Result<Format> {
    let groups = table.required_section("config_groups")?;
    let mut formats = Vec::new();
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
            [("tensor", Format::TENSOR), ("channel", Format::ROW), ("block", Format::BLOCK)];
        formats.push(weights.required_choice("strategy", &strategies)?);
        blocks(&weights, "block_structure")?;
    }
    formats.dedup();
    match formats[..] {
        [format] => Ok(format),
        _ => Err(table.refuse("config_groups", "must give all weights one format")),
    }
}
