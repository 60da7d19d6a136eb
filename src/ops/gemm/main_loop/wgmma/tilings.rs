//! The tilings that fit Hopper's registers and shared memory.

use crate::ops::{
    SCALE_BLOCK, Scaling,
    format::Layout,
    gemm::{
        main_loop::tma,
        shape::{Grouping, Shape},
        tiling::{Pair, Tiling},
    },
};

pub(super) fn all(shape: &Shape) -> Vec<Tiling> {
    let mut all = swapped(shape);
    let widths: [(usize, &[usize]); 2] = [
        (64, &[16, 32, 48, 64, 96, 112, 128, 192, 256]),
        (128, &[32, 64, 96, 112, 128, 160, 176, 192, 224, 256]),
    ];
    for (rows, widths) in widths {
        all.extend(widths.iter().flat_map(|&columns| unswapped(rows, columns)));
    }
    if shape.is_plain_dense() {
        all.extend(between());
        all.retain(|tiling| !is_erratic(shape, tiling));
    }
    all.retain(|tiling| suits(shape, tiling));
    if is_second_of_16_bit_experts(shape) {
        prefer_four_stages(shape, &mut all);
    }
    all
}

/// Tokens lie along the instruction's N, which comes in fine steps.
fn swapped(shape: &Shape) -> Vec<Tiling> {
    let (is_packed, is_routed) = (shape.format.is_packed(), shape.grouping == Grouping::Ends);
    // FP8's loop is too long to compile in many widths, and decoding is slowed by a choice of them
    // unless the tile is high. So these have more heights, each of which can save a routed group a tile.
    let (rigid, flexible): (&[usize], &[usize]) = match (shape.dtype.is_fp8(), is_packed) {
        (true, true) => (&[8, 16], &[32, 64, 80, 96]),
        (true, _) if is_routed => (&[8, 16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176], &[]),
        (true, _) => (&[8, 16, 32, 48, 64, 96, 128], &[]),
        (_, true) => (&[8, 80, 96, 112, 128, 144, 160], &[16, 32, 64, 160, 256]),
        _ => (&[8, 16], &[32, 64, 96, 128, 160, 192, 256]),
    };
    let step = |rows: usize| if is_packed && rows <= 32 { 8 } else { 16 };
    let heights = rigid.iter().map(|&it| (it, it)).chain(flexible.iter().map(|&it| (it, step(it))));
    let mut all = Vec::new();
    for (rows, row_step) in heights {
        // Twice as many tiles without a split, which batch-invariant calls cannot have.
        let is_narrow = is_packed
            && !shape.dtype.is_fp8()
            && shape.epilogue.is_gated
            && shape.is_batch_invariant;
        for columns in [32, 64, 128, 256].into_iter().skip(usize::from(!is_narrow || rows > 128)) {
            let tiling = Tiling { swapped: true, row_step, ..Tiling::plain(rows, columns) };
            let may_split = rows <= 64 || rows <= 128 && rows.is_multiple_of(32);
            for split in [1, 2, 3, 4, 6, 8]
                .into_iter()
                .filter(|&it| it == 1 || may_split || it == 2 && tiling.is_flexible())
            {
                all.push(Tiling { split, ..tiling });
                // Half an SM's registers leave no room for a choice of widths.
                let compact = Tiling { split, row_step: rows, is_compact: true, ..tiling };
                all.extend((is_packed && rows <= 16 && split <= 2).then_some(compact));
            }
            if rows >= 96 && tiling.is_flexible() {
                let forms = pairs_and_passes(tiling).skip(1);
                all.extend(forms.filter(|it| !is_packed || it.pair == Pair::None));
            }
        }
    }
    all
}

fn unswapped(rows: usize, columns: usize) -> impl Iterator<Item = Tiling> {
    pairs_and_passes(Tiling::plain(rows, columns)).filter(|it| it.store_passes <= 2)
}

/// A dense GEMM of few waves needs a tile that fills them evenly, so it has more sizes to choose
/// from. 192 channels take three warpgroups, which have too few registers to finish any other kind.
fn between() -> impl Iterator<Item = Tiling> {
    let swapped = [128, 160, 192].into_iter().flat_map(|rows| {
        pairs_and_passes(Tiling { swapped: true, row_step: 16, ..Tiling::plain(rows, 192) })
    });
    swapped.chain([144, 208].into_iter().flat_map(|columns| unswapped(128, columns)))
}

/// Whether a plain dense GEMM is better off without it. These forms gain under 3% at their best,
/// and at their worst take a quarter longer than the cost model says.
fn is_erratic(shape: &Shape, tiling: &Tiling) -> bool {
    let is_erratic_pair = match tiling.pair {
        Pair::None => false,
        Pair::ShareA => true,
        Pair::ShareB => tiling.rows <= 96 && tiling.columns > 96,
    };
    // Three stages cannot keep up with memory for long.
    is_erratic_pair || tiling.split == 1 && stages(shape, tiling) < 4 && shape.k_blocks() > 16
}

fn is_second_of_16_bit_experts(shape: &Shape) -> bool {
    let is_16_bit = !shape.dtype.is_fp8() && !shape.format.is_packed();
    let is_first = shape.is_gathered || shape.epilogue.is_gated;
    is_16_bit && shape.grouping == Grouping::Ends && !is_first && !shape.is_part()
}

/// Drops a tile of three stages if storing it in more passes makes room for a fourth. The cost model
/// rates the two alike, but with its weights coming from memory the deeper one is faster.
fn prefer_four_stages(shape: &Shape, all: &mut Vec<Tiling>) {
    let is_deep = |tiling: &Tiling| stages(shape, tiling) >= 4;
    let tile = |tiling: &Tiling| Tiling { store_passes: 1, ..*tiling };
    let deep = Vec::from_iter(all.iter().filter(|it| is_deep(it)).map(tile));
    all.retain(|it| is_deep(it) || !deep.contains(&tile(it)));
}

