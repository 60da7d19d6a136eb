//! Brings the rows back to their tokens, and adds them.

use std::ops::Range;

use super::{
    Handle,
    layout::Sizes,
    plan::{NodeMessages, Pass, Planner, VECTOR, own_rows},
};
use crate::{
    Result, TensorView,
    ep::plan::check_apart,
    error::require,
    ops::{Work, all_to_all::Sent},
    runtime::{Named, arguments},
    template::builtin,
};

/// The arguments of a high-throughput combine: each token gets the sum of its rows, without weights.
///
/// Sums are in fp32, and are rounded to the rows' type before they travel: a rank's sum of expanded
/// rows, and a node's sum. A token without rows gets zeros.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Combine<'a> {
    rows: TensorView<'a>,
    handle: Handle<'a>,
    out: TensorView<'a>,
    weights: Option<[TensorView<'a>; 2]>,
    biases: [Option<TensorView<'a>>; 2],
}

impl<'a> Combine<'a> {
    /// `rows` is `[rows, hidden]` in the order of the dispatch, and `out` is `[tokens, hidden]`.
    /// Both have the exchange's type, and `hidden` is a multiple of 8.
    pub fn new(
        rows: impl Into<TensorView<'a>>,
        handle: Handle<'a>,
        out: impl Into<TensorView<'a>>,
    ) -> Self {
        Self { rows: rows.into(), handle, out: out.into(), weights: None, biases: [None; 2] }
    }

    /// Adds up `weights` too, which have the form of the dispatch's, into fp32 `[tokens, top_k]`.
    pub fn weights(
        self,
        weights: impl Into<TensorView<'a>>,
        out: impl Into<TensorView<'a>>,
    ) -> Self {
        Self { weights: Some([weights.into(), out.into()]), ..self }
    }

    /// One or two `[tokens, hidden]` that each sum starts from.
    pub fn bias(self, first: impl Into<TensorView<'a>>, second: Option<TensorView<'a>>) -> Self {
        Self { biases: [Some(first.into()), second], ..self }
    }

    /// Gives the arguments that say what is read.
    fn check(&self, work: &Work, planner: &Planner, sizes: &Sizes<'_>) -> Result<[Named; 3]> {
        let rows = work.check("rows", self.rows)?.of_type(&[planner.dtype])?;
        let hidden = rows.of_rank(&["rows", "hidden"])?.extents()[2];
        require!(
            hidden > 0 && hidden.is_multiple_of(8),
            "rows",
            "must have a multiple of 8 columns, not {hidden}"
        );
        let by_token = |name, view| {
            let checked = work.check(name, view)?.of_type(&[planner.dtype])?;
            checked.of_shape(&["tokens", "hidden"], &[sizes.tokens, hidden])?.with_aligned_rows()
        };
        let mut inputs = vec![rows.with_aligned_rows()?, sizes.table, sizes.index];
        let mut outputs = vec![by_token("out", self.out)?];
        for bias in self.biases.into_iter().flatten() {
            inputs.push(by_token("bias", bias)?);
        }
        let mut weights = None;
        if let Some([given, written]) = self.weights {
            weights = Some(sizes.row_weights(work, "weights", given)?);
            inputs.extend(weights);
            outputs.push(sizes.token_weights(work, "out_weights", written)?);
        }
        check_apart(&outputs, &inputs)?;
        Ok(arguments![rows: self.rows, weights: weights.map(|it| it.view), index: sizes.index.view])
    }

    pub(super) fn plan(&self, work: &mut Work, planner: &Planner) -> Result<()> {
        let sizes = self.handle.check(work, planner, self.rows.extents()[1])?;
        let (read, top_k) = (self.check(work, planner, &sizes)?, sizes.top_k);
        let vectors = self.rows.extents()[2] * planner.dtype.size() / VECTOR;
        let filled = vectors * VECTOR + self.weights.map_or(0, |_| 4 * top_k);
        let message_bytes = filled.next_multiple_of(128);
        let box_bytes = planner.topology.node_size * message_bytes;
        let mut terms =
            vec![1, vectors as u64, sizes.is_expanded.into(), self.weights.is_some().into()];

        let results = |tokens: &Range<usize>| -> Result<[Named; 4]> {
            let own = |view: Option<_>| view.map(|view| own_rows(view, tokens)).transpose();
            Ok(arguments![
                out: own(Some(self.out))?,
                out_weights: own(self.weights.map(|[_, written]| written))?,
                first_bias: own(self.biases[0])?,
                second_bias: own(self.biases[1])?,
            ])
        };
        let within_node = |work: &mut Work, terms: &[u64], tokens, results: &[Named]| {
            let pass = Pass { tokens, vectors, message_bytes, box_bytes, blocks_per_sm: 4 };
            let (grid, rounds) = planner.rounds("rows", &sizes, &pass)?;
            let arguments = [&planner.signals(terms)[..], &rounds, &read, results];
            planner.launch(work, &builtin::THROUGHPUT_COMBINE, grid, &arguments);
            Ok(())
        };
        let Some(mut transport) = planner.transport.clone() else {
            return within_node(work, &terms, 0..sizes.bound, &results(&(0..sizes.tokens))?);
        };

        transport.agreed = sizes.table.view.into();
        terms.push(sizes.bound as u64);
        let sent_bytes = filled.next_multiple_of(VECTOR);
        let [outbox, inbox] = [transport.outboxes(), transport.inboxes()]
            .map(|boxes| NodeMessages::new(&transport, boxes, sent_bytes));
        let node_sums = arguments![
            out: outbox.field(0, planner.dtype.size()),
            out_weights: self.weights.map_or(None.into(), |_| outbox.field(vectors * VECTOR, 4)),
            first_bias: None,
            second_bias: None,
        ];
        for tokens in Planner::transfers(&transport, "rows", sizes.bound, sent_bytes)? {
            within_node(work, &terms, tokens.clone(), &node_sums)?;
            transport.all_to_all(work, &terms, tokens.len() * sent_bytes, Sent::OneEach);
            let (count, nodes) = (own_rows(self.out, &tokens)?.shape()[0], planner.topology.nodes);
            let own = arguments![nodes, tokens: count, top_k, vectors, inbox: inbox.field(0, 1)];
            let grid = planner.grid_for(count);
            planner.launch(work, &builtin::THROUGHPUT_SUM, grid, &[&results(&tokens)?, &own]);
        }
        Ok(())
    }
}
