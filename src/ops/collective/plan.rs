//! From a call to launches. A message that the scratch cannot hold takes several.

use std::borrow::Cow;

use super::{Accumulation, Algorithm, algorithm::plain_variant};
use crate::{
    DType, Result,
    device::{Argument, Grid, RawSymmetric, RawView},
    error::require,
    group::Located,
    jit::Variant,
    ops::{
        Work,
        signal::{MAX_THREADS, RankContext, SIGNAL_BYTES},
    },
    runtime::{Named, arguments},
    template::builtin,
};

pub(crate) const MIN_SCRATCH_BYTES: usize = 128 << 10;
/// Kernels count a launch's bytes in 32 bits.
pub(super) const MAX_LAUNCH_BYTES: usize = 1 << 30;
/// What a thread moves at once.
pub(super) const VECTOR: usize = 16;
pub(super) const PACKET: usize = 16;
/// The data in a packet.
pub(super) const PAYLOAD: usize = 8;
/// A sender's packets take whole multiples of so many.
pub(super) const STRETCH: usize = 32;

/// The blocks and threads of a launch. What is not given follows from the message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub blocks: Option<usize>,
    pub threads: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Choice {
    pub algorithm: Algorithm,
    pub geometry: Geometry,
}

impl From<Algorithm> for Choice {
    fn from(algorithm: Algorithm) -> Self {
        Self { algorithm, geometry: Geometry::default() }
    }
}

/// A caller's contiguous tensor.
#[derive(Clone, Copy, Debug)]
pub(super) struct Buffer {
    pub address: u64,
    pub bytes: usize,
    /// Only if it starts at a whole vector.
    pub symmetric: Option<Located>,
}

impl Buffer {
    pub fn part(&self, start: usize, bytes: usize) -> Argument {
        self.rows(start, bytes, 1, 0)
    }

    pub fn rows(&self, start: usize, bytes: usize, rows: usize, pitch: usize) -> Argument {
        Argument::View(RawView {
            address: self.address + start as u64,
            strides: [0, pitch as u64, 1],
            span: ((rows - 1) * pitch + bytes).min(self.bytes - start) as u64,
        })
    }
}

fn name_of(located: Option<Located>) -> [u64; 2] {
    located.map_or([0; 2], |it| it.name)
}

const NO_VIEW: Argument = Argument::View(RawView { address: 0, strides: [0; 3], span: 0 });

/// The starts and lengths of the parts of `bytes`, each but the last in whole vectors.
pub(super) fn parts(bytes: usize, most: usize) -> impl Iterator<Item = (usize, usize)> {
    let most = most.min(MAX_LAUNCH_BYTES) / VECTOR * VECTOR;
    // Equal parts, so that the last is no sliver.
    let size = bytes.div_ceil(bytes.div_ceil(most).max(1)).max(1).next_multiple_of(VECTOR);
    (0..bytes).step_by(size).map(move |start| (start, size.min(bytes - start)))
}

/// The scratch holds the signals, then packets, the staging area and the inbox. Packets have a place of
/// their own, since other data could pass for their flags. A kernel writes to staging only once
/// all ranks have entered it, as until then one may still be reading there.
#[derive(Clone, Copy, Debug)]
pub(super) struct Planner {
    pub context: RankContext,
    pub accumulation: Accumulation,
}

impl Planner {
    pub fn packet_bytes(scratch_bytes: usize) -> usize {
        (scratch_bytes / 4).min(256 << 20) / 1024 * 1024
    }

    pub fn staging(&self) -> RawSymmetric {
        let rest = self.context.scratch.after(SIGNAL_BYTES + self.context.flagged_bytes);
        RawSymmetric { span: rest.span - self.inbox().span, ..rest }
    }

    /// For the terms of an all-reduce with a norm. Their readers pass a barrier within the call, so
    /// the next call may write here before the others have entered it.
    pub fn inbox(&self) -> RawSymmetric {
        let all = self.context.scratch.span as usize;
        self.context.scratch.after(all - (all / 16).min(8 << 20) / 1024 * 1024)
    }

