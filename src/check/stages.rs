//! Conformance cases of sorting, scattering and combining.

use fastrand::Rng;

use super::{
    Body, Case, Machine, Outcome, ensure,
    host::{Host, HostOperand},
    placed::{Placed, PlacedOperand, Placement},
    reference::{Expected, compare_row, expect_untouched},
};
use crate::{
    DType::{self, Bf16, E4m3fn, Fp16, Fp32, Int32, Int64},
    Stream, moe,
    ops::Scaling,
};

pub(super) fn cases(machine: Machine) -> Vec<Case> {
    use Placement::{Far, Padded, Unaligned};
    let mut cases = Vec::new();
    let mut add = |name: String, placement, run: Box<Body>| {
        cases.push(if placement == Far {
            Case::new(name.replacen(':', " far offsets:", 1), run).alone()
        } else {
            Case::new(name, run)
        });
    };
    for (dtype, tokens, top_k, experts, placement) in [
        (Int32, 0, 8, 256, Unaligned),
        (Int32, 1, 8, 256, Unaligned),
        (Int64, 333, 6, 160, Unaligned),
        (Int32, 5000, 10, 1024, Unaligned),
        (Int64, 700, 32, 1, Unaligned),
        (Int32, 40, 8, 256, Far),
    ] {
        let name = format!("sort: {dtype} {tokens} tokens, {top_k} of {experts}");
        add(
            name,
            placement,
            Box::new(move |stream, rng| {
                sort(stream, rng, dtype, [tokens, top_k, experts], placement)
            }),
        );
    }
    for (from, to, hidden, top_k, placement) in [
        (Bf16, E4m3fn, 7168, 8, Padded),
        (Fp16, E4m3fn, 360, 3, Padded),
        (Fp32, E4m3fn, 2880, 0, Padded),
        (Bf16, E4m3fn, 8, 0, Padded),
        (E4m3fn, E4m3fn, 2880, 6, Padded),
        (E4m3fn, E4m3fn, 136, 32, Padded),
        (Bf16, Bf16, 1032, 2, Padded),
        (Bf16, E4m3fn, 7168, 8, Far),
    ] {
        let (from, to) = (machine.native(from), machine.native(to));
        let name = format!("scatter: {from}->{to} hidden {hidden}, top {top_k}");
        add(
            name,
            placement,
            Box::new(move |stream, rng| {
                scatter(stream, rng, [from, to], [hidden, top_k], placement)
            }),
        );
    }
    for (dtype, weight, hidden, top_k, placement) in [
        (Bf16, Fp32, 7168, 8, Padded),
        (Fp16, Bf16, 360, 10, Padded),
        (Bf16, Fp16, 8, 1, Padded),
        (Bf16, Fp32, 7168, 8, Far),
    ] {
        let name = format!("combine: {dtype} by {weight}, hidden {hidden}, top {top_k}");
        add(
            name,
            placement,
            Box::new(move |stream, rng| {
                combine(stream, rng, [dtype, weight], [hidden, top_k], placement)
            }),
        );
    }
    cases
}

/// Mostly valid ids with repeats, among every kind of id that names no expert.
pub(super) fn wild_ids(rng: &mut Rng, dtype: DType, [tokens, top_k, experts]: [usize; 3]) -> Host {
    // As an int64, the last would name expert 0 if it were cut to 32 bits.
    let bad = [-1.0, -1.0, -2.0, experts as f64, i32::MAX.into(), 2f64.powi(32)];
    Host::generate(dtype, &[tokens, top_k], || {
        if rng.u8(..8) == 0 { bad[rng.usize(..bad.len())] } else { rng.usize(..experts) as f64 }
    })
}

fn sort(
    stream: &mut Stream,
    rng: &mut Rng,
    dtype: DType,
    sizes: [usize; 3],
    placement: Placement,
) -> Outcome {
    let [tokens, top_k, experts] = sizes;
    stream.limit_sms(5)?;
    let ids = wild_ids(rng, dtype, sizes);
    let placed = Placed::new(stream, &ids, placement)?;
    let rows = Placed::poisoned(stream, Int32, &[tokens, top_k], placement)?;
    let ends = Placed::poisoned(stream, Int32, &[experts], Placement::Unaligned)?;
    let invalid = Placed::new(stream, &Host::new(Int32, &[1], [100.0]), Placement::Unaligned)?;
    moe::sort(stream, placed.view(), rows.view(), ends.view(), Some(invalid.view()))?;

    let ids: Vec<f64> = ids.iter().collect();
    let mut order: Vec<usize> =
        (0..ids.len()).filter(|&slot| (0.0..experts as f64).contains(&ids[slot])).collect();
    order.sort_by_key(|&slot| ids[slot] as usize);
    let mut expected = vec![-1.0; ids.len()];
    for (row, &slot) in order.iter().enumerate() {
        expected[slot] = row as f64;
    }
    ensure!(*rows.read(stream)?.values == expected, "the rows are not the stable order");
    let expected_ends = (0..experts)
        .map(|expert| order.partition_point(|&slot| ids[slot] as usize <= expert) as f64);
    ensure!(ends.read(stream)?.iter().eq(expected_ends), "the ends are wrong");
    let bad = ids.iter().filter(|&&id| id != -1.0).count() - order.len();
    let counted = invalid.read(stream)?.at(0, 0, 0) - 100.0;
    ensure!(counted == bad as f64, "{counted} ids were counted as invalid, not {bad}");
    ensure!(*placed.read(stream)?.values == ids, "the ids were changed");
    Ok(())
}

