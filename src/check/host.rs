//! Tensors on the host, held exactly in f64.

use std::{f64::consts::TAU, sync::Arc};

use fastrand::Rng;

use super::coded::Coding;
use crate::{
    DType,
    ops::{Format, SCALE_BLOCK, format::Element},
};

/// Row-major values that are all representable in `dtype`.
#[derive(Clone, Debug)]
pub(crate) struct Host {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Repeated if the shape holds more, so that gigabytes of weights need no gigabytes here.
    pub values: Arc<Vec<f64>>,
}

/// A prime, so that no two rows of a repeating tensor are alike.
const MAX_DISTINCT: usize = 1_048_573;

pub(crate) fn normal(rng: &mut Rng) -> f64 {
    (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos()
}

impl Host {
    pub fn new(dtype: DType, shape: &[usize], values: impl IntoIterator<Item = f64>) -> Self {
        let round = |value| {
            let bytes = &mut [0; 8][..dtype.size()];
            dtype.encode(value, bytes);
            dtype.decode(bytes)
        };
        Self {
            dtype,
            shape: shape.into(),
            values: Arc::new(values.into_iter().map(round).collect()),
        }
    }

    pub fn generate(dtype: DType, shape: &[usize], value: impl FnMut() -> f64) -> Self {
        let count = shape.iter().product::<usize>().min(MAX_DISTINCT);
        Self::new(dtype, shape, std::iter::repeat_with(value).take(count))
    }

    pub fn normal(rng: &mut Rng, dtype: DType, shape: &[usize], deviation: f64) -> Self {
        Self::generate(dtype, shape, || deviation * normal(rng))
    }

    /// The shape as (batches, rows, columns).
    pub fn extents(&self) -> [usize; 3] {
        let mut extents = [1; 3];
        extents[3 - self.shape.len()..].copy_from_slice(&self.shape);
        extents
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn iter(&self) -> impl Iterator<Item = f64> {
        self.values.iter().copied().cycle().take(self.len())
    }

    pub fn at(&self, batch: usize, row: usize, column: usize) -> f64 {
        let [_, rows, columns] = self.extents();
        self.values[((batch * rows + row) * columns + column) % self.values.len()]
    }

    pub fn row(&self, batch: usize, row: usize) -> Vec<f64> {
        let [_, rows, columns] = self.extents();
        let start = (batch * rows + row) * columns % self.values.len().max(1);
        self.values[start..]
            .iter()
            .chain(self.values.iter().cycle())
            .take(columns)
            .copied()
            .collect()
    }

    /// Sets every element of a row to a value that `dtype` can hold.
    pub fn fill_row(&mut self, batch: usize, row: usize, value: f64) {
        if self.values.len() < self.len() {
            self.values = Arc::new(self.iter().collect());
        }
        let [_, rows, columns] = self.extents();
        Arc::make_mut(&mut self.values)[(batch * rows + row) * columns..][..columns].fill(value);
    }

    pub fn rounded(&self, dtype: DType) -> Self {
        Self::new(dtype, &self.shape, self.values.iter().copied())
    }

    /// Each `run` of its rows, followed by as many of `other`.
    fn interleaved(&self, other: &Self, run: usize) -> Self {
        let [batches, rows, columns] = self.extents();
        let row = |index: usize| {
            let own = index / (2 * run) * run + index % run;
            [self, other][index / run % 2].row(own / rows, own % rows)
        };
        Self::new(self.dtype, &[batches, 2 * rows, columns], (0..2 * batches * rows).flat_map(row))
    }

    /// The last two dimensions exchanged.
    pub fn transposed(&self) -> Self {
        let [batches, rows, columns] = self.extents();
        let mut shape = self.shape.clone();
        shape.swap(self.shape.len() - 2, self.shape.len() - 1);
        let values = (0..batches * rows * columns)
            .map(|i| self.at(i / (rows * columns), i % rows, i / rows % columns));
        Self { dtype: self.dtype, shape, values: Arc::new(values.collect()) }
    }

    pub fn encode(&self, values: impl Iterator<Item = f64>) -> Vec<u8> {
        let mut bytes = Vec::new();
        for value in values {
            let start = bytes.len();
            bytes.resize(start + self.dtype.size(), 0);
            self.dtype.encode(value, &mut bytes[start..]);
        }
        bytes
    }
}

/// Values with their scales.
#[derive(Clone, Debug)]
pub(crate) struct HostOperand {
    pub values: Host,
    pub scales: Option<Host>,
    /// Rows and columns that share a scale.
    block: (usize, usize),
    /// Whether its e8m0 scales are stored four to an int32.
    has_packed_scales: bool,
    /// What the values stand for, if they are the codes of a packed format.
    pub coding: Option<Arc<Coding>>,
}

impl HostOperand {
    /// Random values whose real size is about `deviation`. Scales differ by a factor of up to four,
    /// so that a scale taken from the wrong place shows.
    pub fn random(
        rng: &mut Rng,
        dtype: DType,
        shape: &[usize],
        format: Format,
        deviation: f64,
    ) -> Self {
        const FP8_DEVIATION: f64 = 64.0;
        match format.element {
            Element::Half => return Host::normal(rng, dtype, shape, deviation).into(),
            Element::Code { .. } => {
                let (codes, coding) = Coding::random(rng, dtype, shape, format, deviation);
                return Self { coding: Some(coding.into()), ..codes.into() };
            }
            Element::Fp8 => {}
        }
        let block = (format.block[0], format.block[1]);
        let values = Host::normal(rng, dtype, shape, FP8_DEVIATION);
        let [_, rows, columns] = values.extents();
        let blocks = [rows.div_ceil(block.0), columns.div_ceil(block.1)];
        let shape = [&shape[..shape.len() - 2], &blocks].concat();
        let scales = Host::generate(DType::Fp32, &shape, || {
            deviation / FP8_DEVIATION * (2.0 * rng.f64() - 1.0).exp2()
        });
        Self { scales: Some(scales), block, ..values.into() }
    }

    /// With its scales rounded to a type as the templates name it.
    pub fn with_scales_in(self, dtype: DType) -> Self {
        let element =
            if matches!(dtype, DType::Uint8 | DType::Int32) { DType::E8m0 } else { dtype };
        let scales = self.scales.as_ref().map(|scales| scales.rounded(element));
        Self { scales, has_packed_scales: dtype == DType::Int32, ..self }
    }

    /// The scales as a kernel is given them.
    pub fn stored_scales(&self) -> Option<Host> {
        let scales = self.scales.as_ref()?;
        if !self.has_packed_scales {
            return Some(scales.clone());
        }
        let ([batches, rows, columns], mut shape) = (scales.extents(), scales.shape.clone());
        *shape.last_mut()? = columns.div_ceil(4);
        let words = (0..batches * rows).flat_map(|index| {
            let mut bytes = scales.encode(scales.row(index / rows, index % rows).into_iter());
            bytes.resize(columns.next_multiple_of(4), u8::MAX);
            Vec::from_iter(bytes.chunks(4).map(|word| DType::Int32.decode(word)))
        });
        Some(Host::new(DType::Int32, &shape, words))
    }

    /// One operand whose values change between the two every eight rows. Its scales do not.
    pub fn interleaved([gate, up]: [&Self; 2]) -> Self {
        let scales = gate.scales.as_ref().zip(up.scales.as_ref());
        Self {
            values: gate.values.interleaved(&up.values, 8),
            scales: scales.map(|(gate, up)| gate.interleaved(up, gate.extents()[1])),
            ..gate.clone()
        }
    }

    /// A result and what was written or given with it.
    pub fn result(values: Host, scales: Option<Host>) -> Self {
        let is_single = scales.as_ref().is_some_and(|scales| scales.shape == [1]);
        Self {
            scales,
            block: if is_single { (usize::MAX, usize::MAX) } else { (1, SCALE_BLOCK) },
            ..values.into()
        }
    }

    /// The scales that a GEMM writes.
    pub fn block_scales(&self) -> Option<&Host> {
        self.scales.as_ref().filter(|_| self.block.0 == 1)
    }

    /// Activations with a scale for each 1x128 block, if there are scales.
    pub fn blockwise(values: Host, scales: Option<Host>) -> Self {
        Self { values, scales, block: (1, SCALE_BLOCK), has_packed_scales: false, coding: None }
    }

    /// One row, dequantised.
    pub fn row(&self, batch: usize, row: usize) -> Vec<f64> {
        let mut values = self.values.row(batch, row);
        if let Some(coding) = &self.coding {
            coding.decode(batch, row, &mut values);
        }
        if let Some(scales) = &self.scales {
            for (block, values) in values.chunks_mut(self.block.1).enumerate() {
                let scale = scales.at(batch, row / self.block.0, block);
                values.iter_mut().for_each(|value| *value *= scale);
            }
        }
        values
    }

    /// These rows of activations, in this order.
    pub fn with_rows(&self, rows: &[usize]) -> Self {
        let of = |host: &Host| {
            let shape = [rows.len(), host.extents()[2]];
            Host::new(host.dtype, &shape, rows.iter().flat_map(|&row| host.row(0, row)))
        };
        Self { values: of(&self.values), scales: self.scales.as_ref().map(of), ..self.clone() }
    }

    /// Fills a row, and the scales that are its alone, with NaN.
    pub fn spoil_row(&mut self, batch: usize, row: usize) {
        self.values.fill_row(batch, row, f64::NAN);
        if let Some(scales) = self.scales.as_mut().filter(|_| self.block.0 == 1) {
            scales.fill_row(batch, row, f64::NAN);
        }
    }
}

impl From<Host> for HostOperand {
    fn from(values: Host) -> Self {
        Self::blockwise(values, None)
    }
}
