//! The high-throughput exchange, against a reference that knows only what its rows must be.

use fastrand::Rng;

use crate::{
    DType::{self, Bf16, Fp16, Fp32, Int32, Int64},
    Device, Error, Group, Operand, Result, Stream,
    check::{
        Case, Machine, Outcome, ensure,
        host::Host,
        placed::{Placed, Placement},
        ranks::{self, describe, on_nodes},
        stages::wild_ids,
    },
    ep::throughput::{Combine, Dispatch, Exchange, Handle, Options},
    group::Topology,
};

#[derive(Clone, Copy)]
struct Spec {
    topology: Topology,
    local_experts: usize,
    top_k: usize,
    hidden: usize,
    max_tokens: usize,
    dtype: DType,
    /// It is rounded up to whole pages. With little, a call takes many rounds and transfers.
    scratch_bytes: usize,
}

fn spec(
    nodes: usize,
    node_size: usize,
    [local_experts, top_k, hidden, max_tokens]: [usize; 4],
) -> Spec {
    let topology = Topology { nodes, node_size };
    Spec {
        topology,
        local_experts,
        top_k,
        hidden,
        max_tokens,
        dtype: Bf16,
        scratch_bytes: 192 << 10,
    }
}

/// In the cover, each target has the first, the faults and one other.
fn cases_of(machine: Machine, specs: &[Spec]) -> Vec<Case> {
    let case = |(index, &spec): (usize, &Spec)| {
        let Spec { topology, top_k, hidden, max_tokens, .. } = spec;
        let sizes = format!("{max_tokens}x{hidden}, {top_k} of {}", spec.experts());
        let name = format!("throughput on {}, {sizes}", describe(topology));
        let case = Case::new(name, move |stream, rng| run(stream.device(), rng, spec));
        Case { in_cover: index == 0 || index == 1 + machine.target as usize % 4, ..case }
    };
    let (topology, name) = (specs[0].topology, "throughput faults on");
    let faults = Case::new(format!("{name} {}", describe(topology)), move |stream, _| {
        faults(stream.device(), topology)
    });
    specs.iter().enumerate().map(case).chain([faults]).collect()
}

pub(super) fn cases(machine: Machine) -> Vec<Case> {
    let specs = [
        spec(1, 3, [2, 3, 1040, 23]),
        spec(1, 8, [4, 8, 128, 9]),
        Spec { dtype: Fp16, ..spec(1, 2, [512, 32, 16, 40]) },
        spec(1, 1, [3, 1, 16, 1500]),
        spec(1, 4, [1, 5, 272, 70]),
        spec(1, 16, [1, 2, 64, 3]),
        Spec { scratch_bytes: 32 << 20, ..spec(1, 8, [32, 8, 7168, 70]) },
    ];
    cases_of(machine, &specs)
}

pub(super) fn cases_on_nodes(machine: Machine) -> Vec<Case> {
    let specs = [
        spec(2, 2, [2, 3, 1040, 23]),
        spec(3, 1, [5, 6, 16, 300]),
        Spec { dtype: Fp16, ..spec(2, 4, [4, 8, 128, 9]) },
        spec(3, 2, [1, 1, 272, 40]),
        spec(5, 1, [7, 10, 64, 4]),
    ];
    cases_of(machine, &specs)
}

impl Spec {
    fn experts(&self) -> usize {
        self.local_experts * self.topology.ranks()
    }

    fn exchange(&self, group: &Group, stream: &Stream) -> Result<Exchange> {
        let bytes = self.scratch_bytes.next_multiple_of(group.page_bytes());
        let options = Options::new(self.experts()).dtype(self.dtype).scratch_bytes(bytes);
        Exchange::new(group, stream, &options)
    }
}

/// What one rank brings.
struct Batch {
    x: Host,
    scales: Host,
    ids: Host,
    weights: Host,
    bias: Host,
}

/// One layout, and how it is used.
struct Round {
    spec: Spec,
    batches: Vec<Batch>,
    is_expanded: bool,
    alignment: usize,
    /// With scales, weights and biases.
    is_rich: bool,
    /// Rows and tokens beyond those that are needed.
    spare: usize,
}

/// The sender, the token and the slot that a row is for. Only an expanded row has one slot.
type Source = (usize, usize, Option<usize>);

