//! Matrices of small numbers in any format, with the values that they stand for.

use crate::{
    DType, Device, Operand, Result, Stream, Tensor,
    ops::{
        Format,
        format::{Element, RowScales},
    },
    packed::{self, Packed},
};

const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
const ZERO_POINT: f32 = 8.0;

pub(super) struct Drawn {
    pub operand: Operand<'static>,
    pub values: Vec<f32>,
}

pub(super) struct Source {
    pub stream: Stream,
    state: u32,
}

impl Source {
    pub fn new(device: &Device) -> Result<Self> {
        let mut stream = Stream::new(device)?;
        stream.limit_sms(2)?;
        Ok(Self { stream, state: 1 })
    }

    /// It is leaked: freeing would wait for the whole device, which another stream's capture does
    /// not allow.
    pub fn tensor(&self, dtype: DType, shape: &[usize], values: &[f32]) -> Result<&'static Tensor> {
        Ok(Box::leak(Box::new(Tensor::from_values(&self.stream, dtype, shape, values)?)))
    }

    /// So many whole numbers under `end`.
    fn numbers(&mut self, count: usize, end: u32) -> Vec<f32> {
        let draw = |_| {
            self.state = self.state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            ((self.state >> 16) % end) as f32
        };
        (0..count).map(draw).collect()
    }

    /// Of a GEMM whose activations are `dtype`. Each scale is 1 or 2.
    pub fn draw(&mut self, dtype: DType, format: Format, [rows, k]: [usize; 2]) -> Result<Drawn> {
        let packed = Packed::of(format, dtype)?;
        let (codes, mut values) =
            self.codes(packed.map_or(dtype, Packed::code_type), format, [rows, k])?;
        if format.element == Element::Half {
            return Ok(Drawn { operand: codes.into(), values });
        }

        let blocks = format.blocks([rows, k]);
        let powers = self.numbers(blocks[0] * blocks[1], 2);
        for (i, value) in values.iter_mut().enumerate() {
            *value *= 1.0 + powers[i / k / format.block[0] * blocks[1] + i % k / format.block[1]];
        }
        let one = if format.scale == DType::Uint8 { 127.0 } else { 1.0 };
        let scales =
            self.tensor(format.scale, &blocks, &Vec::from_iter(powers.iter().map(|it| one + it)))?;
        let Some(packed) = packed else {
            return Ok(Drawn { operand: Operand::scaled(codes, scales), values });
        };

        let filled = |dtype, shape: &[usize], value| {
            self.tensor(dtype, shape, &vec![value; shape.iter().product()])
        };
        let mut source = packed::Source::new(codes, scales);
        if packed.packing().zero_points == Some(true) {
            source = source.zero_points(filled(DType::Uint8, &blocks, ZERO_POINT)?);
        }
        let bytes = filled(DType::Uint8, &packed.shape(rows, k), 0.0)?;
        packed.pack(&self.stream, &source, bytes)?;
        let has_row_scales = packed.packing().row_scales == RowScales::Given;
        let row_scales = has_row_scales.then(|| filled(DType::Fp32, &[1], 1.0)).transpose()?;
        let operand = packed.weights(bytes.view(), [rows, k], row_scales.map(Tensor::view))?;
        Ok(Drawn { operand, values })
    }

    fn codes(
        &mut self,
        dtype: DType,
        format: Format,
        [rows, k]: [usize; 2],
    ) -> Result<(&'static Tensor, Vec<f32>)> {
        if format.element != (Element::Code { bits: 4 }) {
            let values = Vec::from_iter(self.numbers(rows * k, 5).into_iter().map(|it| it - 2.0));
            return Ok((self.tensor(dtype, &[rows, k], &values)?, values));
        }
        let codes = self.numbers(rows * k, 16);
        let bytes = Vec::from_iter(codes.chunks(2).map(|pair| pair[0] + 16.0 * pair[1]));
        let is_whole = format.packing().is_some_and(|it| it.zero_points.is_some());
        let value = |code: f32| match is_whole {
            true => code - ZERO_POINT,
            false => E2M1[code as usize % 8].copysign(7.0 - code),
        };
        Ok((self.tensor(dtype, &[rows, k / 2], &bytes)?, codes.into_iter().map(value).collect()))
    }
}
