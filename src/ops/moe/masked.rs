//! The experts' MLPs on rows that a dispatch has already grouped.

use super::{
    Mlp,
    mlp::{NAMES, Path},
    scatter,
    workspace::Arena,
};
use crate::{
    Error, Groups, Operand, Result, Stream, TensorView,
    error::require,
    ops::{MAX_EXTENT, Work, rules::HALVES},
};

impl<'a> Mlp<'a> {
    /// Puts routed experts on `stream`, for `x` and `out` of `[experts, rows, hidden]`. int32 `counts`
    /// `[experts]` says how many rows of each are in use; the others are not written.
    ///
    /// `x` is as for [`run`](Self::run), and `out` has 16 bits. `expected_rows` is an expert's usual
    /// count, which only guides the choice of tiles. The workspace is that for `rows` tokens.
    pub fn run_masked<'b>(
        &self,
        stream: &Stream,
        x: impl Into<Operand<'b>>,
        counts: impl Into<TensorView<'b>>,
        expected_rows: Option<usize>,
        out: impl Into<TensorView<'b>>,
        workspace: impl Into<TensorView<'b>>,
    ) -> Result<()> {
        let (x, counts, out, workspace) = (x.into(), counts.into(), out.into(), workspace.into());
        Work::run(stream, |work| self.plan_masked(work, x, (counts, expected_rows), out, workspace))
    }

    pub(crate) fn plan_masked(
        &self,
        work: &mut Work,
        x: Operand<'_>,
        (counts, expected_rows): (TensorView<'_>, Option<usize>),
        out: TensorView<'_>,
        workspace: TensorView<'_>,
    ) -> Result<()> {
        let ([experts, _, hidden], rows) = (self.first().values.extents(), x.values.extents()[1]);
        self.check(work, NAMES, &[experts], hidden)?;
        let by_row = |name, view| {
            work.check(name, view)?
                .of_shape(&["experts", "rows", "hidden"], &[experts, rows, hidden])
        };
        let mut used = vec![by_row("x", x.values)?, by_row("out", out)?.of_type(&HALVES)?];
        used.extend(x.input_scales(work, "x")?.given);
        used.push(work.check("counts", counts)?);
        require!(experts * rows <= MAX_EXTENT, "x", "may have 2^30 rows, not {experts} x {rows}");
        let mut arena = Arena::of(work, workspace, used)?;
        let flat = self.allocate_dense(&mut arena, experts * rows, 0)?;
        arena.check_room(format_args!("{rows} rows for each expert"))?;

        let in_batches = |flat: Operand<'a>| Operand {
            values: flat.values.in_batches(experts),
            scales: flat
                .scales
                .map(|it| if it.shape().len() == 2 { it.in_batches(experts) } else { it }),
            ..flat
        };
        let mut path: Path<'_> =
            Path { input: x, hidden: in_batches(flat.hidden), partials: None, ..flat };
        if self.dtype().is_fp8() && !x.values.dtype().is_fp8() {
            let all = x.values.flattened().ok_or_else(|| {
                Error::argument("x", "must have evenly spaced rows, to be quantised")
            })?;
            scatter::plan_quantize(work, all, flat.input)?;
            path.input = in_batches(flat.input);
        }
        self.plan(work, NAMES, path, out.into(), |gemm, _| {
            let gemm = gemm.grouped(Groups::Counts(counts));
            expected_rows.map_or(gemm, |rows| gemm.expected_rows(rows))
        })
    }
}
