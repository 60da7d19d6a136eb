//! Reads a `quantization_config`, or ModelOpt's `hf_quant_config.json`.

use indexmap::IndexSet;
use serde_json::Value;

use super::{
    layer::{Experts, LatentSpace, Sizes},
    modules::{Matching, Modules},
    names::Tensors,
};
use crate::{
    Result, Target,
    config::Config,
    mxfp4,
    ops::{
        Format,
        format::{Element, Packing, WHOLE, fp8_codes, int4, nvfp4},
    },
};

pub(super) const MODELOPT_FILE: &str = "hf_quant_config.json";

/// How weights are stored, and what they are multiplied by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Scheme {
    pub stored: Format,
    pub takes_fp8: bool,
    /// Whether 16-bit activations are rounded to NVFP4.
    pub takes_fp4: bool,
}

impl Scheme {
    pub const UNSCALED: Self = Self::of(Format::UNSCALED);

    /// FP8 weights take FP8 activations, and all others 16-bit ones.
    pub const fn of(stored: Format) -> Self {
        Self { stored, takes_fp8: matches!(stored.element, Element::Fp8), takes_fp4: false }
    }

    /// With FP8 activations or 16-bit ones, if some target has that form.
    pub fn taking_fp8(self, is_wanted: bool) -> Self {
        let has_form = Target::ALL.into_iter().any(|target| self.stored.for_fp8(target).is_some());
        Self { takes_fp8: is_wanted && has_form, ..self }
    }

    /// The same for NVFP4 activations.
    pub fn taking_fp4(self, is_wanted: bool) -> Self {
        Self { takes_fp4: is_wanted && self.stored == nvfp4::FORMAT, ..self }
    }

    /// The format that the GEMMs read, or why there is none.
    pub fn on(self, target: Target) -> Result<Format, String> {
        let Self { stored, takes_fp8, takes_fp4 } = self;
        match stored.element {
            _ if takes_fp4 && target.has_tcgen05() => Ok(nvfp4::FOR_FP4),
            _ if takes_fp4 => {
                Err(format!("has nvfp4 weights, which take no FP4 activations on {target}"))
            }
            _ if takes_fp8 => stored.for_fp8(target).ok_or_else(|| {
                format!("has {} weights, which take no FP8 activations on {target}", stored.name)
            }),
            Element::Fp8 if stored.block[1] == WHOLE => Ok(fp8_codes::ROW),
            Element::Fp8 => Ok(fp8_codes::BLOCK),
            _ => Ok(stored),
        }
    }
}

/// The ways in which int4 codes and zero points are laid out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Dialect {
    #[default]
    CompressedTensors,
    Awq,
    /// Its first version stores zero points less 1.
    Gptq {
        zero_offset: u8,
    },
}

/// The schemes that each kind of module can have in some layer, the usual one first.
#[derive(Clone, Debug, Default)]
pub(super) struct Quantization {
    pub schemes: [IndexSet<Scheme>; 3],
    pub dialect: Dialect,
}

#[derive(Clone, Copy)]
enum Method {
    Fp8,
    Fbgemm,
    Mxfp4,
    Mxfp8,
    Awq,
    Gptq,
    CompressedTensors,
    ModelOpt,
}

const METHODS: [(&str, Method); 8] = [
    ("fp8", Method::Fp8),
    ("fbgemm_fp8", Method::Fbgemm),
    ("compressed-tensors", Method::CompressedTensors),
    ("mxfp4", Method::Mxfp4),
    ("mxfp8", Method::Mxfp8),
    ("modelopt", Method::ModelOpt),
    ("awq", Method::Awq),
    ("gptq", Method::Gptq),
];

const ALGORITHMS: [(&str, Format); 6] = [
    ("fp8", Format::TENSOR),
    ("fp8_per_channel_per_token", Format::ROW),
    ("fp8_pb_wo", Format::BLOCK),
    ("nvfp4", nvfp4::FORMAT),
    ("w4a16_nvfp4", nvfp4::FORMAT),
    ("mxfp8", fp8_codes::MXFP8),
];

/// A scheme, and the modules that have it.
type Rule = (Scheme, Modules);

