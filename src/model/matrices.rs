//! Finds the tensors of one projection, and cuts a rank's share from them.

use std::ops::Range;

use super::{
    checkpoint::Checkpoint,
    cut::{Axis, Cut, Grid, Order},
    layer::Share,
    names,
    quantization::{Dialect, Scheme},
};
use crate::{
    DType::{self, Bf16, E4m3fn, E8m0, Fp16, Fp32, Int32, Uint8},
    Result,
    ops::{
        Format,
        format::{Element, WHOLE},
    },
};

pub(super) const FLOATS: [DType; 3] = [Bf16, Fp16, Fp32];

/// From the sides of both halves together, the shapes that one expert's tensor may have.
type Shapes<'f> = &'f dyn Fn([usize; 2]) -> Vec<Vec<usize>>;

/// How experts share a projection's tensors.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stacking {
    /// Each has its own.
    Apart,
    /// Along a first dimension.
    Stacked,
    /// Along the rows.
    Merged,
}

/// One projection of all the experts of a kind, as a checkpoint has it.
#[derive(Clone)]
pub(super) struct Site<'c> {
    pub checkpoint: &'c Checkpoint,
    /// Of each expert's tensors, or the one of all.
    pub stems: Vec<String>,
    pub stacking: Stacking,
    pub experts: usize,
    pub is_transposed: bool,
    /// The projection's output channels and its inputs.
    pub sides: [usize; 2],
    /// If gate and up share the tensors: which it is, and whether their rows alternate.
    pub half: Option<(usize, bool)>,
    pub dialect: Dialect,
}

/// The experts that a rank holds, and its share of their rows and columns.
pub(super) struct Taken<'t> {
    pub experts: &'t [usize],
    pub shares: [Share; 2],
}

impl<'c> Site<'c> {
    /// The first of the `ends` that its first tensor has.
    pub fn end(&self, ends: &[&'static str]) -> Option<&'static str> {
        ends.iter().copied().find(|end| self.checkpoint.describe(&self.name(0, end)).is_some())
    }

    pub fn name(&self, expert: usize, end: &str) -> String {
        format!("{}{end}", self.stems[expert.min(self.stems.len() - 1)])
    }

    fn values_end(&self) -> &'static str {
        self.end(names::VALUES).unwrap_or(match self.stacking {
            Stacking::Apart if self.dialect != Dialect::CompressedTensors => ".qweight",
            Stacking::Apart => ".weight",
            Stacking::Stacked | Stacking::Merged => "",
        })
    }

    fn scales_end(&self, format: Format) -> &'static str {
        self.end(names::SCALES).unwrap_or(match self.values_end() {
            "_blocks" => "_scales",
            ".qweight" => ".scales",
            "" => "_scale_inv",
            _ if format == Format::BLOCK => ".weight_scale_inv",
            _ => ".weight_scale",
        })
    }