/// Distinct rows for the slots, but for some that lie outside the `tokens * top_k` rows.
fn shuffled_rows(rng: &mut Rng, tokens: usize, top_k: usize) -> Host {
    let slots = tokens * top_k;
    let mut rows: Vec<f64> = (0..slots)
        .map(|row| if row % 5 == 1 { [-1.0, slots as f64, -9e9][row % 3] } else { row as f64 })
        .collect();
    rng.shuffle(&mut rows);
    Host::new(Int32, &[tokens, top_k], rows)
}

fn scatter(
    stream: &mut Stream,
    rng: &mut Rng,
    [from, to]: [DType; 2],
    [hidden, top_k]: [usize; 2],
    placement: Placement,
) -> Outcome {
    const TOKENS: usize = 37;
    stream.limit_sms(1)?;
    let scaling = if from.is_fp8() { Scaling::Block } else { Scaling::None };
    let mut x = HostOperand::random(rng, from, &[TOKENS, hidden], scaling.format(), 3.0);
    x.values.fill_row(0, 2, 0.0);
    let rows = if top_k == 0 {
        Host::new(Int32, &[TOKENS, 1], (0..TOKENS).map(|row| row as f64))
    } else {
        shuffled_rows(rng, TOKENS, top_k)
    };
    let placed = PlacedOperand::new(stream, &x, placement, false)?;
    let placed_rows = Placed::new(stream, &rows, Placement::Unaligned)?;
    let out = PlacedOperand::poisoned(stream, to, &[rows.len(), hidden], placement)?;
    match top_k {
        0 => crate::quantize(stream, placed.values.view(), out.operand())?,
        _ => moe::scatter(stream, placed.operand(), placed_rows.view(), out.operand())?,
    }

    let result = out.read(stream)?;
    for row in 0..rows.len() {
        let Some(slot) = rows.iter().position(|target| target == row as f64) else {
            expect_untouched(&result, 0, row)?;
            continue;
        };
        let token = x.row(0, slot / top_k.max(1));
        if from == to {
            ensure!(result.row(0, row) == token, "row {row} is not a copy of its token");
        } else {
            compare_row(
                &result,
                0,
                row,
                &token.into_iter().map(Expected::exactly).collect::<Vec<_>>(),
            )?;
        }
    }
    Ok(())
}

fn combine(
    stream: &mut Stream,
    rng: &mut Rng,
    [dtype, weight]: [DType; 2],
    [hidden, top_k]: [usize; 2],
    placement: Placement,
) -> Outcome {
    const TOKENS: usize = 21;
    stream.limit_sms(1)?;
    let rows = shuffled_rows(rng, TOKENS, top_k);
    let is_live = |row: f64| (0.0..rows.len() as f64).contains(&row);
    let weights = Host::new(
        weight,
        &rows.shape,
        rows.iter().map(|row| if is_live(row) { rng.f64() } else { f64::NAN }),
    );
    let mut sorted = Host::normal(rng, dtype, &[rows.len(), hidden], 1.0);
    for unused in (0..rows.len()).filter(|&row| !rows.values.contains(&(row as f64))) {
        sorted.fill_row(0, unused, f64::NAN);
    }
    let shared = Host::normal(rng, dtype, &[TOKENS, hidden], 1.0);
    let (placed, placed_shared) =
        (Placed::new(stream, &sorted, placement)?, Placed::new(stream, &shared, placement)?);
    let (placed_rows, placed_weights) = (
        Placed::new(stream, &rows, Placement::Unaligned)?,
        Placed::new(stream, &weights, Placement::Unaligned)?,
    );

    for with_shared in [false, true] {
        let out = PlacedOperand::poisoned(stream, dtype, &[TOKENS, hidden], placement)?;
        let added = with_shared.then(|| placed_shared.view());
        moe::combine(
            stream,
            placed.view(),
            placed_rows.view(),
            Some(placed_weights.view()),
            added,
            out.values.view(),
        )?;
        let result = out.read(stream)?;
        for token in 0..TOKENS {
            let live = (0..top_k).filter(|&slot| is_live(rows.at(0, token, slot)));
            let factors: Vec<f64> = live
                .clone()
                .map(|slot| weights.at(0, token, slot))
                .chain([f64::from(with_shared)])
                .collect();
            let expected = (0..hidden).map(|column| {
                let terms =
                    live.clone().map(|slot| sorted.at(0, rows.at(0, token, slot) as usize, column));
                Expected::dot(
                    &terms.chain([shared.at(0, token, column)]).collect::<Vec<_>>(),
                    &factors,
                    Fp32,
                )
            });
            compare_row(&result, 0, token, &expected.collect::<Vec<_>>())?;
        }
    }
    Ok(())
}
