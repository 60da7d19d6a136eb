//! Brings the experts' rows back to their tokens, and sums them.

use super::{
    nodes::{Call, Slots},
    plan::{Handle, Planner, Watch, check_apart},
};
use crate::{
    DType, Operand, Result, TensorView,
    device::Argument,
    error::require,
    ops::{Work, operand::Scaling, rules::Checked},
    runtime::arguments,
};

/// The arguments of a combine: `out[t] = Σ weights[t, j] × (the row of slot j) + shared[t]`, summed
/// in fp32 in slot order, one TP shard after another. A slot without a row adds nothing. On
/// several nodes each sums its own slots, and those sums are rounded to the rows' type and added.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Combine<'a> {
    rows: TensorView<'a>,
    weights: Option<TensorView<'a>>,
    handle: Handle<'a>,
    out: Operand<'a>,
    pub(crate) shared: Option<TensorView<'a>>,
    pub(crate) watch: Watch<'a>,
    /// In the fused layer `rows` is the whole area, to which the results have been sent.
    pub(crate) is_sent: bool,
    /// The dispatch that came last has taken the weights to the other nodes.
    pub(crate) is_requested: bool,
}

impl<'a> Combine<'a> {
    /// `rows` has the form of the dispatch's `out`, in 16 bits. Unless it is the exchange's
    /// [`area`](super::Exchange::area), it is first copied there. `weights` is `[tokens, top_k]`,
    /// fp32 or of the rows' type; without them each is 1. `out` is `[tokens, hidden]`, of the rows'
    /// type, or FP8 with one scale that it is divided by.
    pub fn new(
        rows: impl Into<TensorView<'a>>,
        weights: Option<TensorView<'a>>,
        handle: Handle<'a>,
        out: impl Into<Operand<'a>>,
    ) -> Self {
        let (rows, out) = (rows.into(), out.into());
        let (shared, watch) = (None, Watch::default());
        Self { rows, weights, handle, out, shared, watch, is_sent: false, is_requested: false }
    }

    /// `[tokens, hidden]`, added last. It may be `out`.
    pub fn shared(self, shared: impl Into<TensorView<'a>>) -> Self {
        Self { shared: Some(shared.into()), ..self }
    }

    /// As [`Dispatch::waited`](super::Dispatch::waited).
    pub fn waited(mut self, nanoseconds: impl Into<TensorView<'a>>) -> Self {
        self.watch.waited = Some(nanoseconds.into());
        self
    }

    /// As [`Dispatch::masked`](super::Dispatch::masked). The other weights are not renormalised.
    pub fn masked(mut self, ranks: impl Into<TensorView<'a>>) -> Self {
        self.watch.masked = Some(ranks.into());
        self
    }

    pub(crate) fn plan(&self, work: &mut Work, planner: &Planner) -> Result<()> {
        let (options, tokens) = (planner.options, self.out.values.extents()[1]);
        let mut rows = work.check("rows", self.rows)?.of_type(&[options.dtype])?;
        let mut area = rows;
        if !self.is_sent {
            area = Checked { name: "the exchange's area".into(), view: planner.area(true)? };
            let (names, shape) = planner.rows_shape_like(&rows);
            rows = rows.of_shape(names, &shape)?.with_aligned_rows()?;
        }
        let is_in_area = rows.address == area.address && rows.is_contiguous();
        if !is_in_area {
            rows.apart_from([area])?;
        }
        let by_token = |name, view, types: &[DType]| {
            work.check(name, view)?
                .of_type(types)?
                .of_shape(&["tokens", "hidden"], &[tokens, options.hidden])?
                .with_aligned_rows()
        };
        let out = by_token("out", self.out.values, &[options.dtype, work.target.fp8()])?;
        require!(
            tokens <= options.max_tokens,
            "out",
            "may have {} tokens, not {tokens}",
            options.max_tokens
        );
        let scale = self.out.output_scales(work, "out")?;
        require!(scale.scaling != Scaling::Block, "scales of out", "must be one element");
        let [places, runs] = planner.check_handle(work, self.handle, tokens)?;
        let mut inputs = Vec::from_iter([area, places, runs].into_iter().chain(scale.given));
        inputs.extend(Planner::check_stamp(work, self.handle)?);
        if let Some(weights) = self.weights {
            let weights = work.check("weights", weights)?.of_type(&[DType::Fp32, options.dtype])?;
            inputs.push(weights.of_shape(&["tokens", "top_k"], &[tokens, options.top_k])?);
        }
        let shared = self.shared.map(|it| by_token("shared", it, &[options.dtype])).transpose()?;
        let identity = |view: &Checked<'_>| (view.address, view.steps(), view.dtype());
        inputs.extend(shared.filter(|shared| identity(shared) != identity(&out)));
        check_apart(&[vec![out], planner.check_watch(work, self.watch)?].concat(), &inputs)?;

        let capacity = rows.extents()[1];
        let held = arguments![
            staged_runs: planner.runs(),
            area: planner.area,
            area_rows: options.area_rows(planner.ranks()),
            rows: (!is_in_area).then_some(rows.view),
            expert_pitch: if rows.shape().len() == 3 { capacity } else { 0 },
            capacity,
            runs: runs.view,
        ];
        let out = Argument::units_of(out.view, 1);
        let results = arguments![shared: self.shared, out, out_scale: scale];
        let watch = Watch { agreed: self.handle.stamp, ..self.watch };
        if let Some(call) = Call::new(planner, watch)? {
            let slots = Slots { places: places.view, weights: self.weights };
            call.combine(work, (!self.is_requested).then_some(slots), tokens, [&held, &results]);
            return Ok(());
        }
        let [wide, narrow] =
            [DType::Fp32, options.dtype].map(|dtype| self.weights.filter(|it| it.dtype() == dtype));
        let slots = arguments![places: places.view, weights: wide, narrow_weights: narrow];
        let arguments = arguments![tokens].into_iter().chain(held).chain(slots).chain(results);
        planner.launch(work, 1, &[], watch, arguments);
        Ok(())
    }
}