    fn zero_points_end(&self) -> &'static str {
        if self.dialect == Dialect::CompressedTensors { ".weight_zero_point" } else { ".qzeros" }
    }

    /// What follows each stem in the names of all that a checkpoint in this `format` may have.
    pub fn ends(&self, format: Format) -> Vec<&'static str> {
        let mut ends = vec![self.values_end()];
        let packing = format.packing();
        if format != Format::UNSCALED {
            // Scales for activations apply only to FP8 ones.
            ends.extend(
                [self.scales_end(format), ".weight_shape"].iter().chain(names::INPUT_SCALES),
            );
        }
        ends.extend(
            self.end(names::GLOBAL_SCALES)
                .filter(|_| format.has_channel_scales() && packing.is_some()),
        );
        // Symmetric GPTQ stores its constant zero points too.
        let is_gptq = matches!(self.dialect, Dialect::Gptq { .. });
        if packing.and_then(|it| it.zero_points).is_some_and(|has_them| has_them || is_gptq) {
            ends.push(self.zero_points_end());
            ends.extend(is_gptq.then_some(".g_idx"));
        }
        ends
    }

    fn matrices(&self) -> usize {
        1 + usize::from(self.half.is_some())
    }

    /// The one of the config's `schemes` that its tensors have. Any layer may be left in 16 bits.
    pub fn scheme(&self, schemes: impl Iterator<Item = Scheme> + Clone) -> Result<Scheme> {
        let name = self.name(0, self.values_end());
        let Some((Some(dtype @ (E4m3fn | Int32 | Uint8)), _)) = self.checkpoint.describe(&name)
        else {
            return Ok(Scheme::UNSCALED);
        };
        let suited = schemes.filter(|it| code_type(it.stored) == Some(dtype));
        let stored =
            self.end(names::SCALES).and_then(|end| self.checkpoint.describe(&self.name(0, end)));
        let experts = if self.stacking == Stacking::Apart { 1 } else { self.experts };
        let scales = stored.map(|(_, shape)| shape.iter().product::<usize>().div_ceil(experts));
        let has_zero_points = self.end(&[self.zero_points_end()]).is_some();
        let likeness = |scheme: &Scheme| {
            let [rows, columns] = scheme.stored.blocks(self.sides);
            let zero_points = scheme.stored.packing().and_then(|it| it.zero_points);
            let has_its_scales =
                [1, self.matrices()].map(|it| Some(it * rows * columns)).contains(&scales);
            (!has_its_scales, zero_points.is_some_and(|it| it != has_zero_points))
        };
        suited.min_by_key(likeness).ok_or_else(|| {
            let problem =
                format!("is {dtype}, but the config gives these weights no format of that type");
            self.checkpoint.refuse(&name, &problem)
        })
    }

    /// Of a tensor with a matrix of so many `sides` for each half.
    fn cuts(
        &self,
        (end, types): (&str, &[DType]),
        [rows, columns]: [usize; 2],
        (stored, order): (Shapes<'_>, Order),
        (experts, axes): (&[usize], [Share; 2]),
    ) -> Result<Vec<Cut<'c>>> {
        let sides = [rows * self.matrices(), columns];
        let shapes = Vec::from_iter(stored(sides).into_iter().map(|mut shape| {
            match self.stacking {
                Stacking::Apart => {}
                Stacking::Stacked => shape.insert(0, self.experts),
                Stacking::Merged => shape[0] *= self.experts,
            }
            shape
        }));
        let (step, phase) = match self.half {
            Some((half, true)) => (2, half),
            Some((half, false)) => (1, half * rows),
            None => (1, 0),
        };
        let cut = |&expert: &usize| {
            let shapes = Vec::from_iter(shapes.iter().map(Vec::as_slice));
            let mut from = self.checkpoint.get(&self.name(expert, end), types, &shapes)?;
            from = if from.dtype == Int32 { from.as_type(Uint8) } else { from };
            let index = if self.stacking == Stacking::Apart { 0 } else { expert };
            let rows = Axis { share: axes[0].clone(), step, phase };
            Ok(Cut::Of(Grid { from, index, sides, order }, rows, axes[1].clone()))
        };
        experts.iter().map(cut).collect()
    }

    /// The same where elements lie by rows, or `by_columns`.
    fn plain_cuts(
        &self,
        tensor: (&str, &[DType]),
        sides: [usize; 2],
        by_columns: bool,
        taken: (&[usize], [Share; 2]),
    ) -> Result<Vec<Cut<'c>>> {
        let stored = |[rows, columns]: [usize; 2]| {
            vec![if by_columns { vec![columns, rows] } else { vec![rows, columns] }]
        };
        self.cuts(
            tensor,
            sides,
            (&stored, if by_columns { Order::Columns(1) } else { Order::Rows }),
            taken,
        )
    }

    /// The weights of a `format`, or its codes as bytes. `half` is the type of 16-bit ones.
    pub fn values(&self, format: Format, half: DType, taken: &Taken<'_>) -> Result<Vec<Cut<'c>>> {
        let (end, dtype, [n, k]) =
            (self.values_end(), code_type(format).unwrap_or(half), self.sides);
        let [rows, columns] = taken.shares.clone();
        if !matches!(format.element, Element::Code { bits: 4 }) {
            return self.plain_cuts(
                (end, &[dtype]),
                [n, k],
                self.is_transposed,
                (taken.experts, [rows, columns]),
            );
        }
        if dtype == Int32 && !k.is_multiple_of(format.block[1]) {
            let problem = format!(
                "has {k} columns, which the group size of {} does not divide",
                format.block[1]
            );
            return Err(self.checkpoint.refuse(&self.name(0, end), &problem));
        }
        let halved = |Range { start, end }| start / 2..end / 2;
        let taken =
            (taken.experts, [rows, Share { own: halved(columns.own), held: halved(columns.held) }]);
        let (tensor, bytes) = ((end, &[dtype][..]), [n, k / 2]);
        match (dtype, self.dialect) {
            (Int32, Dialect::CompressedTensors) => self.cuts(
                tensor,
                bytes,
                (&|[n, bytes]| vec![vec![n, bytes / 4]], Order::Rows),
                taken,
            ),
            (Int32, Dialect::Gptq { .. }) => {
                self.check_group_indices(format.block[1], taken.0)?;
                self.cuts(
                    tensor,
                    bytes,
                    (&|[n, bytes]| vec![vec![bytes / 4, n]], Order::Columns(4)),
                    taken,
                )
            }
            (Int32, Dialect::Awq) => {
                let order =
                    Order::Nibbles { count: 2, is_awq: true, is_by_columns: true, offset: 0 };
                self.cuts(
                    tensor,
                    bytes,
                    (&|[n, bytes]| vec![vec![2 * bytes, n.div_ceil(8)]], order),
                    taken,
                )
            }
            // gpt-oss has a dimension for the blocks, and pads the last one.
            _ if end == "_blocks" => {
                let [blocks, each] = [format.blocks([n, k])[1], format.block[1] / 2];
                self.cuts(
                    tensor,
                    [n, blocks * each],
                    (&|[n, _]| vec![vec![n, blocks, each]], Order::Rows),
                    taken,
                )
            }
            _ => self.plain_cuts(tensor, bytes, self.is_transposed, taken),
        }
    }

    /// GPTQ lists each column's group, which activation order would have shuffled.
    fn check_group_indices(&self, group: usize, experts: &[usize]) -> Result<()> {
        let k = self.sides[1];
        for name in experts
            .iter()
            .filter(|_| self.end(&[".g_idx"]).is_some())
            .map(|&it| self.name(it, ".g_idx"))
        {
            let indices =
                Cut::whole(self.checkpoint.get(&name, &[Int32, DType::Int64], &[&[k]])?, [1, k])
                    .values()?;
            if indices.iter().enumerate().any(|(column, &index)| index != (column / group) as f64) {
                return Err(self
                    .checkpoint
                    .refuse(&name, "has activation order, which is not supported"));
            }
        }
        Ok(())
    }

    fn block_shares(format: Format, taken: &Taken<'_>) -> [Share; 2] {
        [0, 1].map(|side| match format.block[side] {
            1 => taken.shares[side].clone(),
            WHOLE => Axis::whole(0..1).share,
            block => Axis::blocks(&taken.shares[side], block).share,
        })
    }

    /// Bytes that are scales count as e8m0, unless the format's are e4m3.
    pub fn scales(&self, format: Format, taken: &Taken<'_>) -> Result<Vec<Cut<'c>>> {
        let end = self.scales_end(format);
        if format == Format::TENSOR {
            let all = self.scalars(end)?;
            return Ok(taken.experts.iter().map(|&expert| Cut::Given(vec![all[expert]])).collect());
        }
        if let Some((_, alternate)) = self.half.filter(|_| format.block[0] > 1)
            && (alternate || !self.sides[0].is_multiple_of(format.block[0]))
        {
            return Err(self
                .checkpoint
                .refuse(&self.name(0, end), "has blocks that cover rows of both gate and up"));
        }
        let types =
            format.packing().map_or(&[Fp32, Bf16, Fp16, E8m0, Uint8][..], |it| it.scale_types);
        let by_columns = self.is_transposed || self.dialect != Dialect::CompressedTensors;
        let taken = (taken.experts, Self::block_shares(format, taken));
        let mut cuts =
            self.plain_cuts((end, types), format.blocks(self.sides), by_columns, taken)?;
        for cut in &mut cuts {
            if let Cut::Of(Grid { from, .. }, ..) = cut
                && from.dtype == Uint8
            {
                *from = from.as_type(if format.scale == E4m3fn { E4m3fn } else { E8m0 });
            }
        }
        Ok(cuts)
    }

    /// As bytes.
    pub fn zero_points(&self, format: Format, taken: &Taken<'_>) -> Result<Vec<Cut<'c>>> {
        let is_by_columns = self.dialect != Dialect::CompressedTensors;
        let offset = if let Dialect::Gptq { zero_offset } = self.dialect { zero_offset } else { 0 };
        let order = Order::Nibbles {
            count: 1,
            is_awq: self.dialect == Dialect::Awq,
            is_by_columns,
            offset,
        };
        let stored = |[n, groups]: [usize; 2]| {
            vec![if is_by_columns {
                vec![groups, n.div_ceil(8)]
            } else {
                vec![n.div_ceil(8), groups]
            }]
        };
        let taken = (taken.experts, Self::block_shares(format, taken));
        self.cuts(
            (self.zero_points_end(), &[Int32]),
            format.blocks(self.sides),
            (&stored, order),
            taken,
        )
    }

    pub fn biases(&self, experts: &[usize], rows: Share) -> Result<Vec<Cut<'c>>> {
        let end = self.end(names::BIASES).unwrap_or(names::BIASES[0]);
        let taken = (experts, [rows, Axis::whole(0..1).share]);
        self.cuts((end, &FLOATS), [self.sides[0], 1], (&|[n, _]| vec![vec![n]], Order::Rows), taken)
    }

    /// What NVFP4's weights are multiplied by, for every expert.
    pub fn global_scales(&self) -> Result<Vec<f64>> {
        let usual = if self.values_end() == ".weight_packed" {
            names::GLOBAL_DIVISOR
        } else {
            names::GLOBAL_SCALES[0]
        };
        let end = self.end(names::GLOBAL_SCALES).unwrap_or(usual);
        let scales = self.scalars(end)?.into_iter();
        Ok(scales.map(|it| if end == names::GLOBAL_DIVISOR { it.recip() } else { it }).collect())
    }

    /// A number for every expert. A tensor may have one for all its experts, and one for each half.
    pub fn scalars(&self, end: &str) -> Result<Vec<f64>> {
        let experts = if self.stacking == Stacking::Apart { 1 } else { self.experts };
        let mut all = Vec::new();
        for name in (0..self.stems.len()).map(|stem| self.name(stem, end)) {
            let from = self.checkpoint.get(
                &name,
                &FLOATS,
                &[&[experts], &[experts, self.matrices()], &[]],
            )?;
            let count =
                self.checkpoint.describe(&name).map_or(1, |(_, shape)| shape.iter().product());
            let values = Cut::whole(from, [1, count]).values()?;
            let (each, half) = (count / experts, self.half.map_or(0, |(half, _)| half));
            all.extend(
                (0..experts).map(|expert| values[(expert * each + half * each / 2).min(count - 1)]),
            );
        }
        Ok(all)
    }
}

/// The type in which checkpoints store a format's codes.
fn code_type(format: Format) -> Option<DType> {
    match format.element {
        Element::Half => None,
        Element::Fp8 | Element::Code { bits: 8 } => Some(E4m3fn),
        _ if format.packing().is_some_and(|it| it.zero_points.is_some()) => Some(Int32),
        Element::Code { .. } => Some(Uint8),
    }
}
