//! Brings tokens to the rows of their experts.

use super::{
    nodes::{Call, Slots},
    plan::{Handle, Planner, Watch, check_apart},
};
use crate::{
    DType, Operand, Result, TensorView,
    device::{Argument, RawView},
    error::require,
    ops::{
        SCALE_BLOCK, Work,
        operand::Scaling,
        rules::{IDS, Name},
    },
    runtime::arguments,
};

/// As in send.cuh.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cast {
    Copy,
    ExactScales,
    PowersOfTwo,
    GivenScale,
}

/// The arguments of a dispatch.
///
/// Rows are in order of expert, then of the rank that sent them, then of token. An expert that a
/// token names twice gets one row, which the combine adds with both weights.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Dispatch<'a> {
    x: Operand<'a>,
    ids: TensorView<'a>,
    out: Operand<'a>,
    counts: TensorView<'a>,
    handle: Handle<'a>,
    rounds_scales: bool,
    pub(crate) expert_map: Option<TensorView<'a>>,
    pub(crate) invalid_ids: Option<TensorView<'a>>,
    sources: Option<TensorView<'a>>,
    received: Option<TensorView<'a>>,
    /// int32 `[local experts]`, which gains each expert's slots.
    pub(crate) slot_counts: Option<TensorView<'a>>,
    /// int32 `[capacity]`, where the fused layer keeps each row's origin.
    pub(crate) origins: Option<TensorView<'a>>,
    /// int32 `[2]`, the counters that a layer's GEMMs need cleared.
    pub(crate) tile_counters: Option<TensorView<'a>>,
    /// Those of the combine that comes next, which has checked them. They go to other nodes now.
    pub(crate) weights: Option<TensorView<'a>>,
    pub(crate) watch: Watch<'a>,
}

impl<'a> Dispatch<'a> {
    /// Sends `x` `[tokens, hidden]` to the experts of `ids`, int32, int64 or uint32 `[tokens, top_k]`, where
    /// -1 is an unused slot. The shape of `out` chooses the form, and int32 `counts`
    /// `[local experts]` is then what a grouped [`Gemm`](crate::Gemm) takes:
    ///
    /// | `out` | `counts` |
    /// |---|---|
    /// | `[local experts, ranks × max_tokens, hidden]` | each expert's rows |
    /// | `[capacity, hidden]` | where each expert's rows end |
    ///
    /// The first form may be made for a lower `max_tokens` than the exchange's, if no rank brings more.
    /// If `out` is FP8 and `x` is not, tokens are cast before they travel. The scales of `out` are
    /// fp32 for each 1x128 block, int32 with the exponents of four such, or one that is given. A
    /// given one must be the same on all ranks, or the group fails. The single scale of FP8 tokens must equal it.
    pub fn new(
        x: impl Into<Operand<'a>>,
        ids: impl Into<TensorView<'a>>,
        out: impl Into<Operand<'a>>,
        counts: impl Into<TensorView<'a>>,
        handle: Handle<'a>,
    ) -> Self {
        Self {
            x: x.into(),
            ids: ids.into(),
            out: out.into(),
            counts: counts.into(),
            handle,
            rounds_scales: false,
            expert_map: None,
            invalid_ids: None,
            sources: None,
            received: None,
            slot_counts: None,
            origins: None,
            tile_counters: None,
            weights: None,
            watch: Watch::default(),
        }
    }

    /// Rounds the scales of a cast up to powers of two. Packed exponents imply it.
    pub fn round_scales(self) -> Self {
        Self { rounds_scales: true, ..self }
    }

    /// int32 `[any]`: the expert that serves each id, or -1 for none.
    pub fn expert_map(self, map: impl Into<TensorView<'a>>) -> Self {
        Self { expert_map: Some(map.into()), ..self }
    }

    /// One int32, which gains the number of ids other than -1 that name no expert.
    pub fn invalid_ids(self, counter: impl Into<TensorView<'a>>) -> Self {
        Self { invalid_ids: Some(counter.into()), ..self }
    }

