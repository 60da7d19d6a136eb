//! Checks a GEMM's arguments and reduces them to what planning needs.

use super::{
    Gemm, Groups, Links,
    epilogue::Epilogue,
    main_loop::{Loop, WARP},
    shape::{Grouping, Shape},
};
use crate::{
    DType, Error, Result, TensorView,
    error::require,
    kernel,
    ops::{Operand, ROW_ALIGNMENT, Scaling, Work, operand::Matrix, rules::Checked},
};

#[derive(Debug)]
pub(super) struct Problem<'a> {
    pub shape: Shape,
    /// Rows of `a`, or of each of its matrices.
    pub m: usize,
    /// Expected, and a fraction where some groups will be empty.
    pub rows_per_group: f32,
    pub a: Matrix<'a>,
    pub b: Matrix<'a>,
    pub up: Option<Matrix<'a>>,
    pub out: Matrix<'a>,
    pub groups: Option<Checked<'a>>,
    pub biases: [Option<TensorView<'a>>; 2],
    pub epilogue: Epilogue,
    pub user_epilogue: Option<kernel::epilogue::Checked<'a>>,
    pub links: Links<'a>,
    /// The block scales of `a`, once it has been rounded to NVFP4.
    pub code_scales: Option<TensorView<'a>>,
}

impl Problem<'_> {
    /// Whether rows of the result start and end on 16-byte boundaries.
    pub fn out_is_aligned(&self) -> bool {
        let row_bytes = self.shape.n * self.shape.out.size();
        self.out.values.rows_are_aligned() && row_bytes.is_multiple_of(ROW_ALIGNMENT)
    }
}

impl<'a> Gemm<'a> {
    pub(super) fn check(&self, work: &Work, main_loop: Loop) -> Result<Problem<'a>> {
        let [a_name, b_name, up_name, out_name] = self.names;
        let (grouping, group_info) = match self.groups {
            None => (Grouping::Dense, None),
            Some(Groups::Ends(ends)) => (Grouping::Ends, Some(("ends", ends))),
            Some(Groups::RowIds(ids)) => (Grouping::RowIds, Some(("row_ids", ids))),
            Some(Groups::Counts(counts)) => (Grouping::Masked, Some(("counts", counts))),
        };
        // Where the shapes of a and out, and of b, start among three dimensions.
        let a_from = usize::from(grouping != Grouping::Masked);
        let b_from = usize::from(grouping == Grouping::Dense);
        let (a_names, b_names) = (&["groups", "M", "K"][a_from..], &["groups", "N", "K"][b_from..]);

