//! One rank's dispatch and combine, compared byte for byte, untouched rows included.

use super::reference::{self, GIVEN_SCALE, Row, Traffic, Wire, encode};
use crate::{
    DType, Operand, Result, Stream, Tensor, TensorView,
    check::{Outcome, ensure},
    device::Rows,
    ep::{Combine, Dispatch, Exchange, Handle, Options},
    ops::SCALE_BLOCK,
};

/// NaN in 16 bits and in fp32.
const POISON: u8 = 0xff;

#[derive(Clone, Copy, Debug)]
pub(super) struct Manner {
    pub wire: Wire,
    pub is_contiguous: bool,
    pub is_split: bool,
    pub is_zero_copy: bool,
    /// int64 ids, 16-bit weights and a graph.
    pub is_wide: bool,
    pub masks: bool,
}

/// A tensor, and the bytes that it must hold in the end.
struct Watched {
    name: &'static str,
    tensor: Tensor,
    expected: Vec<u8>,
}

impl Watched {
    fn new(
        stream: &Stream,
        name: &'static str,
        dtype: DType,
        shape: &[usize],
        byte: u8,
    ) -> Result<Self> {
        let tensor = Tensor::unfilled(stream, dtype, shape)?;
        let expected = vec![byte; tensor.view().span()];
        tensor.write_bytes(stream, &expected).map(|()| Self { name, tensor, expected })
    }

    /// From element `index` on.
    fn expect(&mut self, index: usize, bytes: &[u8]) {
        self.expected[index * self.tensor.view().dtype().size()..][..bytes.len()]
            .copy_from_slice(bytes);
    }

    fn check(&self, stream: &Stream) -> Outcome {
        let (got, dtype) = (self.tensor.to_bytes(stream)?, self.tensor.view().dtype());
        if got != self.expected {
            let pairs = got.chunks(dtype.size()).zip(self.expected.chunks(dtype.size()));
            for (index, (got, expected)) in pairs.enumerate() {
                ensure!(
                    got == expected,
                    "element {index} of {} is {:e}, not {:e}",
                    self.name,
                    dtype.decode(got),
                    dtype.decode(expected)
                );
            }
        }
        Ok(())
    }
}