impl Round {
    fn random(rng: &mut Rng, spec: Spec, number: usize) -> Self {
        let Spec { top_k, hidden, max_tokens, .. } = spec;
        let (is_rich, id_type) = (number % 3 != 2, if number < 2 { Int64 } else { Int32 });
        let mut batch = |rank| {
            let tokens = match (number, rank) {
                (0, _) => max_tokens,
                (1, 1) | (4, _) => 0,
                _ => rng.usize(..=max_tokens),
            };
            let slots = [tokens, top_k];
            Batch {
                x: Host::normal(
                    rng,
                    if is_rich { DType::E4m3fn } else { Bf16 },
                    &[tokens, hidden],
                    9.0,
                ),
                scales: Host::normal(rng, Fp32, &[tokens, hidden.div_ceil(16)], 1.0),
                ids: match number {
                    3 => Host::generate(id_type, &slots, || (spec.experts() - 1) as f64),
                    _ => wild_ids(rng, id_type, [tokens, top_k, spec.experts()]),
                },
                weights: Host::normal(rng, Fp32, &slots, 1.0),
                bias: Host::generate(spec.dtype, &[tokens, hidden], || rng.i8(-8..8).into()),
            }
        };
        let batches = (0..spec.topology.ranks()).map(&mut batch).collect();
        let (is_expanded, alignment) = (number % 2 == 1, [1, 4, 128][number % 3]);
        Self { spec, batches, is_expanded, alignment, is_rich, spare: number / 2 * 3 }
    }

    fn tokens(&self, rank: usize) -> usize {
        self.batches[rank].ids.extents()[1]
    }

    /// Each slot's expert among those of `rank`, if it is one.
    fn local_ids(&self, rank: usize, sender: usize, token: usize) -> Vec<Option<usize>> {
        let first = (rank * self.spec.local_experts) as f64;
        let local = |id: f64| {
            (0.0..self.spec.local_experts as f64)
                .contains(&(id - first))
                .then_some((id - first) as usize)
        };
        self.batches[sender].ids.row(0, token).into_iter().map(local).collect()
    }

    /// The rows of `rank` with None for padding, and the head of its table.
    fn rows_of(&self, rank: usize) -> (Vec<Option<Source>>, Vec<usize>) {
        let (mut by_token, mut by_expert) = (Vec::new(), vec![Vec::new(); self.spec.local_experts]);
        let senders = 0..self.batches.len();
        let mut head = vec![senders.clone().map(|it| self.tokens(it)).max().unwrap_or(0)];
        for sender in senders {
            for token in 0..self.tokens(sender) {
                let ids = self.local_ids(rank, sender, token);
                by_token
                    .extend(ids.iter().any(Option::is_some).then_some(Some((sender, token, None))));
                for (slot, id) in ids.into_iter().enumerate() {
                    id.into_iter()
                        .for_each(|id| by_expert[id].push(Some((sender, token, Some(slot)))));
                }
            }
            head.push(by_token.len());
        }
        head.extend(by_expert.iter().map(Vec::len));
        let mut by_slot = Vec::new();
        for rows in by_expert {
            by_slot.resize(by_slot.len().next_multiple_of(self.alignment), None);
            by_slot.extend(rows);
            head.push(by_slot.len());
        }
        (if self.is_expanded { by_slot } else { by_token }, head)
    }

    /// What the experts make of a row: small whole numbers, whose sums are exact in 16 bits.
    fn result(&self, rank: usize, (sender, token, slot): Source) -> impl Iterator<Item = f64> {
        let start = rank + 3 * sender + 5 * token + 7 * slot.unwrap_or(0);
        (0..self.spec.hidden)
            .map(move |column| ((start + column * (1 + token % 5)) % 13) as f64 - 6.0)
    }

    /// The sums of the tokens of `rank`.
    fn sums(&self, rank: usize) -> Vec<f64> {
        let (hidden, bias) = (self.spec.hidden, if self.is_rich { 2.0 } else { 0.0 });
        let mut sums = Vec::from_iter(self.batches[rank].bias.iter().map(|it| bias * it));
        for holder in 0..self.batches.len() {
            for source in self.rows_of(holder).0.into_iter().flatten().filter(|it| it.0 == rank) {
                let terms = self.result(holder, source);
                sums[source.1 * hidden..].iter_mut().zip(terms).for_each(|(sum, it)| *sum += it);
            }
        }
        sums
    }

