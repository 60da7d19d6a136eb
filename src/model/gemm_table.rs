//! A manifest's `[[gemm]]`.

use std::path::Path;

use serde_json::Value as Json;

use super::imaginary::Imaginary;
use crate::{
    Activation, DType, Error, Gemm, Groups, Operand, Result,
    config::Config,
    error::one_of,
    kernel::{Epilogue, Value, epilogue::Applied},
    ops::{
        Format, Scaling, Work, format,
        gemm::{epilogue::FUNCTIONS, shape::Grouping},
    },
    packed::Packed,
};

pub(super) struct GemmTable {
    n: usize,
    k: usize,
    groups: usize,
    grouping: Grouping,
    dtype: DType,
    out: DType,
    /// Of `a` and of `out`.
    scalings: [Scaling; 2],
    format: Format,
    activation: Option<Activation>,
    is_gated: bool,
    is_biased: bool,
    epilogue: Option<Epilogue>,
    epilogue_parameters: Vec<(String, Value)>,
}

/// The one that a table names by its file, which is relative to `folder`, or by its text.
pub(super) fn epilogue(table: &Config, folder: &Path) -> Result<Option<Epilogue>> {
    let file = table.optional(&["epilogue"], "a path", Json::as_str)?;
    match (file, table.optional(&["epilogue_source"], "a template's text", Json::as_str)?) {
        (None, None) => Ok(None),
        (Some(file), None) => Epilogue::open(folder.join(file)).map(Some),
        (None, Some(text)) => Epilogue::from_source(text).map(Some),
        _ => Err(table.refuse_whole("may have an epilogue or an epilogue_source, not both")),
    }
}

impl GemmTable {
    pub fn read(table: &Config, folder: &Path) -> Result<Self> {
        table.only(&[
            "n",
            "k",
            "dtype",
            "out",
            "a_scales",
            "b_scales",
            "groups",
            "grouping",
            "activation",
            "gated",
            "bias",
            "out_scales",
            "epilogue",
            "epilogue_source",
            "epilogue_parameters",
            "target",
            "max_tokens",
        ])?;
        let dtype = |key, allowed: &[DType]| {
            let read = |name: &Json| name.as_str()?.trim().parse().ok();
            table.optional(&[key], &one_of(allowed), |name| {
                read(name).filter(|it| allowed.contains(it))
            })
        };
        let types = [DType::Bf16, DType::Fp16, DType::E4m3fn, DType::E4m3fnuz, DType::Fp32];
        let operands = dtype("dtype", &types[..4])?.unwrap_or(DType::Bf16);
        let out =
            dtype("out", &types)?.unwrap_or(if operands.is_fp8() { DType::Bf16 } else { operands });
        let scaling = |key, dtype: DType, allowed: &[Scaling]| {
            let names: Vec<_> = allowed.iter().map(|&it| (it.name(), it)).collect();
            match table.choice(&[key], &names)? {
                Some(_) if !dtype.is_fp8() => Err(table.refuse(key, "applies only to FP8")),
                given => Ok(given.unwrap_or(Scaling::Block)),
            }
        };
        let scalings = [Scaling::Block, Scaling::Tensor, Scaling::Row];
        let formats = format::all().filter(|&&it| it != Format::UNSCALED).map(|&it| (it.name, it));
        let format = table.choice(&["b_scales"], &Vec::from_iter(formats))?;
        match format.map(|format| Packed::of(format, operands)) {
            Some(Ok(None)) if !operands.is_fp8() => {
                return Err(table.refuse("b_scales", "applies only to FP8"));
            }
            Some(Err(Error::Argument { rule, .. })) => return Err(table.refuse("b_scales", rule)),
            _ => {}
        }
        let format = format.unwrap_or(Format::BLOCK);
        let functions = Vec::from_iter(FUNCTIONS.iter().map(|it| (it.name, it.usual)));
        let activation = table.choice(&["activation"], &functions)?;
        let is_gated = table.flag("gated")?.unwrap_or(activation.is_some());
        if is_gated && activation.is_none() {
            return Err(table.refuse("activation", "is missing"));
        }
        let groupings =
            [("ends", Grouping::Ends), ("row_ids", Grouping::RowIds), ("counts", Grouping::Masked)];
        let (groups, grouping) = match table.count_in(&["groups"], 1..=1 << 16)? {
            Some(groups) => (groups, table.required_choice("grouping", &groupings)?),
            None if table.get("grouping").is_some() => {
                return Err(table.refuse("groups", "is missing"));
            }
            None => (1, Grouping::Dense),
        };
        let (epilogue, mut epilogue_parameters) = (epilogue(table, folder)?, Vec::new());
        if let Some(parameters) = table.section("epilogue_parameters")? {
            if epilogue.is_none() {
                return Err(table.refuse("epilogue", "is missing"));
            }
            for name in parameters.keys() {
                let read = |value: &Json| serde_json::from_value::<Value>(value.clone()).ok();
                let value =
                    parameters.optional(&[name], "a whole number, true, false or a word", read)?;
                epilogue_parameters.extend(value.map(|value| (name.to_owned(), value)));
            }
        }
        Ok(Self {
            epilogue,
            epilogue_parameters,
            n: table.count(&["n"])?,
            k: table.count(&["k"])?,
            groups,
            grouping,
            dtype: operands,
            out,
            scalings: [
                scaling("a_scales", operands, &scalings)?,
                scaling("out_scales", out, &scalings[..2])?,
            ],
            format,
            activation,
            is_gated,
            is_biased: table.flag("bias")?.unwrap_or(false),
        })
    }

