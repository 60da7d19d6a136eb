//! Reads a `quantization_config`.

use serde_json::Value;

use crate::{Result, config::Config, ops::Scaling};

pub(super) struct Quantization {
    /// What one scale of the weights covers.
    scaling: Scaling,
    /// Modules that stay in 16 bits, as names or patterns.
    spared: Vec<String>,
}

#[derive(Clone, Copy)]
enum Method {
    Fp8,
    Fbgemm,
    Mxfp4,
    CompressedTensors,
    ModelOpt,
}

impl Quantization {
    pub fn read(config: &Config, outer: &Config) -> Result<Self> {
        const KEY: &str = "quantization_config";
        let Some(format) = config.section(KEY)?.or(outer.section(KEY)?) else {
            return Ok(Self { scaling: Scaling::None, spared: Vec::new() });
        };
        let methods = [
            ("fp8", Method::Fp8),
            ("fbgemm_fp8", Method::Fbgemm),
            ("compressed-tensors", Method::CompressedTensors),
            ("mxfp4", Method::Mxfp4),
            ("modelopt", Method::ModelOpt),
        ];
        let scaling = match format.required_choice("quant_method", &methods)? {
            Method::Fp8 => {
                format.choice(&["fmt"], &[("e4m3", ()), ("e4m3fn", ()), ("float8_e4m3fn", ())])?;
                blocks(&format, "weight_block_size")?.unwrap_or(Scaling::Tensor)
            }
            Method::Fbgemm => Scaling::Row,
            Method::Mxfp4 => Scaling::Mxfp4,
            Method::CompressedTensors => compressed_tensors(&format)?,
            Method::ModelOpt => {
                format.required_choice("quant_algo", &[("fp8", Scaling::Tensor)])?
            }
        };
        let lists = ["modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"];
        let spared = format.list(&lists, "a name", |name| Some(name.as_str()?.to_owned()))?;
        Ok(Self { scaling, spared })
    }

    pub fn is_mxfp4(&self) -> bool {
        self.scaling == Scaling::Mxfp4
    }

    /// Those of the routed and the shared experts, for each kind of layer that there can be.
    pub fn scalings(&self) -> Vec<(Scaling, Scaling)> {
        // The last word of a pattern, once a projection's name is taken off.
        let spares = |modules: &[&str]| {
            self.spared.iter().any(|pattern| {
                let words =
                    pattern.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
                let is_module = |word: &&str| {
                    word.len() > 2 && !word.ends_with("_proj") && word.parse::<u32>().is_err()
                };
                words.rev().find(is_module).is_some_and(|word| modules.contains(&word))
            })
        };
        let mut all = vec![(self.scaling, self.scaling)];
        if spares(&["shared_expert", "shared_experts"]) {
            all.push((self.scaling, Scaling::None));
        }
        if spares(&["experts", "mlp", "block_sparse_moe", "layers", "mtp"]) {
            all.push((Scaling::None, Scaling::None));
        }
        all.dedup();
        all
    }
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