    fn run(&self, group: &Group, stream: &Stream, exchange: &Exchange) -> Outcome {
        let (Spec { top_k, hidden, dtype, .. }, rank) = (self.spec, group.rank());
        let (batch, tokens) = (&self.batches[rank], self.tokens(rank));
        let (sources, head) = self.rows_of(rank);
        let (rows, width) = (sources.len() + self.spare, if self.is_expanded { top_k } else { 1 });
        let placed = |host| Placed::new(stream, host, Placement::Padded);
        let poisoned =
            |dtype, shape: &[usize]| Placed::poisoned(stream, dtype, shape, Placement::Padded);
        let [x, scales, ids, weights, bias] =
            [&batch.x, &batch.scales, &batch.ids, &batch.weights, &batch.bias].map(placed);
        let (x, scales, ids, weights, bias) = (x?, scales?, ids?, weights?, bias?);
        let (places, table) =
            (poisoned(Int32, &[tokens, 3 * top_k])?, poisoned(Int32, &[exchange.table_len()])?);
        let index = poisoned(Int32, &[group.size() + group.nodes(), head[0] + self.spare, width])?;
        let got = Received {
            rows: poisoned(batch.x.dtype, &[rows, hidden])?,
            scales: poisoned(Fp32, &[hidden.div_ceil(16), rows])?,
            ids: poisoned(batch.ids.dtype, &[rows, top_k])?,
            weights: poisoned(Fp32, &[rows, top_k][..if self.is_expanded { 1 } else { 2 }])?,
        };
        let results = (0..rows).flat_map(|row| match sources.get(row) {
            Some(&Some(source)) => self.result(rank, source).collect(),
            _ => vec![f64::NAN; hidden],
        });
        let results =
            Placed::new(stream, &Host::new(dtype, &[rows, hidden], results), Placement::Padded)?;
        let (out, out_weights) =
            (poisoned(dtype, &[tokens, hidden])?, poisoned(Fp32, &[tokens, top_k])?);

        let mut handle = Handle::new(places.view(), table.view(), index.view());
        if self.is_expanded {
            handle = handle.expanded();
        }
        let mut dispatch = Dispatch::new(x.view(), handle, got.rows.view());
        let mut combine = Combine::new(results.view(), handle, out.view());
        if self.is_rich {
            let written = Operand::scaled(got.rows.view(), got.scales.view().transposed());
            dispatch = Dispatch::new(Operand::scaled(x.view(), scales.view()), handle, written)
                .weights(weights.view(), got.weights.view());
            combine = combine
                .weights(got.weights.view(), out_weights.view())
                .bias(bias.view(), Some(bias.view()));
        }
        if !self.is_expanded {
            dispatch = dispatch.ids(got.ids.view());
        }
        group.together("preparing", stream.synchronize())?;
        let launch = || {
            exchange.lay_out(stream, ids.view(), self.alignment, places.view(), table.view())?;
            exchange.dispatch(stream, &dispatch)?;
            exchange.combine(stream, &combine)
        };
        group.together("finishing", launch().and(stream.synchronize()).and(group.check()))?;

        let told = Vec::from_iter(
            table.read(stream)?.iter().skip(1).take(head.len()).map(|it| it as usize),
        );
        ensure!(told == head, "the table of rank {rank} starts with {told:?}, not {head:?}");
        self.compare(stream, rank, &sources, &got)?;
        let wrong = out.read(stream)?.iter().zip(self.sums(rank)).position(|(got, sum)| got != sum);
        ensure!(wrong.is_none(), "element {wrong:?} of the sums of rank {rank} is wrong");
        let is_used = |id: f64| (0.0..self.spec.experts() as f64).contains(&id);
        let kept = batch
            .ids
            .iter()
            .zip(batch.weights.iter())
            .map(|(id, it)| if is_used(id) { it } else { 0.0 });
        ensure!(
            !self.is_rich || out_weights.read(stream)?.iter().eq(kept),
            "other weights came back"
        );
        index.read_bytes(stream).and(places.read_bytes(stream)).map(drop)
    }