    /// With `rows` in each group.
    pub fn plan(&self, work: &mut Work, rows: usize) -> Result<()> {
        let Self { n, k, groups, grouping, .. } = *self;
        let native = |dtype: DType| if dtype.is_fp8() { work.target.fp8() } else { dtype };
        let (memory, dtype) = (Imaginary::default(), native(self.dtype));
        let m = (groups * rows).min(1 << 28);
        let lead = if grouping == Grouping::Masked { &[groups, rows][..] } else { &[m] };
        let weights = || {
            let shape = &[groups, n, k][usize::from(grouping == Grouping::Dense)..];
            memory.weights(dtype, shape, self.format)
        };
        let a = memory.rows(dtype, &[lead, &[k]].concat(), self.scalings[0])?;
        let out = memory.rows(native(self.out), &[lead, &[n]].concat(), Scaling::Block)?;
        let scale = memory.tensor(DType::Fp32, &[1])?;
        let is_static = self.scalings[1] == Scaling::Tensor;
        let out = if is_static { Operand::scaled(out.values, scale) } else { out };
        let bias =
            memory.tensor(DType::Fp32, &[groups, n][usize::from(grouping == Grouping::Dense)..])?;
        let mut gemm = Gemm::new(a, weights()?, out);
        if self.is_biased {
            gemm = if self.is_gated { gemm.up_bias(bias) } else { gemm }.bias(bias);
        }
        if let Some(activation) = self.activation {
            gemm = if self.is_gated {
                gemm.gated(weights()?, activation)
            } else {
                gemm.ungated(activation)
            };
        }
        let settings =
            self.epilogue_parameters.iter().map(|(name, it)| (name.as_str(), it.clone()));
        let settings = Vec::from_iter(settings);
        if let Some(epilogue) = &self.epilogue {
            gemm = gemm.with_epilogue(Applied { epilogue, arguments: None, settings: &settings });
        }
        let list = |length| memory.tensor(DType::Int32, &[length]);
        match grouping {
            Grouping::Dense => gemm,
            Grouping::Ends => gemm.grouped(Groups::Ends(list(groups)?)),
            Grouping::RowIds => gemm.grouped(Groups::RowIds(list(m)?)),
            Grouping::Masked => gemm.grouped(Groups::Counts(list(groups)?)),
        }
        .plan(work)
    }
}
