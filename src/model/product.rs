//! A manifest's `[[gemm]]`.

use serde_json::Value as Json;

use super::imaginary::Imaginary;
use crate::{
    DType, Gemm, Groups, Operand, Result,
    config::Config,
    error::one_of,
    ops::{
        Scaling, Work,
        gemm::{activation::Curve, shape::Grouping},
    },
};

pub(super) struct Product {
    n: usize,
    k: usize,
    groups: usize,
    grouping: Grouping,
    dtype: DType,
    out: DType,
    /// Of `a`, `b` and `out`.
    scalings: [Scaling; 3],
    gate: Option<Curve>,
    is_biased: bool,
}

impl Product {
    pub fn read(table: &Config) -> Result<Self> {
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
            "bias",
            "out_scales",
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
                Some(Scaling::Mxfp4) if dtype != DType::Fp16 => Ok(Scaling::Mxfp4),
                Some(Scaling::Mxfp4) => {
                    Err(table.refuse(key, "can be mxfp4 only for bf16 and FP8"))
                }
                Some(_) if !dtype.is_fp8() => Err(table.refuse(key, "applies only to FP8")),
                given => Ok(given.unwrap_or(Scaling::Block)),
            }
        };
        let scalings = [Scaling::Block, Scaling::Tensor, Scaling::Row, Scaling::Mxfp4];
        let curves =
            [Curve::Silu, Curve::ClampedSilu, Curve::LimitedSilu, Curve::Gelu, Curve::GeluTanh];
        let groupings =
            [("ends", Grouping::Ends), ("row_ids", Grouping::RowIds), ("counts", Grouping::Masked)];
        let (groups, grouping) = match table.count_in(&["groups"], 1..=1 << 16)? {
            Some(groups) => (groups, table.required_choice("grouping", &groupings)?),
            None if table.get("grouping").is_some() => {
                return Err(table.refuse("groups", "is missing"));
            }
            None => (1, Grouping::Dense),
        };
        Ok(Self {
            n: table.count(&["n"])?,
            k: table.count(&["k"])?,
            groups,
            grouping,
            dtype: operands,
            out,
            scalings: [
                scaling("a_scales", operands, &scalings[..3])?,
                scaling("b_scales", operands, &scalings)?,
                scaling("out_scales", out, &scalings[..2])?,
            ],
            gate: table.choice(&["activation"], &curves.map(|curve| (curve.name(), curve)))?,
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
            memory.weights(dtype, shape, self.scalings[1])
        };
        let a = memory.rows(dtype, &[lead, &[k]].concat(), self.scalings[0])?;
        let out = memory.rows(native(self.out), &[lead, &[n]].concat(), Scaling::Block)?;
        let scale = memory.tensor(DType::Fp32, &[1])?;
        let is_static = self.scalings[2] == Scaling::Tensor;
        let out = if is_static { Operand::scaled(out.values, scale) } else { out };
        let bias =
            memory.tensor(DType::Fp32, &[groups, n][usize::from(grouping == Grouping::Dense)..])?;
        let mut gemm = Gemm::new(a, weights()?, out);
        if self.is_biased {
            gemm = if self.gate.is_some() { gemm.up_bias(bias) } else { gemm }.bias(bias);
        }
        if let Some(curve) = self.gate {
            gemm = gemm.gated(weights()?, curve.usual());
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