        let b = work
            .check(b_name, self.b.values)?
            .of_type(&work.operand_types())?
            .of_rank(b_names)?
            .with_columns_in_eights()?;
        let ([groups, n, k], dtype) = (b.extents(), b.dtype());
        require!(
            self.biases[1].is_some() == (self.up.is_some() && self.biases[0].is_some()),
            "up_bias",
            "must be given if, and only if, `up` and `bias` are"
        );
        let bias_of = |name: &'static str, bias: Option<TensorView<'a>>| {
            bias.map(|bias| work.check_bias(Checked { name: name.into(), ..b }, bias)).transpose()
        };
        let biases = [bias_of(b_name, self.biases[0])?, bias_of(up_name, self.biases[1])?];
        if let [Some(bias), Some(up_bias)] = biases {
            require!(
                (bias.dtype(), bias.steps()[2]) == (up_bias.dtype(), up_bias.steps()[2]),
                up_bias.name,
                "must have the type and the last stride of the {}",
                bias.name
            );
        }
        let epilogue = self.activation.map(|it| Epilogue::new(it, self.up.is_some()));
        let (epilogue, links) = (epilogue.transpose()?.unwrap_or_default(), self.links);
        let a_rows = self.a.values.extents()[1];
        let m = links.sources.map_or(a_rows, |sources| sources.extents()[2]);
        let input = |name, operand: &Operand<'a>, names, shape: &[usize]| {
            work.check(name, operand.values)?
                .of_type(&[dtype])?
                .of_rank(names)?
                .of_shape(names, shape)
        };
        let weights =
            |name, it: &Operand<'a>| it.weights(work, input(name, it, b_names, b.shape())?);
        let a =
            self.a.rows(work, input(a_name, &self.a, a_names, &[groups, a_rows, k][a_from..])?)?;
        let (b, format) = weights(b_name, &self.b)?;
        let up = self.up.as_ref().map(|up| weights(up_name, up)).transpose()?;
        require!(
            up.is_none_or(|(_, its_format)| its_format == format),
            up_name,
            "must be scaled in the same way as {b_name}"
        );
        let up = up.map(|(up, _)| up);

        let group_info = group_info.map(|(name, view)| {
            let (dimension, length) =
                if grouping == Grouping::RowIds { ("M", m) } else { ("groups", groups) };
            let length = links.group_ids.map_or(length, |ids| ids.extents()[2]);
            work.check(name, view)?.of_type(&[DType::Int32])?.of_shape(&[dimension], &[length])
        });
        let group_info = group_info.transpose()?;

        let inputs = [
            a.tensors(),
            b.tensors(),
            up.as_ref().map_or([None; 2], Matrix::tensors),
            biases.each_ref().map(Option::as_ref),
            [group_info.as_ref(), None],
        ];
        let inputs = inputs.as_flattened().iter().flatten().copied();
        let values = work
            .check(out_name, self.out.values)?
            .of_type(&work.result_types())?
            .of_shape(&["groups", "M", "N"][a_from..], &[groups, m, n][a_from..])?
            .with_contiguous_rows()?
            .writable()?
            .apart_from(inputs.clone())?;
        let out = Matrix { values, scales: self.out.output_scales(work, out_name)? };
        if let Some(scales) = out.scales.given {
            let is_written = out.scales.scaling == Scaling::Block;
            scales.apart_from(inputs.filter(|_| is_written).chain([&values]))?;
        }
        let is_plain = out.scales.given.is_none() && biases[0].is_none() && self.epilogue.is_none();
        require!(
            k > 0 || is_plain,
            a_name,
            "must have K above 0 for a bias, an epilogue or an FP8 result"
        );
        let place = (work.device(), work.target);
        let user_epilogue = self.epilogue.map(|it| it.check(place, [groups, m, n], up.is_some()));
        let user_epilogue = user_epilogue.transpose()?;

        let capacity =
            if grouping == Grouping::Masked { m as f32 } else { m as f32 / groups.max(1) as f32 };
        let hint = self.expected_rows.filter(|_| grouping != Grouping::Dense);
        let shape = Shape {
            target: work.target,
            main_loop,
            n,
            k,
            groups,
            grouping,
            dtype,
            out: values.dtype(),
            // One scale for all of `a` is a scale for each row, with stride 0.
            a_scaling: if a.scales.scaling == Scaling::Tensor {
                Scaling::Row
            } else {
                a.scales.scaling
            },
            a_scale: a.scales.dtype(),
            format,
            out_scaling: out.scales.scaling,
            epilogue: epilogue.compiled(),
            biased: biases[0].is_some(),
            loads_in_epilogue: self.epilogue.is_some_and(|it| it.has_matrices()),
            has_user_epilogue: self.epilogue.is_some(),
            is_gathered: links.sources.is_some(),
            is_batch_invariant: work.is_batch_invariant,
            has_partials: links.partials.is_some()
                && grouping == Grouping::Dense
                && !work.is_batch_invariant
                && main_loop.splits_through_memory(),
            role: self.role,
        };
        if let Some(packing) = format.packing().filter(|_| !shape.has_instruction()) {
            let lack = match packing.suits_scaled_mma {
                _ if format.is_for_tcgen05() => "sm_100a or sm_103 with the tcgen05 loop",
                true => {
                    "gfx950, sm_120, or sm_100a or sm_103 with the tcgen05 loop, unless it is packed as mxfp4_fp8 on sm_90a"
                }
                false => "sm_90a with its WGMMA loop",
            };
            let (title, narrow) = (packing.title, if format.takes_fp4() { "FP4" } else { "FP8" });
            let rule =
                format!("is {title} for {narrow} activations, which needs {lack}; use bf16 ones");
            return Err(Error::argument(b_name, rule));
        }
        let is_padded = shape.needs_scaled_mma() && format.is_padded_on(work.target);
        for matrix in [Some(&b), up.as_ref()].into_iter().flatten().filter(|_| is_padded) {
            require!(
                matrix.values.address.is_multiple_of(32),
                matrix.values.name,
                "must start at a multiple of 32 bytes, for the copy engine to pad its codes"
            );
        }
        let rows_per_group = hint.map_or(capacity, |rows| capacity.min(rows));
        let in_rows = [
            Some(&a),
            Some(&b).filter(|_| !format.is_packed()),
            up.as_ref().filter(|_| !format.is_packed()),
        ];
        let is_taken = |it: &Matrix<'_>| {
            let pitch = it.values.steps()[1].saturating_mul(dtype.size());
            it.values.extents()[1] <= 1 || main_loop.takes_pitch(&shape, pitch)
        };
        let main_loop = if in_rows.into_iter().flatten().all(is_taken) { main_loop } else { WARP };
        let (shape, biases, groups) =
            (Shape { main_loop, ..shape }.settled(), self.biases, group_info);
        Ok(Problem {
            shape,
            m,
            rows_per_group,
            a,
            b,
            up,
            out,
            groups,
            biases,
            epilogue,
            user_epilogue,
            links,
            code_scales: None,
        })
    }
}
