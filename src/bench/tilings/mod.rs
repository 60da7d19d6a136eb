//! Times many tilings of random GEMMs. The cost model is fitted to this, and judged by it.

pub(crate) mod draw;
pub(crate) mod fit;

use fastrand::Rng;
use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use self::draw::{Family, MAX_TOKENS};
use super::time_graphs_in;
use crate::{
    DType, Gemm, Groups, Operand, Result, Stream,
    check::{
        Outcome, ensure,
        gemm_inputs::{Inputs, Layout, Operands},
        host::Host,
        placed::{Placed, Placement},
    },
    device::Rows,
    ops::{
        SCALE_BLOCK, Work,
        gemm::{
            Links, plan,
            shape::{Grouping, Shape},
            tiling::Tiling,
        },
    },
    runtime::Step,
};

/// A graph's calls read so many different weights, several times what the L2 cache holds.
const ROTATED_BYTES: f32 = 200e6;
const MAX_CALLS: usize = 32;

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Timing {
    pub shape: String,
    pub rows_per_group: f32,
    pub tiling: String,
    pub microseconds: f64,
}

/// The planner's tiling, and `others`: most are the best of the model, and the rest are drawn from
/// those that follow, in case it is wrong.
pub(crate) fn tilings_of(
    shape: &Shape,
    rows: f32,
    sms: usize,
    others: usize,
    rng: &mut Rng,
) -> Vec<Tiling> {
    let ranked = plan::ranked(shape, rows, sms);
    let (best, rest) = ranked.split_at(ranked.len().min(others * 3 / 4));
    let drawn = rng.choose_multiple(rest.iter().take(2 * others), others / 4);
    let all = [plan::choose(shape, rows, sms).tiling]
        .into_iter()
        .chain(best.iter().chain(drawn).copied());
    IndexSet::<_>::from_iter(all).into_iter().collect()
}

/// One call's rows, as a layer's sort would leave them.
struct Routed {
    ends: Placed,
    group_ids: Placed,
    sources: Placed,
    /// The group and the token of each row.
    rows: Vec<(usize, usize)>,
}

impl Routed {
    fn draw(stream: &Stream, rng: &mut Rng, family: &Family, tokens: usize) -> Result<Self> {
        let mut experts = Vec::from_iter(0..family.shape.groups);
        let mut rows = Vec::new();
        for token in 0..tokens {
            for slot in 0..family.top_k {
                experts.swap(slot, rng.usize(slot..family.shape.groups));
                rows.push((experts[slot], token));
            }
        }
        rows.sort_unstable();
        let (mut ends, mut ids) = (Vec::new(), Vec::new());
        for group in rows.chunk_by(|a, b| a.0 == b.0) {
            ends.push(ends.last().unwrap_or(&0) + group.len());
            ids.push(group[0].0);
        }
        let place = |values: &[usize]| {
            let host = Host::new(DType::Int32, &[values.len()], values.iter().map(|&it| it as f64));
            Placed::new(stream, &host, Placement::Dense)
        };
        let sources = place(&Vec::from_iter(rows.iter().map(|row| row.1)))?;
        Ok(Self { ends: place(&ends)?, group_ids: place(&ids)?, sources, rows })
    }
}

/// A family's tensors, for its largest batch. A dense GEMM takes one of the groups for each call.
pub(crate) struct Fixture<'a> {
    family: &'a Family,
    inputs: Inputs,
    operands: Operands,
    counters: Placed,
}

impl<'a> Fixture<'a> {
    pub fn new(stream: &Stream, rng: &mut Rng, family: &'a Family) -> Result<Self> {
        let groups = family.shape.groups.max(Self::calls(family, 1));
        let stored = Shape { groups, grouping: Grouping::Ends, ..family.shape };
        let layout = Layout::new(Grouping::Ends, &[MAX_TOKENS * family.top_k], 0);
        let inputs = Inputs::random(rng, &stored, &layout);
        // Only the scales of rows that are not gathered are column-major.
        let mut is_next = !stored.is_gathered;
        let column_major = || std::mem::take(&mut is_next);
        let operands =
            Operands::new(stream, &stored, &inputs, &layout, [Placement::Dense; 2], column_major)?;
        let counters = Placed::poisoned(stream, DType::Int32, &[MAX_CALLS], Placement::Dense)?;
        Ok(Self { family, inputs, operands, counters })
    }

