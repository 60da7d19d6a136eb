//! Reads pieces of stored matrices, in rows. Nothing is requantised.

use std::ops::Range;

use super::{checkpoint::Stored, layer::Share};
use crate::{
    DType::{self, E4m3fn, E4m3fnuz},
    Result,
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
}

/// How a matrix's elements lie in its tensor.
#[derive(Clone, Copy)]
pub(super) enum Order {
    Rows,
    /// Column by column, so many neighbouring columns at a time.
    Columns(usize),
    /// Each element is a byte of `count` nibbles, which lie in words with those of seven more rows.
    Nibbles {
        count: usize,
        is_awq: bool,
        is_by_columns: bool,
        offset: u8,
    },
}

/// One stored matrix.
#[derive(Clone, Copy)]
pub(super) struct Grid<'c> {
    pub from: Stored<'c>,
    /// Its place among those of its tensor.
    pub index: usize,
    /// Its rows and columns, whatever their order.
    pub sides: [usize; 2],
    pub order: Order,
}

impl Grid<'_> {
    /// The elements of these rows, which rise, and these columns, row by row.
    fn read(&self, rows: &[usize], columns: Range<usize>) -> Result<Vec<u8>> {
        let (Self { from, index, sides: [all_rows, pitch], order }, size) =
            (*self, self.from.dtype.size());
        let (Some(top), Some(bottom)) = (rows.first(), rows.last()) else { return Ok(Vec::new()) };
        let (count, first, length) = match order {
            Order::Rows => (
                all_rows * pitch,
                top * pitch + columns.start,
                (bottom - top) * pitch + columns.len(),
            ),
            Order::Columns(_) => (all_rows * pitch, 0, all_rows * pitch),
            Order::Nibbles { count, .. } => {
                let bytes = all_rows.div_ceil(8) * pitch * count * 4;
                (bytes, 0, bytes)
            }
        };
        let mut stored = vec![0; length * size];
        from.read(index * count + first, &mut stored)?;

        let mut bytes = vec![0; rows.len() * columns.len() * size];
        // Other orders go in strips, within which both sides stay in the cache.
        let strip = if matches!(order, Order::Rows) { columns.len().max(1) } else { 64 };
        for left in columns.clone().step_by(strip) {
            let strip = left..columns.end.min(left + strip);
            for (&row, to) in rows.iter().zip(bytes.chunks_mut(columns.len() * size)) {
                let to = &mut to[(left - columns.start) * size..][..strip.len() * size];
                match order {
                    Order::Rows => {
                        to.copy_from_slice(&stored[(row - top) * pitch * size..][..to.len()])
                    }
                    Order::Columns(run) => {
                        for (column, to) in strip.clone().zip(to.chunks_mut(size)) {
                            let at = (column / run * all_rows + row) * run + column % run;
                            to.iter_mut()
                                .zip(&stored[at * size..])
                                .for_each(|(to, byte)| *to = *byte);
                        }
                    }
                    Order::Nibbles { count, is_awq, is_by_columns, offset } => {
                        let place = if is_awq { row % 2 * 4 + row % 8 / 2 } else { row % 8 };
                        let nibble = |column: usize| {
                            let word = match is_by_columns {
                                true => column * all_rows.div_ceil(8) + row / 8,
                                false => row / 8 * pitch * count + column,
                            };
                            (stored[4 * word + place / 2] >> (place % 2 * 4)).wrapping_add(offset)
                                & 15
                        };
                        for (column, to) in strip.clone().zip(to) {
                            *to = (0..count)
                                .fold(0, |byte, i| byte | nibble(column * count + i) << (4 * i));
                        }
                    }
                }
            }
        }
        Ok(bytes)
    }
}

/// A matrix that is yet to be copied.
pub(super) enum Cut<'c> {
    /// Some rows and columns. What it holds and does not own is zero.
    Of(Grid<'c>, Axis, Share),
    /// One row of values that the loader has worked out.
    Given(Vec<f64>),
}

impl<'c> Cut<'c> {
    pub fn whole(from: Stored<'c>, sides: [usize; 2]) -> Self {
        let grid = Grid { from, index: 0, sides, order: Order::Rows };
        Self::Of(grid, Axis::whole(0..sides[0]), Axis::whole(0..sides[1]).share)
    }

    pub fn sides(&self) -> [usize; 2] {
        match self {
            Self::Of(_, rows, columns) => [rows.share.held.len(), columns.held.len()],
            Self::Given(values) => [1, values.len()],
        }
    }

    pub fn stored_type(&self) -> Option<DType> {
        if let Self::Of(grid, ..) = self { Some(grid.from.dtype) } else { None }
    }

    /// For small ones.
    pub fn values(&self) -> Result<Vec<f64>> {
        let dtype = match self {
            Self::Of(grid, ..) => grid.from.dtype,
            Self::Given(values) => return Ok(values.clone()),
        };
        Ok(self.bytes(dtype)?.chunks(dtype.size()).map(|it| dtype.decode(it)).collect())
    }

    pub fn bytes(&self, dtype: DType) -> Result<Vec<u8>> {
        let (grid, Axis { share: rows, step, phase }, Share { own, held }) = match self {
            Self::Of(grid, rows, columns) => (grid, rows, columns),
            Self::Given(values) => {
                let mut bytes = vec![0; values.len() * dtype.size()];
                bytes
                    .chunks_mut(dtype.size())
                    .zip(values)
                    .for_each(|(to, it)| dtype.encode(*it, to));
                return Ok(bytes);
            }
        };
        let (from, size) = (grid.from.dtype, grid.from.dtype.size());
        let mut bytes = grid
            .read(&Vec::from_iter(rows.own.clone().map(|row| row * step + phase)), own.clone())?;
        if (&rows.own, own) != (&rows.held, held) {
            let owned = std::mem::replace(&mut bytes, vec![0; rows.held.len() * held.len() * size]);
            for (row, source) in rows.own.clone().zip(owned.chunks(own.len().max(1) * size)) {
                let first = (row - rows.held.start) * held.len() + own.start - held.start;
                bytes[first * size..][..source.len()].copy_from_slice(source);
            }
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
