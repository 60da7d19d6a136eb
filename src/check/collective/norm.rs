//! The all-reduce with a residual add and RMSNorm.

use fastrand::Rng;

use crate::{
    DType, Device, Error, Operand, Stream,
    check::{
        Case, Outcome, ensure,
        host::Host,
        placed::{Placed, Placement},
        ranks::{self, on_ranks},
        reference::{Expected, largest_of},
    },
    collective::{Collectives, Options, RmsNorm},
    ops::{SCALE_BLOCK, Scaling},
};

const EPSILON: f64 = 1e-3;
const SCALINGS: [Scaling; 4] = [Scaling::None, Scaling::Block, Scaling::Row, Scaling::Tensor];

pub(super) fn cases() -> Vec<Case> {
    // The token counts take packets, the inbox and the staging area, which the largest outgrow.
    let sizes: [(usize, DType, usize, &[usize]); 5] = [
        (3, DType::Bf16, 4104, &[2, 17, 70, 1, 57, 58, 0]),
        (8, DType::Bf16, 7168, &[1, 3, 300, 33, 5, 33, 37]),
        (2, DType::Fp16, 8, &[5, 300, 1, 9, 1]),
        (1, DType::Bf16, 16_384, &[1, 9, 17, 2, 18]),
        (16, DType::Fp16, 2880, &[1, 7, 95, 2]),
    ];
    let case = |(index, (ranks, dtype, hidden, counts))| {
        let name = format!("collective norm on {ranks} ranks, {dtype}, hidden={hidden}");
        let body = move |stream: &mut Stream, rng: &mut Rng| {
            run(stream.device(), rng, ranks, dtype, hidden, counts)
        };
        Case { in_cover: index == 0, ..Case::new(name, body) }
    };
    let refusal = Case::new("collective norm out of step".into(), |it, _| out_of_step(it.device()));
    sizes.into_iter().enumerate().map(case).chain([refusal]).collect()
}

fn options(dtype: DType) -> Options {
    Options::new(&[dtype]).scratch_bytes(8 << 20).with_norm()
}

/// One call's inputs. Its first rows are those of every other call.
struct Batch {
    terms: Vec<Host>,
    residual: Host,
    scaling: Scaling,
}

fn run(
    device: &Device,
    rng: &mut Rng,
    ranks: usize,
    dtype: DType,
    hidden: usize,
    counts: &[usize],
) -> Outcome {
    let (weight, seed) = (Host::normal(rng, dtype, &[hidden], 1.0), rng.u64(..));
    let offset = if dtype == DType::Fp16 { 1.0 } else { 0.0 };
    let batch = |(index, &tokens): (usize, &usize)| {
        let rows = |who: usize| {
            Host::normal(&mut Rng::with_seed(seed ^ who as u64), dtype, &[tokens, hidden], 1.0)
        };
        let scaling = SCALINGS[index.saturating_sub(2) % 4];
        Batch { terms: (0..ranks).map(rows).collect(), residual: rows(ranks), scaling }
    };
    let batches = Vec::from_iter(counts.iter().enumerate().map(batch));
    let results = on_ranks(device, ranks, ranks::deadlines(device), |group, stream| {
        let collectives = Collectives::new(group, stream, &options(dtype))?;
        let weight = Placed::new(stream, &weight, Placement::Dense)?;
        let call = |Batch { terms, residual, scaling }: &Batch| -> Outcome<[Host; 3]> {
            let tokens = residual.extents()[1];
            let input = Placed::new(stream, &terms[group.rank()], Placement::Padded)?;
            let residual = Placed::new(stream, residual, Placement::Padded)?;
            let narrow =
                Placed::poisoned(stream, device.fp8(), &[tokens, hidden], Placement::Padded)?;
            let shape: &[usize] = match scaling {
                Scaling::Block => &[tokens, hidden.div_ceil(SCALE_BLOCK)],
                Scaling::Row => &[tokens, 1],
                _ => &[1],
            };
            let scales = Host::generate(DType::Fp32, shape, || 0.05);
            let scales = Placed::new(stream, &scales, Placement::Unaligned)?;
            let (out, written) = match scaling {
                Scaling::None => (input.view().into(), &input),
                _ => (Operand::scaled(narrow.view(), scales.view()), &narrow),
            };
            let norm = RmsNorm::new(residual.view(), weight.view(), EPSILON as f32);
            group.together("preparing", Ok(()))?;
            let launched =
                collectives.all_reduce_norm(stream, input.view(), &norm.weight_offset(offset), out);
            group.together("finishing", launched.and(stream.synchronize()).and(group.check()))?;
            Ok([residual.read(stream)?, written.read(stream)?, scales.read(stream)?])
        };
        batches.iter().map(call).collect::<Outcome<Vec<_>>>()
    })?;

    let weights = Vec::from_iter(weight.iter().map(|it| it + f64::from(offset)));
    let bits = |host: &Host| Vec::from_iter(host.iter().map(f64::to_bits));
    for (index, batch) in batches.iter().enumerate() {
        compare(batch, &weights, &results[0][index])?;
        let is_alike = |own: &Vec<[Host; 3]>| {
            own[index].each_ref().map(bits) == results[0][index].each_ref().map(bits)
        };
        ensure!(results.iter().all(is_alike), "the ranks differ in call {index}");
        if batch.scaling == Scaling::None && counts[index] > 0 {
            let [first, own] = [0, index].map(|call| results[0][call][1].row(0, 0));
            ensure!(first == own, "among {} tokens the first has another result", counts[index]);
        }
    }
    Ok(())
}