/// The tiling itself comes first.
fn pairs_and_passes(tiling: Tiling) -> impl Iterator<Item = Tiling> {
    [Pair::None, Pair::ShareA, Pair::ShareB].into_iter().flat_map(move |pair| {
        (1..=5).map(move |store_passes| Tiling { pair, store_passes, ..tiling })
    })
}

fn suits(shape: &Shape, tiling: &Tiling) -> bool {
    let Tiling { rows, columns, swapped, pair, split, store_passes, is_compact, .. } = *tiling;
    let exchange_bytes = split * rows / tiling.finishers() * columns * shape.matrices() * 4;
    let stages_with = |store_passes| stages(shape, &Tiling { store_passes, ..*tiling });
    let stages = stages_with(store_passes);
    let may_pass = |passes: usize| {
        (passes == 1 || (if swapped { rows } else { columns }).is_multiple_of(16 * passes))
            && (columns / if swapped { 1 } else { passes } * shape.out.size()).is_multiple_of(32)
    };
    // The rest go to addresses and counters.
    let most_registers = match (is_compact, tiling.consumer_groups()) {
        (false, 3) => 96,
        (false, _) => 200,
        (true, 1) => 88,
        (true, _) => 48,
    };
    // That count misses the scales of int4's groups, and the biases of a gathered tile.
    let scales_groups = shape.format.decodes_to_fp8() && !shape.format.has_channel_scales();
    let spills = match (columns * shape.matrices() > 128, swapped) {
        (true, true) => scales_groups && rows > if split > 1 { 32 } else { 80 },
        (true, false) => {
            let is_full = tiling.accumulators_per_thread(shape) >= 128;
            is_full && shape.is_gathered && shape.biased && !shape.dtype.is_fp8()
        }
        (false, _) => false,
    };
    tma::n_side(shape, tiling) <= 256
        && registers(shape, tiling) <= most_registers
        && !spills
        && stages >= 3
        // Four tiles of decoded weights are slower than twice two.
        && (!shape.format.is_packed() || columns * shape.matrices() <= 256)
        && (!swapped || rows <= 160 || columns * shape.matrices() > 64)
        && !(is_compact && shape.is_part())
        // Pairs gain nothing there, and might not all run at once on a GPU that ranks share.
        && (!shape.is_part() || (tiling.consumer_groups() == 2 && tiling.cluster() == 1))
        && (swapped || !shape.format.is_packed() && shape.format.rows_of_k_scale() != Some(1))
        && (split == 1 || !shape.is_batch_invariant)
        && (!shape.writes_scales() || columns == SCALE_BLOCK)
        // Callers start groups at multiples of 128 rows, and a tile across two costs twice.
        && (shape.grouping != Grouping::RowIds || 128usize.is_multiple_of(rows))
        // A group's last rows would leave half of such a pair idle.
        && (pair != Pair::ShareB || shape.grouping == Grouping::Dense)
        && (pair != Pair::ShareB || matches!(shape.format.layout, Layout::Rows))
        && (pair != Pair::ShareA || shape.n > columns)
        // The warps that gather hold a token for each eight rows. Pairs gain nothing there either.
        && (!shape.is_gathered || pair == Pair::None && rows <= if shape.dtype.is_fp8() { 128 } else { 192 })
        && (split == 1 || (shape.k_blocks() >= 2 * split && exchange_bytes <= stages * tiling.stage_bytes(shape)))
        && may_pass(store_passes)
        // A further pass is worth it only where it buys a stage that is missed.
        && (1..store_passes).filter(|&it| may_pass(it)).all(|it| stages_with(it) < stages.min(5))
}

pub(super) fn stages(shape: &Shape, tiling: &Tiling) -> usize {
    // Only block scales of the result need them, but the other GEMMs' costs are fitted to this count.
    let has_maxima = tiling.swapped && !shape.is_plain_dense();
    let row_maxima_bytes = if has_maxima { 32 * tiling.rows + 8 } else { 24 };
    tma::stages(shape, tiling, row_maxima_bytes)
}

/// FP8 needs room for one instruction's result beside the accumulators, so a wide tile takes two.
pub(super) fn mma_n(shape: &Shape, tiling: &Tiling) -> usize {
    let n_side = tma::n_side(shape, tiling);
    if shape.dtype.is_fp8() && n_side > 192 { n_side / 2 } else { n_side }
}

/// A consumer thread's registers for accumulators, partial accumulators and scales.
fn registers(shape: &Shape, tiling: &Tiling) -> usize {
    let (accumulators, format) = (tiling.accumulators_per_thread(shape), &shape.format);
    let partial = if shape.dtype.is_fp8() { mma_n(shape, tiling) / 2 } else { 0 };
    let row_scales =
        if tiling.swapped && shape.a_scaling == Scaling::Block { tiling.rows / 4 } else { 0 };
    let block_scales = match format.rows_of_k_scale() {
        Some(1) => 4 * accumulators / tiling.rows,
        Some(_) => tma::scale_runs(tiling) * shape.matrices(),
        None => 0,
    };
    // Unrounded results stay in their registers while the channels' scales arrive.
    let channel_scales = if format.has_channel_scales() && shape.out.size() == 4 { 16 } else { 0 };
    // Weights that decode to FP8 are held for one MMA tile at a time.
    let pairs = if format.decodes_to_fp8() { tiling.rows } else { accumulators };
    let decoded = format.packing().map_or(0, |it| it.cost.registers * pairs / tiling.rows);
    accumulators + decoded + partial + row_scales + block_scales + channel_scales
}
