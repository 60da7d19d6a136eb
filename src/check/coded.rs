//! What the codes of each packed format stand for, by its definition.

use fastrand::Rng;

use super::{
    host::{Host, normal},
    placed::{Placed, Placement},
};
use crate::{
    DType::{self, Bf16, E4m3fn, E8m0, Fp16, Fp32, Int32, Uint8},
    Operand, Result, Stream,
    ops::{Format, format::RowScales},
    packed::{Packed, Source},
};

/// By code.
pub(crate) const FP4_VALUES: [f64; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

/// All of some packed matrices but their codes.
#[derive(Debug)]
pub(crate) struct Coding {
    pub packed: Packed,
    pub scales: Host,
    pub zero_points: Option<Host>,
    /// NVFP4's, one for each matrix.
    pub global_scales: Option<Host>,
}

impl Coding {
    /// With the codes, one to an element. The weights' size is about `deviation`.
    pub fn random(
        rng: &mut Rng,
        activations: DType,
        shape: &[usize],
        format: Format,
        deviation: f64,
    ) -> (Host, Self) {
        let packed = Packed::named(format.name, activations).expect("the cases suit their formats");
        let packing = packed.packing();
        let (codes, usual) = match packed.code_type() {
            Uint8 => (Host::generate(Uint8, shape, || rng.u8(..16).into()), deviation / 4.0),
            dtype => (Host::normal(rng, dtype, shape, 64.0), deviation / 64.0),
        };
        let (lead, [_, n, k]) = (&shape[..shape.len() - 2], codes.extents());
        let blocks = [lead, &format.blocks([n, k])].concat();
        // Scales differ by a factor of up to four, so that one from the wrong place shows.
        let mut around = |dtype, shape: &[usize], usual: f64| {
            Host::generate(dtype, shape, || usual * (2.0 * rng.f64() - 1.0).exp2())
        };
        let has_global_scales = packing.row_scales == RowScales::Given;
        let global_scales =
            has_global_scales.then(|| around(Fp32, &[lead, &[1, 1]].concat(), usual / 100.0));
        let scales = match format.scale {
            Uint8 => around(E8m0, &blocks, usual),
            E4m3fn => around(E4m3fn, &blocks, 100.0),
            Bf16 if activations != Bf16 => around(Fp16, &blocks, usual),
            dtype => around(dtype, &blocks, usual),
        };
        let zero_point = || (8.0 + 3.0 * normal(rng)).clamp(0.0, 15.0);
        let zero_points =
            (packing.zero_points == Some(true)).then(|| Host::generate(Uint8, &blocks, zero_point));
        (codes, Self { packed, scales, zero_points, global_scales })
    }

    /// Turns the codes of a row into its weights.
    pub fn decode(&self, batch: usize, row: usize, codes: &mut [f64]) {
        let (Format { block, scale, .. }, packing) = (self.packed.format(), self.packed.packing());
        let global = self.global_scales.as_ref().map_or(1.0, |it| it.at(batch, 0, 0));
        // Where a product may not be exact in 16 bits, the format is defined as the rounded one.
        let dtype = self.packed.activations();
        let is_rounded = !dtype.is_fp8()
            && !self.packed.format().takes_fp4()
            && (dtype == Fp16 || !matches!(scale, Uint8 | E4m3fn));
        for (index, codes) in codes.chunks_mut(block[1]).enumerate() {
            let of_block = |host: &Host| host.at(batch, row / block[0], index);
            let (scale, zero) = (of_block(&self.scales), self.zero_points.as_ref().map(of_block));
            for code in codes {
                let mut weight = match (packing.zero_points, self.packed.code_type()) {
                    (Some(_), _) => (*code - zero.unwrap_or(8.0)) * scale,
                    (None, Uint8) => FP4_VALUES[*code as usize] * scale,
                    (None, _) => *code * scale,
                };
                if is_rounded {
                    let mut bytes = [0; 2];
                    dtype.encode(f64::from(weight as f32), &mut bytes);
                    weight = dtype.decode(&bytes);
                }
                *code = weight * global;
            }
        }
    }

    pub fn pack(&self, stream: &Stream, codes: &Host, placement: Placement) -> Result<PlacedCodes> {
        let (packed, [_, n, k]) = (self.packed, codes.extents());
        let lead = &codes.shape[..codes.shape.len() - 2];
        // The period is odd, so the bytes repeat when the codes have twice.
        let mut each = codes.iter();
        let byte = || each.next().unwrap_or(0.0) + 16.0 * each.next().unwrap_or(0.0);
        let bytes = match packed.code_type() {
            Uint8 => Host::generate(Uint8, &[lead, &[n, k / 2]].concat(), byte),
            _ => codes.clone(),
        };
        let place = |host: &Host| Placed::new(stream, host, placement);
        let (bytes, scales) = (place(&bytes)?, place(&self.scales)?);
        let zero_points = self.zero_points.as_ref().map(place).transpose()?;
        let rounded_rows = Placed::new(stream, &Host::new(Int32, &[1], [0.0]), Placement::Padded)?;

        let mut source = Source::new(bytes.view(), scales.view());
        source = zero_points.iter().fold(source, |source, it| source.zero_points(it.view()));
        let mut row_scales = self.global_scales.as_ref().map(place).transpose()?;
        if packed.packing().row_scales == RowScales::Derived {
            let written =
                Placed::poisoned(stream, Fp32, &[lead, &[n]].concat(), Placement::Padded)?;
            source = source.writing(row_scales.insert(written).view(), rounded_rows.view());
        }
        let shape = [lead, &packed.shape(n, k)].concat();
        let data = Placed::poisoned(stream, Uint8, &shape, Placement::Dense)?;
        packed.pack(stream, &source, data.view())?;
        let rounded_rows = rounded_rows.read_at(stream, 0, 0)? as usize;
        Ok(PlacedCodes { data, row_scales, packed, sides: [n, k], rounded_rows })
    }
}

/// Packed matrices on the device.
pub(crate) struct PlacedCodes {
    pub data: Placed,
    pub row_scales: Option<Placed>,
    pub packed: Packed,
    pub sides: [usize; 2],
    pub rounded_rows: usize,
}

impl PlacedCodes {
    pub fn operand(&self) -> Result<Operand<'_>> {
        self.packed.weights(
            self.data.view(),
            self.sides,
            self.row_scales.as_ref().map(Placed::view),
        )
    }
}