    fn calls(Family { shape, top_k, .. }: &Family, tokens: usize) -> usize {
        let matrix = shape.matrices() * shape.n * shape.k * shape.dtype.size();
        let read = (matrix * shape.groups.min(tokens * top_k)) as f32 * shape.weight_ratio();
        ((ROTATED_BYTES / read).ceil() as usize).clamp(2, MAX_CALLS)
    }

    fn gemm<'b>(
        &'b self,
        tokens: usize,
        call: usize,
        routed: Option<&'b Routed>,
    ) -> Result<Gemm<'b>> {
        let Family { shape, top_k, .. } = self.family;
        let first = |operand: Operand<'b>, rows: usize| -> Result<_> {
            let scales = operand.scales.map(|it| it.slice(0, 0..rows)).transpose()?;
            Ok(Operand { values: operand.values.slice(0, 0..rows)?, scales, ..operand })
        };
        let a =
            first(self.operands.a.operand(), tokens * if shape.is_gathered { 1 } else { *top_k })?;
        let operands = [a, first(self.operands.out.operand(), tokens * top_k)?];
        let Some(routed) = routed else {
            let one =
                |view: crate::TensorView<'b>| view.select(call).expect("each call has a matrix");
            return Ok(self.operands.ungrouped(0, operands, |b| Operand {
                values: one(b.values),
                scales: b.scales.map(one),
                packed: b.packed.map(|(format, memory)| (format, one(memory))),
                ..b
            }));
        };
        let links = Links {
            partials: None,
            quantized: None,
            tile_counter: Some(self.counters.view().slice(0, call..call + 1)?),
            sources: shape.is_gathered.then(|| routed.sources.view()),
            group_ids: Some(routed.group_ids.view()),
            groups_are_ready: !shape.is_gathered,
        };
        let gemm =
            self.operands.ungrouped(0, operands, |b| b).grouped(Groups::Ends(routed.ends.view()));
        Ok(gemm.in_layer(shape.role, self.family.rows_per_group(tokens), links))
    }

    /// Each tiling's result is sampled before it is timed.
    pub fn time(
        &self,
        stream: &Stream,
        rng: &mut Rng,
        tokens: usize,
        tilings: &[Tiling],
    ) -> Outcome<Vec<Timing>> {
        let (family, out) = (self.family, &self.operands.out);
        let (shape, calls) = (&family.shape, Self::calls(family, tokens));
        let routings = (0..calls).filter(|_| shape.grouping == Grouping::Ends);
        let routings = routings
            .map(|_| Routed::draw(stream, rng, family, tokens))
            .collect::<Result<Vec<_>>>()?;
        let rows = tokens * family.top_k;
        let samples = [rng.usize(..rows), rows - 1].map(|row| {
            let (group, token) = routings.last().map_or((calls - 1, row), |it| it.rows[row]);
            let values = self.inputs.a.row(0, if shape.is_gathered { token } else { row });
            let columns = [rng.usize(..shape.n), shape.n - 1];
            (
                row,
                columns
                    .map(|it| (it, self.inputs.expected(&values, &self.inputs.channel(group, it)))),
            )
        });

        let mut graphs = Vec::new();
        for &tiling in tilings {
            let routings = &routings;
            let graph = stream.capture(move || {
                if !routings.is_empty() {
                    let counters = Rows::one(self.counters.view().address, 4 * MAX_CALLS);
                    Work::run_once(stream, |work| {
                        work.steps.push(Step::Zero(counters));
                        Ok(())
                    })?;
                }
                (0..calls).try_for_each(|call| {
                    self.gemm(tokens, call, routings.get(call))?.tiled(Some(tiling)).run(stream)
                })
            })?;
            out.values.poison_again(stream)?;
            graph.replay(stream)?;
            for (row, columns) in &samples {
                for (column, expected) in columns {
                    let scale = out.read_scale(stream, *row, column / SCALE_BLOCK)?;
                    let got = out.values.read_at(stream, *row, *column)? * scale;
                    ensure!(
                        expected.saturated(shape.out, scale).admits(got, shape.out, scale),
                        "{shape} {tiling}, {rows} rows: [{row}, {column}] is {got}, not {}",
                        expected.value
                    );
                }
            }
            graphs.push(graph);
        }
        let timing = |(tiling, microseconds): (&Tiling, f64)| Timing {
            shape: shape.to_string(),
            rows_per_group: family.rows_per_group(tokens),
            tiling: tiling.to_string(),
            microseconds,
        };
        Ok(tilings.iter().zip(time_graphs_in(3, stream, &graphs, calls)?).map(timing).collect())
    }
}