    /// int32, with an entry for each row of `out`: its token's index on the rank that sent it.
    pub fn sources(self, sources: impl Into<TensorView<'a>>) -> Self {
        Self { sources: Some(sources.into()), ..self }
    }

    /// int32 `[local experts]`, which gains each expert's rows.
    pub fn received(self, rows: impl Into<TensorView<'a>>) -> Self {
        Self { received: Some(rows.into()), ..self }
    }

    /// int64 `[ranks]`, which gains the nanoseconds spent waiting for each rank of this node.
    pub fn waited(mut self, nanoseconds: impl Into<TensorView<'a>>) -> Self {
        self.watch.waited = Some(nanoseconds.into());
        self
    }

    /// int32 `[ranks]`. A rank whose entry is not zero is left out, and one that misses the
    /// deadline gets a 1 there instead of failing the group. The ranks must be on one node.
    pub fn masked(mut self, ranks: impl Into<TensorView<'a>>) -> Self {
        self.watch.masked = Some(ranks.into());
        self
    }

    pub(super) fn tokens(&self) -> usize {
        self.x.values.extents()[1]
    }

    pub(super) fn is_fp8(&self) -> bool {
        self.out.values.dtype().is_fp8()
    }

    pub(crate) fn plan(&self, work: &mut Work, planner: &Planner) -> Result<()> {
        let (options, tokens, fp8) = (planner.options, self.tokens(), work.target.fp8());
        if self.origins.is_none() {
            planner.require_stages()?;
        }
        let x = work
            .check("x", self.x.values)?
            .of_type(&[options.dtype, fp8])?
            .of_shape(&["tokens", "hidden"], &[tokens, options.hidden])?
            .with_aligned_rows()?;
        let x_scales = self.x.input_scales(work, "x")?;
        x_scales.given.map(|scales| scales.of_type(&[DType::Fp32])).transpose()?;
        let ids = work
            .check("ids", self.ids)?
            .of_type(&IDS)?
            .of_shape(&["tokens", "top_k"], &[tokens, options.top_k])?;
        let (names, shape) = planner.rows_shape_like(&self.out.values);
        let out = work.check("out", self.out.values)?.of_type(&[x.dtype(), fp8])?;
        let (out, lead) =
            (out.of_shape(names, &shape)?.with_aligned_rows()?, &shape[..shape.len() - 1]);

        let limit = lead[lead.len() - 1] / planner.ranks();
        require!(
            lead.len() == 1 || tokens <= limit,
            "x",
            "may have the {limit} tokens that out is made for, not {tokens}"
        );

        let int32 = |name: Name, view| work.check(name, view)?.of_type(&[DType::Int32]);
        let by_expert = |name: &'static str, view| {
            int32(name.into(), view)?.of_shape(&["local experts"], &[planner.local_experts()])
        };
        let packed = self
            .out
            .scales
            .filter(|it| it.dtype() == DType::Int32 && !x.dtype().is_fp8() && out.dtype().is_fp8());
        let mut outputs = vec![out, by_expert("counts", self.counts)?];
        outputs.extend(planner.check_handle(work, self.handle, tokens)?);
        let [places, runs] = [outputs[2].view, outputs[3].view];
        outputs.extend(Planner::check_stamp(work, self.handle)?);
        outputs.extend(planner.check_watch(work, self.watch)?);
        for counts in [self.received, self.slot_counts].into_iter().flatten() {
            outputs.push(by_expert("received", counts)?);
        }
        if let Some(sources) = self.sources {
            outputs.push(int32("sources".into(), sources)?.of_shape(&names[..lead.len()], lead)?);
        }
        if let Some(counter) = self.invalid_ids {
            outputs.push(int32("invalid_ids".into(), counter)?.of_one_element()?);
        }
        let mut inputs = Vec::from_iter([x, ids].into_iter().chain(x_scales.given));
        if let Some(map) = self.expert_map {
            inputs.push(int32("expert_map".into(), map)?.of_rank(&["ids"])?);
        }