    /// One hop sends `ranks - 1` times the message and two send it twice. Packets double the bytes
    /// and save the barriers.
    pub fn usual(&self, bytes: usize, is_symmetric: bool) -> Algorithm {
        if bytes * (self.context.ranks - 1).max(1) <= 256 << 10 {
            Algorithm::AllpairPacket
        } else if bytes <= 512 << 10 {
            Algorithm::Packet
        } else if is_symmetric {
            Algorithm::RsagZeroCopy
        } else {
            Algorithm::Fullmesh
        }
    }

    /// For `items` that threads take one at a time.
    pub fn grid(&self, geometry: Geometry, items: usize) -> Result<Grid> {
        /// These fill the links between GPUs.
        const ENOUGH_BLOCKS: usize = 64;
        let (sms, warp) = (self.context.sms.min(ENOUGH_BLOCKS), self.context.target.warp_size());
        let usual = items.div_ceil(geometry.blocks.unwrap_or(sms).max(1)).next_multiple_of(128);
        let threads = geometry.threads.unwrap_or(usual.clamp(128, MAX_THREADS));
        require!(
            threads.is_multiple_of(warp) && (warp..=MAX_THREADS).contains(&threads),
            "nthreads",
            "must be a multiple of {warp} up to {MAX_THREADS}, not {threads}"
        );
        let blocks = geometry.blocks.unwrap_or(items.div_ceil(threads).clamp(1, sms));
        let resident = self.context.resident_blocks(threads);
        require!(
            (1..=resident).contains(&blocks),
            "nblocks",
            "must be 1 to {resident}, the blocks of {threads} threads that can wait at once, not {blocks}"
        );
        Ok(Grid::new(blocks, threads))
    }

    fn launch<const N: usize>(
        &self,
        work: &mut Work,
        variant: &Variant,
        grid: Grid,
        terms: &[u64],
        own: [Named; N],
    ) {
        let shape = [grid.blocks as u64, grid.threads as u64];
        let common = self.context.arguments(terms.iter().copied().chain(shape));
        work.launch(Cow::Owned(variant.clone()), grid, common.into_iter().chain(own));
    }

    pub fn barrier(&self, work: &mut Work, terms: &[u64]) {
        let grid = Grid::new(1, self.context.target.warp_size());
        self.launch(work, &plain_variant(&builtin::BARRIER, self.context.ranks), grid, terms, []);
    }

    pub fn all_reduce(
        &self,
        work: &mut Work,
        Choice { algorithm, geometry }: Choice,
        dtype: DType,
        [input, out]: [Buffer; 2],
    ) -> Result<()> {
        let ranks = self.context.ranks;
        let variant = algorithm.variant(ranks, dtype, self.accumulation);
        let terms = [algorithm as u64, dtype as u64, input.bytes as u64];
        // Calls use the two halves of the area in turn.
        let stretches = self.context.flagged_bytes / PACKET / STRETCH / 2;
        let most = match algorithm {
            Algorithm::AllpairPacket | Algorithm::NvlsPacket => {
                stretches / ranks * STRETCH * PAYLOAD
            }
            Algorithm::Packet => stretches / (2 * ranks) * ranks * STRETCH * PAYLOAD,
            Algorithm::Fullmesh => MAX_LAUNCH_BYTES,
            Algorithm::RsagZeroCopy | Algorithm::NvlsZeroCopy => {
                let needs_multicast = algorithm.needs_multicast();
                return self.zero_copy(
                    work,
                    &variant,
                    geometry,
                    terms,
                    needs_multicast,
                    [input, out],
                );
            }
        };
        for (start, bytes) in parts(input.bytes, most) {
            if algorithm == Algorithm::Fullmesh {
                let slice = bytes.div_ceil(ranks).next_multiple_of(VECTOR);
                let (grid, chunk) = self.rounds(geometry, slice, 2 * ranks)?;
                let (from, to) = (input.rows(start, slice, ranks, slice), out.part(start, bytes));
                let staging = self.staging();
                let own = arguments![input: from, out: to, bytes, gathers: true, staging, chunk];
                self.launch(work, &variant, grid, &terms, own);
            } else {
                let grid = self.grid(geometry, bytes.div_ceil(PAYLOAD))?;
                let [input, out] = [input, out].map(|it| it.part(start, bytes));
                let own = arguments![input, out, bytes];
                self.launch(work, &variant, grid, &terms, own);
            }
        }
        Ok(())
    }