fn compare(batch: &Batch, weights: &[f64], [residual, out, scales]: &[Host; 3]) -> Outcome {
    let ([_, tokens, hidden], dtype) = (residual.extents(), residual.dtype);
    let rounded = |values: Vec<f32>| Host::new(dtype, &[hidden], values.into_iter().map(f64::from));
    for token in 0..tokens {
        let add = |sums: Vec<f32>, term: &Host| {
            Vec::from_iter(sums.iter().zip(term.row(0, token)).map(|(sum, it)| sum + it as f32))
        };
        let sums = rounded(batch.terms.iter().fold(vec![0.0; hidden], add));
        let added = rounded(add(sums.iter().map(|it| it as f32).collect(), &batch.residual));
        ensure!(
            added.row(0, 0) == residual.row(0, token),
            "the residual of token {token} is wrong"
        );

        let root = (added.iter().map(|it| it * it).sum::<f64>() / hidden as f64 + EPSILON).sqrt();
        let exact =
            Vec::from_iter(added.iter().zip(weights).map(|(it, weight)| it / root * weight));
        let width = if batch.scaling == Scaling::Block { SCALE_BLOCK } else { hidden };
        let got = out.row(0, token);
        for (block, (exact, got)) in exact.chunks(width).zip(got.chunks(width)).enumerate() {
            let scale = match batch.scaling {
                Scaling::None => 1.0,
                Scaling::Tensor => f64::from(0.05f32),
                _ => {
                    let largest = exact.iter().fold(0.0, |most, it| it.abs().max(most));
                    let (scale, most) = (scales.at(0, token, block), largest_of(out.dtype));
                    let is_right = (scale * most / largest - 1.0).abs() < 1e-5;
                    ensure!(is_right, "token {token} has the scale {scale} for {largest}");
                    scale
                }
            };
            for (&exact, &got) in exact.iter().zip(got) {
                let is_near = Expected { value: exact, slack: 1e-5 * exact.abs() }.admits(
                    got * scale,
                    out.dtype,
                    scale,
                );
                ensure!(is_near, "token {token} of {tokens} has {got} x {scale} for {exact}");
            }
        }
    }
    Ok(())
}

/// The last rank has one token more, or none.
fn out_of_step(device: &Device) -> Outcome {
    for odd in [3, 0] {
        on_ranks(device, 3, ranks::deadlines(device), |group, stream| {
            let collectives = Collectives::new(group, stream, &options(DType::Bf16))?;
            let tokens = if group.rank() == 2 { odd } else { 2 };
            let new =
                |shape: &[usize]| Placed::poisoned(stream, DType::Bf16, shape, Placement::Dense);
            let (x, residual, weight) = (new(&[tokens, 64])?, new(&[tokens, 64])?, new(&[64])?);
            let norm = RmsNorm::new(residual.view(), weight.view(), 0.0);
            group.together("preparing", Ok(()))?;
            let launched = collectives.all_reduce_norm(stream, x.view(), &norm, x.view());
            let told = launched.and(stream.synchronize()).and(group.check());
            group.share("waiting", Ok(()))?;
            let says_why = |error: &Error| error.to_string().contains("another call");
            ensure!(told.as_ref().is_err_and(says_why), "it ended with {told:?}");
            Ok(())
        })?;
    }
    Ok(())
}