fn filled(stream: &Stream, dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Tensor> {
    let tensor = Tensor::unfilled(stream, dtype, shape)?;
    tensor.write_bytes(stream, bytes).map(|()| tensor)
}

fn integers(stream: &Stream, dtype: DType, shape: &[usize], values: &[i64]) -> Result<Tensor> {
    let bytes = values.iter().flat_map(|it| it.to_le_bytes().into_iter().take(dtype.size()));
    filled(stream, dtype, shape, &Vec::from_iter(bytes))
}

/// What a rank must receive. The scales are column-major within each part.
struct Arrival {
    out: Watched,
    scales: Watched,
    sources: Watched,
    counts: Watched,
    runs: Watched,
    received: Watched,
    /// The experts' results, in the same rows.
    results: Vec<u8>,
}

impl Arrival {
    fn new(
        stream: &Stream,
        exchange: &Exchange,
        traffic: &Traffic,
        manner: Manner,
    ) -> Result<Self> {
        let (Options { hidden, dtype, .. }, fp8) = (traffic.options, stream.device().fp8());
        let (rank, ranks, experts) =
            (exchange.group().rank(), traffic.batches.len(), traffic.local_experts());
        let area = exchange.area(manner.is_contiguous)?;
        let ([parts, part_rows, _], shape) = (area.extents(), area.shape());
        let (scale_type, per_word) = match manner.wire {
            Wire::PackedExponents => (DType::Int32, 4),
            _ => (DType::Fp32, 1),
        };
        let words = hidden.div_ceil(per_word * SCALE_BLOCK);
        let poisoned =
            |name, dtype, shape: &[usize]| Watched::new(stream, name, dtype, shape, POISON);
        let mut this = Self {
            out: poisoned("out", if manner.wire == Wire::Plain { dtype } else { fp8 }, shape)?,
            scales: poisoned("scales", scale_type, &[parts, words, part_rows][3 - shape.len()..])?,
            sources: poisoned("sources", DType::Int32, &shape[..shape.len() - 1])?,
            counts: poisoned("counts", DType::Int32, &[experts])?,
            runs: poisoned("runs", DType::Int64, &[experts, ranks])?,
            received: Watched::new(stream, "received", DType::Int32, &[experts], 1)?,
            results: vec![POISON; area.span()],
        };

        let (all, mut next) = (traffic.rows(rank), 0usize);
        for expert in 0..experts {
            let part = if manner.is_contiguous { 0 } else { expert };
            next *= usize::from(manner.is_contiguous);
            let start = next;
            for sender in 0..ranks {
                let run =
                    all.iter().filter(|it| it.expert % experts == expert && it.sender == sender);
                let described = (next as i64) << 32 | run.clone().count() as i64;
                this.runs.expect(expert * ranks + sender, &described.to_le_bytes());
                for &row @ Row { token, .. } in run {
                    let (token_values, at) =
                        (&traffic.batches[sender].tokens[token], part * part_rows + next);
                    let (bytes, scales) = match manner.wire {
                        Wire::Plain => (encode(dtype, token_values.iter().copied()), Vec::new()),
                        wire => reference::cast(token_values, fp8, wire),
                    };
                    this.out.expect(at * hidden, &bytes);
                    this.sources.expect(at, &(token as i32).to_le_bytes());
                    for (word, scales) in scales
                        .chunks(per_word)
                        .enumerate()
                        .filter(|_| manner.wire != Wire::GivenScale)
                    {
                        let exponent = |index| {
                            scales.get(index).map_or(0, |it: &f32| (it.log2() + 127.0) as u8)
                        };
                        let bytes = if per_word == 1 {
                            scales[0].to_le_bytes()
                        } else {
                            [0, 1, 2, 3].map(exponent)
                        };
                        this.scales.expect((part * words + word) * part_rows + next, &bytes);
                    }
                    this.results[at * hidden * 2..][..hidden * 2]
                        .copy_from_slice(&encode(dtype, traffic.result(rank, row)));
                    next += 1;
                }
            }
            this.counts.expect(expert, &(next as i32).to_le_bytes());
            this.received.expect(expert, &(0x0101_0101 + (next - start) as i32).to_le_bytes());
        }
        Ok(this)
    }
}

/// All ranks call this, an absent one too.
pub(super) fn run(
    stream: &Stream,
    exchange: &Exchange,
    traffic: &Traffic,
    manner: Manner,
) -> Outcome {
    let (group, Options { top_k, hidden, dtype, .. }) = (exchange.group(), traffic.options);
    let (batch, ranks, fp8) = (&traffic.batches[group.rank()], group.size(), stream.device().fp8());
    let (tokens, arrival) = (batch.tokens.len(), Arrival::new(stream, exchange, traffic, manner)?);
    let floats = |dtype, columns, rows: &[Vec<f32>]| {
        filled(stream, dtype, &[tokens, columns], &encode(dtype, rows.concat()))
    };

    let plain = floats(dtype, hidden, &batch.tokens)?;
    let (bytes, scales): (Vec<_>, Vec<_>) =
        batch.tokens.iter().map(|it| reference::cast(it, fp8, Wire::Cast)).unzip();
    let quantized = filled(stream, fp8, &[tokens, hidden], &bytes.concat())?;
    let scales = floats(DType::Fp32, hidden.div_ceil(SCALE_BLOCK), &scales)?;
    let given = Tensor::from_values(stream, DType::Fp32, &[1], &[GIVEN_SCALE])?;
    let (id_type, weight_type) =
        if manner.is_wide { (DType::Int64, dtype) } else { (DType::Int32, DType::Fp32) };
    let ids = integers(stream, id_type, &[tokens, top_k], &batch.ids.concat())?;
    let weights = floats(weight_type, top_k, &batch.weights)?;
    let map = traffic
        .map
        .as_ref()
        .map(|map| integers(stream, DType::Int32, &[map.len()], map))
        .transpose()?;
    let places = Tensor::zeros(stream, DType::Int32, &[tokens, top_k])?;
    let waited = Tensor::zeros(stream, DType::Int64, &[ranks])?;
    let area = exchange.area(manner.is_contiguous)?;
    let own_results = (!manner.is_zero_copy)
        .then(|| filled(stream, dtype, area.shape(), &arrival.results))
        .transpose()?;
    let in_area = if manner.is_zero_copy { &arrival.results } else { &vec![POISON; area.span()] };
    // SAFETY: the area is that much memory of this device, and no rank is in a call.
    unsafe {
        stream.device().backend().upload(
            stream.handle(),
            Rows::one(area.address, area.span()),
            in_area,
        )?
    };

    let mut invalid = Watched::new(stream, "invalid_ids", DType::Int32, &[1], 0)?;
    let bad = batch.ids.concat().into_iter().filter(|&id| traffic.expert(id) == Err(true)).count();
    invalid.expect(0, &(bad as i32).to_le_bytes());
    let mut masked = Watched::new(stream, "masked", DType::Int32, &[ranks], 0)?;
    traffic.absent.into_iter().for_each(|rank| masked.expect(rank, &[1]));
    let mut combined =
        Watched::new(stream, "the combined tokens", dtype, &[tokens, hidden], POISON)?;
    combined.expected =
        encode(dtype, (0..tokens).flat_map(|token| traffic.combined(group.rank(), token)));

    let x = if manner.wire == Wire::AlreadyFp8 {
        Operand::scaled(&quantized, &scales)
    } else {
        (&plain).into()
    };
    let out = match manner.wire {
        Wire::Plain => (&arrival.out.tensor).into(),
        Wire::GivenScale => Operand::scaled(&arrival.out.tensor, &given),
        _ => Operand::scaled(&arrival.out.tensor, arrival.scales.tensor.view().transposed()),
    };
    let handle = Handle::new(&places, &arrival.runs.tensor);
    let mut dispatch = Dispatch::new(x, &ids, out, &arrival.counts.tensor, handle)
        .sources(&arrival.sources.tensor)
        .received(&arrival.received.tensor)
        .invalid_ids(&invalid.tensor)
        .waited(&waited);
    dispatch.expert_map = map.as_ref().map(TensorView::from);
    if manner.wire == Wire::RoundedScales {
        dispatch = dispatch.round_scales();
    }
    let results = own_results.as_ref().map_or(area, TensorView::from);
    let mut combine = Combine::new(results, Some(weights.view()), handle, &combined.tensor);
    if manner.masks {
        (dispatch, combine) = (dispatch.masked(&masked.tensor), combine.masked(&masked.tensor));
    }
    let calls = || {
        if manner.is_split {
            exchange.send_dispatch(stream, &dispatch)?.receive(stream)?;
            exchange.send_combine(stream, &combine)?.receive(stream)
        } else {
            exchange.dispatch(stream, &dispatch)?;
            // A handle serves any number of times.
            (0..2).try_for_each(|_| exchange.combine(stream, &combine))
        }
    };
    let graph =
        group.together("preparing", manner.is_wide.then(|| stream.capture(calls)).transpose())?;
    if traffic.absent == Some(group.rank()) {
        return Ok(group.together("finishing", Ok(()))?);
    }
    let launched = graph.as_ref().map_or_else(calls, |graph| graph.replay(stream));
    group.together("finishing", launched.and(stream.synchronize()).and(group.check()))?;

    let Arrival { out, scales, sources, counts, runs, received, .. } = &arrival;
    for watched in [counts, runs, sources, out, scales, received, &invalid, &masked, &combined] {
        watched.check(stream)?;
    }
    let waits = waited.to_values(stream)?;
    let longest = group.deadline().as_nanos() as f64;
    let is_plausible = |(rank, wait): (usize, &f64)| {
        *wait >= 0.0 && (*wait > longest) == (Some(rank) == traffic.absent)
    };
    ensure!(waits.iter().enumerate().all(is_plausible), "the waits were {waits:?} ns");
    Ok(())
}