    fn zero_copy(
        &self,
        work: &mut Work,
        variant: &Variant,
        geometry: Geometry,
        terms: [u64; 3],
        needs_multicast: bool,
        buffers: [Buffer; 2],
    ) -> Result<()> {
        let direct =
            buffers.map(|it| it.symmetric.filter(|it| !needs_multicast || it.raw.everywhere != 0));
        let terms = [&terms[..], &name_of(direct[0]), &name_of(direct[1])].concat();
        let staging = self.staging();
        let most = if let [Some(_), Some(_)] = direct { usize::MAX } else { staging.span as usize };
        for (start, bytes) in parts(buffers[0].bytes, most) {
            let grid = self.grid(geometry, bytes.div_ceil(VECTOR * self.context.ranks))?;
            let span = bytes.next_multiple_of(VECTOR) as u64;
            let [(input, terms_at), (out, sums_at)] = [0, 1].map(|side| {
                let (view, raw) = match direct[side] {
                    Some(located) => (NO_VIEW, located.raw.after(start)),
                    None => (buffers[side].part(start, bytes), staging),
                };
                (view, Argument::Symmetric(RawSymmetric { span, ..raw }))
            });
            let own = arguments![input, out, bytes, terms: terms_at, sums: sums_at];
            self.launch(work, variant, grid, &terms, own);
        }
        Ok(())
    }

    /// For blocks that pass `bytes` through `boxes` of staging each: the grid, and a box's vectors.
    fn rounds(&self, geometry: Geometry, bytes: usize, boxes: usize) -> Result<(Grid, usize)> {
        // Enough to outlast a round's barrier, and few enough to be read back from the cache.
        let most = (16_384 / boxes).clamp(1024, 4096);
        let vectors = bytes.div_ceil(VECTOR);
        let grid = self.grid(geometry, vectors)?;
        let room = self.staging().span as usize / (grid.blocks * boxes * VECTOR);
        let rounds = vectors.div_ceil(grid.blocks * room.min(most));
        Ok((grid, vectors.div_ceil(grid.blocks * rounds)))
    }

    pub fn reduce_scatter(
        &self,
        work: &mut Work,
        dtype: DType,
        [input, out]: [Buffer; 2],
    ) -> Result<()> {
        let ranks = self.context.ranks;
        let variant = Algorithm::Fullmesh.variant(ranks, dtype, self.accumulation);
        for (start, bytes) in parts(out.bytes, MAX_LAUNCH_BYTES) {
            let (grid, chunk) = self.rounds(Geometry::default(), bytes, 2 * ranks)?;
            let (from, to) = (input.rows(start, bytes, ranks, out.bytes), out.part(start, bytes));
            let staging = self.staging();
            let own = arguments![input: from, out: to, bytes, gathers: false, staging, chunk];
            self.launch(work, &variant, grid, &[dtype as u64, out.bytes as u64], own);
        }
        Ok(())
    }

    pub fn all_gather(
        &self,
        work: &mut Work,
        geometry: Geometry,
        element: u64,
        [input, out]: [Buffer; 2],
    ) -> Result<()> {
        let ranks = self.context.ranks;
        let variant = plain_variant(&builtin::ALL_GATHER, ranks);
        let [region, offset] = name_of(out.symmetric);
        let terms = [u64::MAX, element, input.bytes as u64, region, offset];
        for (start, bytes) in parts(input.bytes, MAX_LAUNCH_BYTES) {
            let (to, gathered) = match out.symmetric {
                Some(located) => {
                    let (pitch, span) =
                        (input.bytes as u64, ((ranks - 1) * input.bytes + bytes) as u64);
                    (NO_VIEW, RawSymmetric { pitch, span, ..located.raw.after(start) })
                }
                None => (out.rows(start, bytes, ranks, input.bytes), self.staging()),
            };
            let (grid, chunk) = self.rounds(geometry, bytes, 2)?;
            let own = arguments![input: input.part(start, bytes), out: to, bytes, gathered, chunk];
            self.launch(work, &variant, grid, &terms, own);
        }
        Ok(())
    }
}