        let (cast, read, written) = if let Some(packed) = packed {
            let words = [lead, &[options.hidden.div_ceil(4 * SCALE_BLOCK)]].concat();
            let names = [&names[..lead.len()], &["ceil(hidden/512)"]].concat();
            outputs.push(int32(Name::ScalesOf("out"), packed)?.of_shape(&names, &words)?);
            (Cast::PowersOfTwo, None.into(), None)
        } else {
            let scales = self.out.output_scales(work, "out")?;
            let is_given = scales.scaling == Scaling::Tensor;
            let written = scales.given.filter(|_| !is_given);
            outputs.extend(written);
            let (cast, read): (Cast, Argument) = match (x.dtype() == out.dtype(), is_given) {
                (true, false) => (Cast::Copy, x_scales.into()),
                (true, true) => {
                    require!(
                        x_scales.scaling == Scaling::Tensor,
                        "scales of x",
                        "must be one element, as that of out is"
                    );
                    (Cast::Copy, None.into())
                }
                (false, true) => (Cast::GivenScale, scales.into()),
                (false, false) if self.rounds_scales => (Cast::PowersOfTwo, None.into()),
                (false, false) => (Cast::ExactScales, None.into()),
            };
            (cast, read, written.map(|it| it.view))
        };
        check_apart(&outputs, &inputs)?;

        let has_gaps = lead.len() == 2;
        let terms = [
            out.dtype() as u64,
            has_gaps.into(),
            packed.is_some().into(),
            written.is_some().into(),
            lead[lead.len() - 1] as u64,
            self.origins.is_some().into(),
            (self.rounds_scales && written.is_some()).into(),
        ];
        // Rows that travel without scales are read by the receiver's.
        let single_scale = self.out.scales.filter(|_| packed.is_none() && written.is_none());
        let watch = Watch { agreed: single_scale, ..self.watch };
        let sent = arguments![
            x: Argument::units_of(x.view, 1),
            x_scales: read,
            cast: cast as usize,
            vectors: options.hidden * out.dtype().size() / 16,
            ids: Argument::units_of(ids.view, 4),
            ids_are_wide: ids.dtype() == DType::Int64,
            expert_map: self.expert_map,
            known_ids: self.expert_map.map_or(options.experts, |map| map.extents()[2]),
            invalid_ids: self.invalid_ids,
            places,
            tile_counters: self.tile_counters,
        ];
        let results = arguments![
            out: Argument::units_of(out.view, 1),
            out_scales: written,
            packed_scales: packed,
            sources: self.sources,
            counts: self.counts,
            runs,
            received: self.received,
            slot_counts: self.slot_counts,
            origins: self.origins,
            has_gaps,
            capacity: lead[lead.len() - 1],
            stamp: self.handle.stamp,
        ];
        if let Some(call) = Call::new(planner, watch)? {
            let slots = Slots { places, weights: self.weights };
            call.dispatch(work, &terms, (slots, out.dtype()), [&sent, &results]);
            return Ok(());
        }
        let ([_, staged_lengths, staged_places, staged_messages], max_tokens) =
            (planner.staging(), options.max_tokens);
        let staging =
            arguments![tokens, max_tokens, staged_lengths, staged_places, staged_messages];
        planner.launch(work, 0, &terms, watch, staging.into_iter().chain(sent).chain(results));
        Ok(())
    }
}

/// A launch that only tells the other ranks that this one has too many tokens.
pub(crate) fn plan_refusal(work: &mut Work, planner: &Planner, is_fp8: bool) -> Result<()> {
    use crate::template::{ArgumentType, builtin::EP_DISPATCH};
    if let Some(call) = Call::new(planner, Watch::default())? {
        call.refuse(work, is_fp8);
        return Ok(());
    }
    let blank = |declared: &ArgumentType| match declared {
        ArgumentType::Int32 => Argument::Int32(0),
        ArgumentType::Symmetric => planner.staging()[0],
        _ => Argument::View(RawView::default()),
    };
    let declared =
        EP_DISPATCH.header.arguments.iter().skip_while(|(name, _)| *name != "max_tokens");
    let arguments = arguments![tokens: 1]
        .into_iter()
        .chain(declared.map(|(name, kind)| (name.as_str(), blank(kind))));
    planner.launch(work, 0, &[], Watch::default(), arguments);
    Ok(())
}
