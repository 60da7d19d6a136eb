//! One dispatch and its combine on the CPU, for all ranks.

use std::collections::BTreeSet;

use fastrand::Rng;

use crate::{DType, check::host::normal, ep::Options, ops::SCALE_BLOCK};

/// How tokens travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wire {
    Plain,
    Cast,
    RoundedScales,
    PackedExponents,
    GivenScale,
    AlreadyFp8,
}

pub(super) const GIVEN_SCALE: f32 = 0.03;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Choice {
    /// With unused slots, repeats and ids that name no expert.
    Wild,
    /// Through a map, some of whose entries name none.
    Mapped,
    OneExpert,
}

/// What one rank brings.
#[derive(Clone, Debug)]
pub(super) struct Batch {
    pub tokens: Vec<Vec<f32>>,
    pub ids: Vec<Vec<i64>>,
    pub weights: Vec<Vec<f32>>,
}

/// A row that a rank receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Row {
    /// Among all experts.
    pub expert: usize,
    pub sender: usize,
    pub token: usize,
}

pub(super) struct Traffic {
    pub options: Options,
    pub batches: Vec<Batch>,
    pub map: Option<Vec<i64>>,
    /// It sends nothing, and its experts give nothing.
    pub absent: Option<usize>,
    pub nodes: usize,
    seed: u64,
}

pub(super) fn encode(dtype: DType, values: impl IntoIterator<Item = f32>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for value in values {
        let element = &mut [0; 8][..dtype.size()];
        dtype.encode(value.into(), element);
        bytes.extend_from_slice(element);
    }
    bytes
}

fn rounded(dtype: DType, value: f64) -> f32 {
    dtype.decode(&encode(dtype, [value as f32])) as f32
}

impl Traffic {
    pub fn random(
        rng: &mut Rng,
        options: Options,
        counts: &[usize],
        choice: Choice,
        is_wide: bool,
    ) -> Self {
        let Options { experts, top_k, hidden, dtype, .. } = options;
        let entry = |_| rng.i64(-1..=experts as i64);
        let map: Option<Vec<i64>> =
            (choice == Choice::Mapped).then(|| (0..experts + 3).map(entry).collect());
        let (known, only) =
            (map.as_ref().map_or(experts, Vec::len) as i64, rng.i64(0..experts as i64));
        let far = if is_wide { 1 << 32 } else { i32::MAX.into() };
        let mut batch = |&count: &usize| {
            let mut batch = Batch { tokens: Vec::new(), ids: Vec::new(), weights: Vec::new() };
            for _ in 0..count {
                let sizes = [0.0, 1e-5, 1.0, 1.0, 300.0];
                let sizes = Vec::from_iter(
                    (0..hidden.div_ceil(SCALE_BLOCK)).map(|_| sizes[rng.usize(..5)]),
                );
                let value = |column| rounded(dtype, sizes[column / SCALE_BLOCK] * normal(rng));
                batch.tokens.push((0..hidden).map(value).collect());
                let mut ids: Vec<i64> = Vec::new();
                for slot in 0..top_k {
                    ids.push(match rng.u8(..16) {
                        _ if choice == Choice::OneExpert => only,
                        0 => -1,
                        1 => [known, far, -7][rng.usize(..3)],
                        2 if slot > 0 => ids[rng.usize(..slot)],
                        _ => rng.i64(0..known),
                    });
                }
                let weight = |id: &i64| {
                    if (0..known).contains(id) { rounded(dtype, rng.f64()) } else { f32::NAN }
                };
                batch.weights.push(ids.iter().map(weight).collect());
                batch.ids.push(ids);
            }
            batch
        };
        let batches = counts.iter().map(&mut batch).collect();
        Self { options, batches, map, absent: None, nodes: 1, seed: rng.u64(..) }
    }

    /// The expert, or whether the id counts as invalid.
    pub fn expert(&self, id: i64) -> Result<usize, bool> {
        let mapped = match (&self.map, usize::try_from(id)) {
            (Some(map), Ok(index)) => *map.get(index).ok_or(true)?,
            _ => id,
        };
        usize::try_from(mapped).ok().filter(|&it| it < self.options.experts).ok_or(mapped != -1)
    }

