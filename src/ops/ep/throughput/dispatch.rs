//! Brings each token to the ranks of its experts.

use std::ops::Range;

use super::{
    Handle,
    layout::Sizes,
    plan::{NodeMessages, Pass, Planner, VECTOR, own_rows},
};
use crate::{
    DType, Operand, Result, TensorView,
    device::Argument,
    ep::plan::check_apart,
    error::require,
    ops::{Work, all_to_all::Sent, rules::Name},
    runtime::{Named, arguments},
    template::builtin,
};

/// The arguments of a high-throughput dispatch. It moves bytes, and casts nothing.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Dispatch<'a> {
    x: Operand<'a>,
    handle: Handle<'a>,
    out: Operand<'a>,
    ids: Option<TensorView<'a>>,
    weights: Option<[TensorView<'a>; 2]>,
}

impl<'a> Dispatch<'a> {
    /// `x` is `[tokens, hidden]` of any type, in rows of a multiple of 16 bytes. Its scales, if it
    /// has any, are fp32 or int32 `[tokens, any]`. `out` is like it, with room for the layout's
    /// rows; with less the group fails. The other rows are left as they are.
    pub fn new(x: impl Into<Operand<'a>>, handle: Handle<'a>, out: impl Into<Operand<'a>>) -> Self {
        Self { x: x.into(), handle, out: out.into(), ids: None, weights: None }
    }

    /// int32 or int64 `[rows, top_k]`, which gets each slot's expert among this rank's, or -1. Rows
    /// past the layout's get -1 too. Expanded rows have no ids.
    pub fn ids(self, out: impl Into<TensorView<'a>>) -> Self {
        Self { ids: Some(out.into()), ..self }
    }

    /// Sends fp32 `[tokens, top_k]` along. `out` is `[rows, top_k]`, with 0 where the id is -1, or
    /// `[rows]` if they are expanded.
    pub fn weights(
        self,
        weights: impl Into<TensorView<'a>>,
        out: impl Into<TensorView<'a>>,
    ) -> Self {
        Self { weights: Some([weights.into(), out.into()]), ..self }
    }

    /// Gives the arguments that say what is written.
    fn check(&self, work: &Work, sizes: &Sizes<'_>) -> Result<[Named; 6]> {
        let (Sizes { tokens, capacity, top_k, .. }, hidden) = (*sizes, self.x.values.extents()[2]);
        let x =
            work.check("x", self.x.values)?.of_shape(&["tokens", "hidden"], &[tokens, hidden])?;
        let bytes = hidden * x.dtype().size();
        require!(
            bytes > 0 && bytes.is_multiple_of(VECTOR),
            "x",
            "must have rows of a multiple of {VECTOR} bytes, not {bytes}"
        );
        let out = work.check("out", self.out.values)?.of_type(&[x.dtype()])?;
        let out = out.of_shape(&["rows", "hidden"], &[capacity, hidden])?.with_aligned_rows()?;
        let mut inputs = vec![x.with_aligned_rows()?, sizes.places, sizes.table];
        let mut outputs = vec![out, sizes.index];
        require!(
            self.x.scales.is_some() == self.out.scales.is_some(),
            "out",
            "must have scales exactly if x has"
        );
        if let Some((scales, written)) = self.x.scales.zip(self.out.scales) {
            let words = scales.extents()[2];
            let scales =
                work.check(Name::ScalesOf("x"), scales)?.of_type(&[DType::Fp32, DType::Int32])?;
            inputs.push(scales.of_shape(&["tokens", "scales"], &[tokens, words])?);
            let written = work.check(Name::ScalesOf("out"), written)?.of_type(&[scales.dtype()])?;
            outputs.push(written.of_shape(&["rows", "scales"], &[capacity, words])?);
        }
        if let Some(ids) = self.ids {
            require!(!sizes.is_expanded, "ids", "are not written for expanded rows");
            let ids = work.check("ids", ids)?.of_type(&[DType::Int32, DType::Int64])?;
            outputs.push(ids.of_shape(&["rows", "top_k"], &[capacity, top_k])?);
        }
        let mut out_weights = None;
        if let Some([weights, written]) = self.weights {
            inputs.push(sizes.token_weights(work, "weights", weights)?);
            out_weights = Some(sizes.row_weights(work, "out_weights", written)?);
            outputs.extend(out_weights);
        }
        check_apart(&outputs, &inputs)?;
        Ok(arguments![
            out: Argument::units_of(out.view, 1),
            out_scales: self.out.scales,
            out_ids: self.ids.map_or(None.into(), |ids| Argument::units_of(ids, 4)),
            ids_are_wide: self.ids.is_some_and(|ids| ids.dtype() == DType::Int64),
            out_weights: out_weights.map(|it| it.view),
            index: sizes.index.view,
        ])
    }