impl Quantization {
    /// `nested` are a config's sections, from the innermost out. `file` is [`MODELOPT_FILE`], which
    /// counts where the config does not name another method.
    pub fn read(nested: &[Config], file: Option<&Config>, tensors: &Tensors) -> Result<Self> {
        let sections = ["quantization_config", "compression_config"]
            .map(|key| nested.iter().map(move |it| it.section(key)));
        let stated = sections.into_iter().flatten().find_map(Result::transpose).transpose()?;
        let method = match &stated {
            Some(table)
                if table.get("quant_algo").is_some() && table.get("quant_method").is_none() =>
            {
                Some(Method::ModelOpt)
            }
            Some(table) => Some(table.required_choice("quant_method", &METHODS)?),
            None => None,
        };
        let mut chosen = stated.zip(method);
        if let Some(file) = file
            && matches!(method, None | Some(Method::ModelOpt))
        {
            let table = file.section("quantization")?.unwrap_or_else(|| file.clone());
            // Without an algorithm, only the cache of keys and values is quantised.
            if table.get("quant_algo").is_some() || !table.has("quant_algo") && method.is_none() {
                chosen = Some((table, Method::ModelOpt));
            }
        }
        let outer = &nested[nested.len() - 1];
        let mut all = match &chosen {
            Some((table, method)) => Self::of(table, *method, &nested[0], tensors)?,
            None if outer.get("quantization").is_some_and(|it| it.get("bits").is_some()) => {
                return Err(outer.refuse("quantization", "is MLX's, which is not supported"));
            }
            None => Self::default(),
        };
        all.schemes
            .iter_mut()
            .filter(|it| it.is_empty())
            .for_each(|it| it.extend([Scheme::UNSCALED]));
        Ok(all)
    }

    fn of(table: &Config, method: Method, config: &Config, tensors: &Tensors) -> Result<Self> {
        let everywhere = |formats: &[Format]| {
            Vec::from_iter(formats.iter().map(|&it| (Scheme::of(it), Modules::ALL)))
        };
        let (mut dialect, mut matching) = (Dialect::default(), Matching::Transformers);
        let mut rules = match method {
            Method::Fp8 => {
                // ModelOpt may have requantised some modules of an FP8 checkpoint.
                let mut rules = by_module(table, tensors)?;
                let types = [("fp4", true), ("fp8", false)];
                let has_fp4 = config.choice(&["expert_dtype"], &types)? == Some(true);
                rules.extend(has_fp4.then_some((Scheme::of(mxfp4::FORMAT), Modules::ROUTED)));
                let others = if has_fp4 { Modules::ROUTED.others() } else { Modules::ALL };
                rules.extend(fp8(table)?.into_iter().map(|format| (Scheme::of(format), others)));
                rules
            }
            Method::Fbgemm => everywhere(&[Format::ROW]),
            Method::Mxfp4 => everywhere(&[mxfp4::FORMAT]),
            Method::Mxfp8 => everywhere(&[fp8_codes::MXFP8]),
            Method::Awq => {
                dialect = Dialect::Awq;
                everywhere(&[awq(table)?])
            }
            Method::Gptq => {
                let versions = [("gptq", 1), ("gptq_v2", 0)];
                let zero_offset =
                    table.choice(&["checkpoint_format", "format"], &versions)?.unwrap_or(1);
                dialect = Dialect::Gptq { zero_offset };
                everywhere(&[gptq(table)?])
            }
            Method::CompressedTensors => {
                matching = Matching::CompressedTensors;
                compressed_tensors(table, tensors)?
            }
            Method::ModelOpt => {
                matching = Matching::ModelOpt;
                match table.word(&["quant_algo"])?.as_deref() {
                    Some("mixed_precision") => by_module(table, tensors)?,
                    _ => everywhere(&[modelopt(table)?]),
                }
            }
        };

        let mut patterns = Vec::new();
        for key in ["modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"] {
            patterns.extend(table.list(&[key], "a name", Value::as_str)?);
        }
        // Whatever a group does not target is spared too, and GPTQ's `dynamic` can spare anything.
        let is_selective = table.any_within(|key, value| match key {
            "targets" => {
                value.as_array().is_some_and(|names| !names.iter().any(|it| it == "Linear"))
            }
            "dynamic" => value.as_object().is_some_and(|overrides| !overrides.is_empty()),
            _ => false,
        });
        let spared = if is_selective {
            Modules::ALL
        } else {
            Modules::matched(&patterns, matching, tensors)
        };
        rules.push((Scheme::UNSCALED, spared));
        let of_kind =
            |kind: usize| rules.iter().filter(|rule| rule.1.0[kind]).map(|rule| rule.0).collect();
        Ok(Self { schemes: [0, 1, 2].map(of_kind), dialect })
    }

    pub fn packings(&self) -> impl Iterator<Item = &'static Packing> {
        self.schemes.iter().flatten().filter_map(|scheme| scheme.stored.packing())
    }

    /// The layer in each combination of schemes that it can have.
    pub fn layers_like(&self, layer: Sizes) -> Vec<Sizes> {
        let ([routed, shared, latent], mut all) = (&self.schemes, Vec::new());
        for &scheme in routed {
            let routed = Experts { scheme, ..layer.routed };
            for shared in
                shared.iter().map(|&scheme| layer.shared.map(|it| Experts { scheme, ..it }))
            {
                for latent in
                    latent.iter().map(|&scheme| layer.latent.map(|it| LatentSpace { scheme, ..it }))
                {
                    let sizes = Sizes { routed, shared, latent, ..layer };
                    all.extend((!all.contains(&sizes)).then_some(sizes));
                }
            }
        }
        all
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
    table.optional(&[key], "[128, 128] or [1, 32]", |value| {
        let sides = value.as_array()?.iter().map(Value::as_f64).collect::<Option<Vec<_>>>()?;
        [Format::BLOCK, fp8_codes::MXFP8]
            .into_iter()
            .find(|it| sides == it.block.map(|side| side as f64))
    })
}