    pub fn local_experts(&self) -> usize {
        self.options.local_experts(self.batches.len())
    }

    /// In their order on `holder`.
    pub fn rows(&self, holder: usize) -> Vec<Row> {
        let first = holder / self.options.tp * self.local_experts();
        let mut rows = Vec::new();
        for expert in first..first + self.local_experts() {
            for (sender, batch) in
                self.batches.iter().enumerate().filter(|it| Some(it.0) != self.absent)
            {
                for (token, ids) in batch.ids.iter().enumerate() {
                    if ids.iter().any(|&id| self.expert(id) == Ok(expert)) {
                        rows.push(Row { expert, sender, token });
                    }
                }
            }
        }
        rows
    }

    /// What the expert makes of a row: any values that differ from those of all other rows.
    pub fn result(&self, holder: usize, Row { expert, sender, token }: Row) -> Vec<f32> {
        let mut rng = Rng::with_seed(
            self.seed ^ (((expert * 256 + holder) * 256 + sender) << 24 | token) as u64,
        );
        (0..self.options.hidden).map(|_| f32::from(rng.i8(..)) / 64.0).collect()
    }

    /// The most tokens that a rank has for one node.
    pub fn most_for_a_node(&self) -> usize {
        let node_size = self.batches.len() / self.nodes;
        let for_node = |node: usize| {
            let rows = (0..node_size).flat_map(|peer| self.rows(node * node_size + peer));
            let tokens = BTreeSet::from_iter(rows.map(|row| (row.sender, row.token)));
            let tokens = Vec::from_iter(tokens);
            tokens.chunk_by(|a, b| a.0 == b.0).map(<[_]>::len).max()
        };
        (0..self.nodes).filter_map(for_node).max().unwrap_or(0)
    }

    pub fn combined(&self, sender: usize, token: usize) -> Vec<f32> {
        let of_node = |node| self.summed_on(node, sender, token);
        let mut sums = vec![0.0; self.options.hidden];
        for node in 0..self.nodes {
            for (sum, term) in sums.iter_mut().zip(of_node(node)) {
                *sum = if self.nodes == 1 {
                    term
                } else {
                    *sum + rounded(self.options.dtype, term.into())
                };
            }
        }
        sums
    }

    fn summed_on(&self, node: usize, sender: usize, token: usize) -> Vec<f32> {
        let (batch, tp) = (&self.batches[sender], self.options.tp);
        let mut sums = vec![0.0; self.options.hidden];
        for shard in 0..tp {
            for (&id, weight) in batch.ids[token].iter().zip(&batch.weights[token]) {
                let Ok(expert) = self.expert(id) else { continue };
                let holder = expert / self.local_experts() * tp + shard;
                if Some(holder) != self.absent && holder * self.nodes / self.batches.len() == node {
                    let result = self.result(holder, Row { expert, sender, token });
                    sums.iter_mut()
                        .zip(result)
                        .for_each(|(sum, it)| *sum = weight.mul_add(it, *sum));
                }
            }
        }
        sums
    }
}

/// A token's FP8 bytes and its scales, by DeepEP's rule.
pub(super) fn cast(token: &[f32], fp8: DType, wire: Wire) -> (Vec<u8>, Vec<f32>) {
    let most: f32 = if fp8 == DType::E4m3fnuz { 240.0 } else { 448.0 };
    let (mut bytes, mut scales) = (Vec::new(), Vec::new());
    for block in token.chunks(SCALE_BLOCK) {
        let largest = block.iter().fold(1e-4, |largest: f32, value| largest.max(value.abs()));
        let exact = largest * (1.0 / most);
        let power = f64::from(exact).log2().ceil().exp2() as f32;
        let (scale, factor) = match wire {
            Wire::RoundedScales | Wire::PackedExponents => (power, 1.0 / power),
            Wire::GivenScale => (GIVEN_SCALE, 1.0 / GIVEN_SCALE),
            _ => (exact, most / largest),
        };
        bytes.extend(encode(fp8, block.iter().map(|value| value * factor)));
        scales.push(scale);
    }
    (bytes, scales)
}