    pub(super) fn plan(&self, work: &mut Work, planner: &Planner) -> Result<()> {
        /// Of a `Slot` in dispatch.cu.
        const SLOT_BYTES: usize = 16;
        let sizes = self.handle.check(work, planner, self.out.values.extents()[1])?;
        let (results, top_k) = (self.check(work, &sizes)?, sizes.top_k);
        let (x, scale_words) = (self.x.values, self.x.scales.map_or(0, |it| it.extents()[2]));
        let vectors = x.extents()[2] * x.dtype().size() / VECTOR;
        let places_at = vectors * VECTOR + 4 * scale_words;
        let message_bytes = places_at.next_multiple_of(128);
        let box_bytes =
            message_bytes + (planner.topology.node_size * top_k * SLOT_BYTES).next_multiple_of(128);
        let scale_type = self.x.scales.map_or(0, |it| 1 + it.dtype() as usize);
        let flags = [sizes.is_expanded, self.weights.is_some()].map(usize::from);
        let form = [0, x.dtype() as usize, vectors, scale_type, scale_words, flags[0], flags[1]];
        let mut terms = Vec::from(form.map(|it| it as u64));

        let brought = |tokens: &Range<usize>| -> Result<[Named; 5]> {
            let own = |view| own_rows(view, tokens);
            Ok(arguments![
                x: Argument::units_of(own(x)?, 1),
                x_scales: self.x.scales.map(own).transpose()?,
                scale_words,
                places: own(sizes.places.view)?,
                weights: self.weights.map(|[weights, _]| own(weights)).transpose()?,
            ])
        };
        let within_node = |work: &mut Work, terms: &[u64], tokens, brought: &[Named]| {
            let pass = Pass { tokens, vectors, message_bytes, box_bytes, blocks_per_sm: 2 };
            let (grid, rounds) = planner.rounds("x", &sizes, &pass)?;
            let arguments = [&planner.signals(terms)[..], &rounds, brought, &results];
            planner.launch(work, &builtin::THROUGHPUT_DISPATCH, grid, &arguments);
            Ok(())
        };
        let Some(mut transport) = planner.transport.clone() else {
            return within_node(work, &terms, 0..sizes.bound, &brought(&(0..sizes.tokens))?);
        };

        // Every node gets every token: a message has its full size anyway.
        transport.agreed = sizes.table.view.into();
        terms.push(sizes.bound as u64);
        let sent_bytes = (places_at + 16 * top_k).next_multiple_of(VECTOR);
        let [outbox, inbox] = [transport.outboxes(), transport.inboxes()]
            .map(|boxes| NodeMessages::new(&transport, boxes, sent_bytes));
        let arrived = arguments![
            x: inbox.field(0, 1),
            x_scales: inbox.field(vectors * VECTOR, 4),
            scale_words,
            places: inbox.field(places_at, 4),
            weights: self.weights.map_or(None.into(), |_| inbox.field(places_at + 12 * top_k, 4)),
        ];
        for tokens in Planner::transfers(&transport, "x", sizes.bound, sent_bytes)? {
            let count = own_rows(x, &tokens)?.shape()[0];
            let own = arguments![tokens: count, top_k, vectors, outbox: outbox.field(0, 1)];
            let grid = planner.grid_for(count);
            planner.launch(work, &builtin::THROUGHPUT_PACK, grid, &[&brought(&tokens)?, &own]);
            transport.all_to_all(work, &terms, tokens.len() * sent_bytes, Sent::FirstToAll);
            within_node(work, &terms, tokens, &arrived)?;
        }
        Ok(())
    }
}