    fn compare(
        &self,
        stream: &Stream,
        rank: usize,
        sources: &[Option<Source>],
        got: &Received,
    ) -> Outcome {
        let (rows, scales) = (got.rows.read(stream)?, got.scales.read(stream)?.transposed());
        let (ids, weights) = (got.ids.read(stream)?, got.weights.read(stream)?);
        for row in 0..rows.extents()[1] {
            let Some(&Some((sender, token, slot))) = sources.get(row) else {
                ensure!(
                    rows.row(0, row).iter().all(|it| it.is_nan()),
                    "unused row {row} is written"
                );
                let names_none = self.is_expanded || ids.row(0, row).iter().all(|&it| it == -1.0);
                ensure!(names_none, "unused row {row} names an expert");
                continue;
            };
            let (batch, local) = (&self.batches[sender], self.local_ids(rank, sender, token));
            let mut is_right = rows.row(0, row) == batch.x.row(0, token);
            if slot.is_none() {
                is_right &= ids
                    .row(0, row)
                    .into_iter()
                    .eq(local.iter().map(|it| it.map_or(-1.0, |id| id as f64)));
            }
            if self.is_rich {
                let sent = batch.weights.row(0, token);
                let kept = local.iter().zip(&sent).map(|(id, &it)| id.map_or(0.0, |_| it));
                is_right &= scales.row(0, row) == batch.scales.row(0, token)
                    && match slot {
                        Some(slot) => weights.at(0, 0, row) == sent[slot],
                        None => weights.row(0, row).into_iter().eq(kept),
                    };
            }
            ensure!(is_right, "row {row} of rank {rank} is not token {token} of rank {sender}");
        }
        Ok(())
    }
}

struct Received {
    rows: Placed,
    /// Transposed.
    scales: Placed,
    ids: Placed,
    weights: Placed,
}

fn run(device: &Device, rng: &mut Rng, spec: Spec) -> Outcome {
    let rounds = Vec::from_iter((0..6).map(|number| Round::random(rng, spec, number)));
    on_nodes(device, spec.topology, ranks::deadlines(device), |group, stream| {
        let exchange = spec.exchange(group, stream)?;
        rounds.iter().try_for_each(|round| round.run(group, stream, &exchange))
    })
    .map(drop)
}

/// How the last rank differs from the others, whose two tokens each go to rank 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    TooManyTokens,
    TooManyRows,
    OtherLayout,
    OtherHidden,
}

fn faults(device: &Device, topology: Topology) -> Outcome {
    use Fault::*;
    let (spec, last) = (Spec { topology, ..spec(1, 1, [1, 1, 16, 2]) }, topology.ranks() - 1);
    for fault in [TooManyTokens, TooManyRows, OtherLayout, OtherHidden] {
        let (culprit, cause) = match fault {
            TooManyTokens => (Some(last), "more tokens"),
            TooManyRows => (Some(0), "more rows"),
            OtherLayout | OtherHidden => (None, ""),
        };
        on_nodes(device, topology, ranks::deadlines(device), |group, stream| {
            let exchange = spec.exchange(group, stream)?;
            let has = |own| group.rank() == last && fault == own;
            let (tokens, hidden) =
                (2 + usize::from(has(TooManyTokens)), 16 << u8::from(has(OtherHidden)));
            let rows = 2 * group.size() + 1 - 2 * usize::from(fault == TooManyRows);
            let zeros = |dtype, shape: &[usize]| crate::Tensor::zeros(stream, dtype, shape);
            let (ids, places) = (zeros(Int32, &[tokens, 1])?, zeros(Int32, &[tokens, 3])?);
            let tables =
                [zeros(Int32, &[exchange.table_len()])?, zeros(Int32, &[exchange.table_len()])?];
            let index = zeros(Int32, &[group.size() + group.nodes(), 2, 1])?;
            let (x, out) = (zeros(Bf16, &[tokens, hidden])?, zeros(Bf16, &[rows, hidden])?);
            let handle = Handle::new(&places, &tables[usize::from(has(OtherLayout))], &index);
            group.together("preparing", Ok(()))?;
            let launch = || {
                tables
                    .iter()
                    .try_for_each(|table| exchange.lay_out(stream, &ids, 1, &places, table))?;
                exchange.dispatch(stream, &Dispatch::new(&x, handle, &out))?;
                exchange.combine(stream, &Combine::new(&out, handle, &x))
            };
            let told = launch().and(stream.synchronize()).and(group.check());
            let _ = group.together("finishing", stream.synchronize());
            // A node that has failed may make no more transfers, and the others then miss it.
            let is_missed = fault == TooManyRows && group.rank() >= topology.node_size;
            let is_named = matches!(&told, Err(Error::Rank { rank, message })
                if is_missed || culprit.is_none_or(|it| it == *rank) && message.contains(cause));
            ensure!(is_named, "of {fault:?}, rank {} was told {told:?}", group.rank());
            Ok(())
        })?;
    }
    Ok(())
}
