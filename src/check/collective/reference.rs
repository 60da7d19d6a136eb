//! Sums over ranks on the CPU.

use crate::{
    DType,
    collective::{Accumulation, Algorithm},
};

/// What an all-reduce must give.
#[derive(Clone, Debug)]
pub(crate) struct Sums {
    dtype: DType,
    pub bytes: Vec<u8>,
    /// Before the last rounding.
    pub unrounded: Vec<f64>,
    /// How far another order of fp32 additions can stray.
    slack: Vec<f64>,
}

fn round(dtype: DType, value: f64) -> f64 {
    let bytes = &mut [0; 8][..dtype.size()];
    dtype.encode(value, bytes);
    dtype.decode(bytes)
}

impl Sums {
    /// Adds from rank 0 up.
    pub fn new(dtype: DType, accumulation: Accumulation, inputs: &[impl AsRef<[u8]>]) -> Self {
        Self::on_nodes(dtype, accumulation, inputs, 1)
    }

    /// Adds each node's ranks so, and then the nodes' sums, as they are when they have travelled.
    pub fn on_nodes(
        dtype: DType,
        accumulation: Accumulation,
        inputs: &[impl AsRef<[u8]>],
        nodes: usize,
    ) -> Self {
        let travel = |sum: f64| match dtype {
            _ if nodes == 1 => sum,
            DType::Int32 | DType::Uint8 => sum,
            _ => round(if dtype.size() == 1 { DType::Fp16 } else { dtype }, sum),
        };
        let (size, accumulator) = (dtype.size(), accumulation.of(dtype));
        let add = |sum: f64, term: f64| match dtype {
            DType::Int32 => (sum as i32).wrapping_add(term as i32).into(),
            DType::Uint8 => (sum + term) % 256.0,
            _ => round(accumulator, (sum as f32 + term as f32).into()),
        };
        let bytes = vec![0; inputs[0].as_ref().len()];
        let mut sums = Self { dtype, bytes, unrounded: Vec::new(), slack: Vec::new() };
        for (index, element) in sums.bytes.chunks_exact_mut(size).enumerate() {
            let terms = inputs.iter().map(|it| dtype.decode(&it.as_ref()[index * size..][..size]));
            let size = inputs.len() / nodes;
            let of_node = |node| terms.clone().skip(node * size).take(size).reduce(add);
            let sum = (0..nodes).filter_map(of_node).map(travel).reduce(add).unwrap_or(0.0);
            dtype.encode(sum, element);
            sums.unrounded.push(sum);
            let total: f64 = terms.map(f64::abs).sum();
            sums.slack.push(total * inputs.len() as f64 * f64::from(f32::EPSILON));
        }
        sums
    }

    /// The same bits, or any NaN for NaN. Only the switch may add in an order of its own.
    pub fn admits(&self, index: usize, got: &[u8], algorithm: Algorithm) -> bool {
        let expected = &self.bytes[index * got.len()..][..got.len()];
        if got == expected {
            return true;
        }
        let (got, expected) = (self.dtype.decode(got), self.dtype.decode(expected));
        let [least, most] = [-1.0, 1.0]
            .map(|way| round(self.dtype, self.unrounded[index] + way * self.slack[index]));
        let is_reordered = algorithm == Algorithm::NvlsZeroCopy && self.dtype != DType::Int32;
        (got.is_nan() && expected.is_nan()) || (is_reordered && (least..=most).contains(&got))
    }
}