fn require_value(table: &Config, keys: &[&str], wanted: usize) -> Result<()> {
    let read = |it: &Value| (it.as_f64() == Some(wanted as f64)).then_some(());
    table.optional(keys, &wanted.to_string(), read).map(drop)
}

fn require_off(table: &Config, key: &str) -> Result<()> {
    match table.get(key) {
        Some(value) if value != false && value != "weight" && value != "static" => {
            Err(table.refuse(key, "asks for activation order, which is not supported"))
        }
        _ => Ok(()),
    }
}

fn int4(table: &Config, keys: &[&str], has_zero_points: bool) -> Result<Format> {
    let read = |it: &Value| {
        int4::in_groups_of(
            it.as_f64().filter(|size| size.fract() == 0.0)? as usize,
            has_zero_points,
        )
    };
    table.optional(keys, "32, 64 or 128", read)?.ok_or_else(|| table.refuse(keys[0], "is missing"))
}

fn awq(table: &Config) -> Result<Format> {
    require_value(table, &["bits", "w_bit"], 4)?;
    table.choice(&["version", "format"], &[("gemm", ())])?;
    table.optional(&["zero_point"], "true", |it| (it == true).then_some(()))?;
    int4(table, &["group_size", "q_group_size"], true)
}

fn gptq(table: &Config) -> Result<Format> {
    require_value(table, &["bits"], 4)?;
    require_off(table, "desc_act")?;
    int4(table, &["group_size"], table.flag("sym")? == Some(false))
}

fn modelopt(table: &Config) -> Result<Format> {
    let format = table.required_choice("quant_algo", &ALGORITHMS)?;
    if format.is_packed() {
        require_value(table, &["group_size"], format.block[1])?;
    }
    Ok(format)
}

/// ModelOpt's list of modules, each with its algorithm.
fn by_module(table: &Config, tensors: &Tensors) -> Result<Vec<Rule>> {
    let Some(listed) = table.section("quantized_layers")? else { return Ok(Vec::new()) };
    let mut rules = IndexSet::new();
    for name in listed.keys() {
        if let Some(kind) = Modules::of_name(name, tensors) {
            rules.insert((Scheme::of(modelopt(&listed.required_section(name)?)?), kind));
        }
    }
    Ok(rules.into_iter().collect())
}

fn compressed_tensors(table: &Config, tensors: &Tensors) -> Result<Vec<Rule>> {
    let (groups, mut rules) = (table.required_section("config_groups")?, Vec::new());
    for name in groups.keys() {
        let group = groups.required_section(name)?;
        let targets = group.list(&["targets"], "a name", Value::as_str)?;
        let modules = match targets.is_empty() {
            true => Modules::ALL,
            false => Modules::matched(&targets, Matching::CompressedTensors, tensors),
        };
        if modules != Modules::default() {
            rules.push((compressed_group(&group)?, modules));
        }
    }
    Ok(rules)
}

/// Activations are FP8 only where both they and the weights are. Otherwise they stay in 16 bits.
fn compressed_group(group: &Config) -> Result<Scheme> {
    let weights = group.required_section("weights")?;
    let is_float = weights.required_choice("type", &[("float", true), ("int", false)])?;
    let strategy = weights.word(&["strategy"])?;
    let is_grouped = matches!(strategy.as_deref(), Some("group" | "tensor_group"));
    require_off(&weights, "actorder")?;
    let in_groups = |wanted, formats: &[Format]| {
        let read = |it: &Value| {
            formats.iter().copied().find(|format| it.as_f64() == Some(format.block[1] as f64))
        };
        let found = weights.optional(&["group_size"], wanted, read)?;
        found.ok_or_else(|| weights.refuse("group_size", "is missing"))
    };
    let stored = match (is_float, weights.count(&["num_bits"])?) {
        (false, 4) => int4(&weights, &["group_size"], weights.flag("symmetric")? == Some(false))?,
        (true, 4) => in_groups("16 or 32", &[nvfp4::FORMAT, mxfp4::FORMAT])?,
        (true, 8) if is_grouped => in_groups("32", &[fp8_codes::MXFP8])?,
        (true, 8) => {
            blocks(&weights, "block_structure")?;
            let strategies =
                [("tensor", Format::TENSOR), ("channel", Format::ROW), ("block", Format::BLOCK)];
            weights.required_choice("strategy", &strategies)?
        }
        (_, bits) => {
            let wanted = if is_float { "4 or 8" } else { "4 for integers" };
            return Err(
                weights.refuse("num_bits", format!("{bits} is not supported; it must be {wanted}"))
            );
        }
    };
    let scheme = Scheme::of(stored);
    Ok(Scheme {
        takes_fp8: scheme.takes_fp8 && group.get("input_activations").is_some(),
        ..Scheme::of(stored)
    })
}
