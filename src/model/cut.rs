//! Copies pieces of stored matrices to a device. Nothing is requantised.

use std::ops::Range;

use super::{checkpoint::Stored, layer::Share};
use crate::{
    DType::{self, E4m3fn, E4m3fnuz, Fp32, Uint8},
    Result, Stream, Tensor, TensorView,
    device::Rows,
    ops::packed::Packed,
};

/// The rows or the columns that are taken from a stored matrix.
#[derive(Clone)]
pub(super) struct Axis {
    pub share: Share,
    /// Entry i lies at `i * step + phase`.
    pub step: usize,
    pub phase: usize,
}

impl Axis {
    pub fn of(share: Share) -> Self {
        Self { share, step: 1, phase: 0 }
    }

    pub fn whole(range: Range<usize>) -> Self {
        Self::of(Share { own: range.clone(), held: range })
    }

    /// The scales of a share.
    pub fn blocks(share: &Share, block: usize) -> Self {
        Self::whole(share.held.start / block..share.held.end.div_ceil(block))
    }

    /// Of a tensor that holds several matrices of `rows`.
    pub fn within(self, matrix: usize, rows: usize) -> Self {
        Self { phase: self.phase + matrix * rows, ..self }
    }
}

/// A matrix that is yet to be copied. What it holds and does not own is zero.
pub(super) struct Cut<'c> {
    from: Stored<'c>,
    /// Elements of a stored row.
    pitch: usize,
    rows: Axis,
    columns: Share,
}

impl<'c> Cut<'c> {
    pub fn new(from: Stored<'c>, pitch: usize, rows: Axis, columns: Axis) -> Self {
        Self { from, pitch, rows, columns: columns.share }
    }

    pub fn sides(&self) -> [usize; 2] {
        [self.rows.share.held.len(), self.columns.held.len()]
    }

    fn bytes(&self, dtype: DType) -> Result<Vec<u8>> {
        let (Axis { share: rows, step, phase }, Share { own, held }) = (&self.rows, &self.columns);
        let (from, size) = (self.from.dtype, self.from.dtype.size());
        let mut bytes = vec![0; rows.held.len() * held.len() * size];
        let pitch = step * self.pitch;
        let span = rows.own.len().checked_sub(1).map_or(0, |last| last * pitch + own.len());
        let mut stored = vec![0; span * size];
        self.from.read(rows.own.start * pitch + phase * self.pitch + own.start, &mut stored)?;
        for row in rows.own.clone() {
            let source = &stored[(row - rows.own.start) * pitch * size..];
            let first = (row - rows.held.start) * held.len() + own.start - held.start;
            bytes[first * size..][..own.len() * size].copy_from_slice(&source[..own.len() * size]);
        }
        if (from, dtype) == (E4m3fn, E4m3fnuz) {
            // The same bits mean half as much, but for negative zero and NaN.
            let convert = |code: u8| {
                if code & 0x7f == 0x7f {
                    0x80
                } else if code == 0x80 {
                    0
                } else {
                    code
                }
            };
            bytes.iter_mut().for_each(|code| *code = convert(*code));
        } else if from != dtype {
            let mut converted = vec![0; bytes.len() / size * dtype.size()];
            for (to, element) in converted.chunks_mut(dtype.size()).zip(bytes.chunks(size)) {
                dtype.encode(from.decode(element), to);
            }
            return Ok(converted);
        }
        Ok(bytes)
    }
}

pub(super) enum Content<'c> {
    /// One for each expert.
    Plain(Vec<Cut<'c>>),
    /// FP8 scales, for values that are halved on their way to e4m3fnuz.
    Doubled(Vec<Cut<'c>>),
    /// Codes and scales.
    Packed(Packed, Vec<[Cut<'c>; 2]>),
}

/// One tensor of a loaded layer.
pub(crate) struct Part<'c> {
    /// Such as `experts.up.scales`.
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub(super) content: Content<'c>,
}

impl Part<'_> {
    /// The bytes of each cut in turn, read when they are asked for.
    pub(super) fn read(&self) -> Box<dyn Iterator<Item = Result<Vec<u8>>> + '_> {
        let doubled = |bytes: Vec<u8>| {
            let scales = bytes.as_chunks().0.iter().map(|scale| f32::from_le_bytes(*scale));
            scales.flat_map(|scale| (2.0 * scale).to_le_bytes()).collect()
        };
        match &self.content {
            Content::Plain(cuts) => Box::new(cuts.iter().map(|cut| cut.bytes(self.dtype))),
            Content::Doubled(cuts) => {
                Box::new(cuts.iter().map(move |cut| cut.bytes(Fp32).map(doubled)))
            }
            Content::Packed(packed, pairs) => {
                let types = [Uint8, packed.format().scale].into_iter().cycle();
                Box::new(pairs.iter().flatten().zip(types).map(|(cut, dtype)| cut.bytes(dtype)))
            }
        }
    }

    /// `to` has been checked against it, and `pieces` are those of [`read`](Self::read).
    pub(super) fn write(
        &self,
        stream: &Stream,
        to: TensorView<'_>,
        pieces: impl Iterator<Item = Result<Vec<u8>>>,
    ) -> Result<()> {
        let Content::Packed(packed, pairs) = &self.content else {
            return pieces.enumerate().try_for_each(|(index, bytes)| {
                let bytes = bytes?;
                let rows = Rows::one(to.address + (index * bytes.len()) as u64, bytes.len());
                // SAFETY: `to` is contiguous memory of this device, and its shape is that of the cuts.
                unsafe { stream.device().backend().upload(stream.handle(), rows, &bytes) }
            });
        };
        let codes = Tensor::unfilled(stream, Uint8, &pairs[0][0].sides())?;
        let scales = Tensor::unfilled(stream, packed.format().scale, &pairs[0][1].sides())?;
        for (index, bytes) in pieces.enumerate() {
            if index % 2 == 0 {
                codes.write_bytes(stream, &bytes?)?;
            } else {
                scales.write_bytes(stream, &bytes?)?;
                packed.pack(stream, [codes.view(), scales.view(), to.select(index / 2)?])?;
            }
        }
        stream.synchronize()
    }
}
