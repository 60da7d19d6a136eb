//! A GEMM's random inputs, on the host and on the device.

use fastrand::Rng;

use super::{
    coded::FP4_VALUES,
    host::{Host, HostOperand},
    placed::{Placed, PlacedOperand, Placement},
    reference::Expected,
};
use crate::{
    Activation,
    DType::{self, Fp32},
    Gemm, Groups, Operand, Result, Stream,
    ops::{
        Scaling,
        gemm::{
            Links,
            epilogue::FUNCTIONS,
            fp4::quantized_bytes,
            shape::{Grouping, Shape},
        },
    },
};

/// Rows assigned to groups.
pub(crate) struct Layout {
    /// The shape of `a` and `out` before their last dimension.
    pub lead: Vec<usize>,
    /// The group of each row, batch after batch.
    pub owners: Vec<Option<usize>>,
    /// The tensor that tells the kernel so.
    pub described: Host,
}

impl Layout {
    /// `capacity` is the rows of a dense or masked matrix, and else the spare rows at the end.
    pub fn new(grouping: Grouping, counts: &[usize], capacity: usize) -> Self {
        Self::aligned(grouping, counts, capacity, 128)
    }

    /// With row ids, groups start at multiples of `alignment`.
    pub fn aligned(
        grouping: Grouping,
        counts: &[usize],
        capacity: usize,
        alignment: usize,
    ) -> Self {
        let mut owners = Vec::new();
        let mut ends = Vec::new();
        for (group, &count) in counts.iter().enumerate() {
            owners.extend(vec![Some(group); count]);
            ends.push(owners.len() as f64);
            match grouping {
                Grouping::RowIds => owners.resize(owners.len().next_multiple_of(alignment), None),
                Grouping::Masked => owners.resize((group + 1) * capacity, None),
                Grouping::Dense | Grouping::Ends => {}
            }
        }
        if matches!(grouping, Grouping::Ends | Grouping::RowIds) {
            owners.resize(owners.len() + capacity, None);
        }
        let described: Vec<f64> = match grouping {
            Grouping::RowIds => {
                owners.iter().map(|owner| owner.map_or(-1.0, |group| group as f64)).collect()
            }
            Grouping::Masked => counts.iter().map(|&count| count as f64).collect(),
            Grouping::Dense | Grouping::Ends => ends,
        };
        let lead = if grouping == Grouping::Masked {
            vec![counts.len(), capacity]
        } else {
            vec![owners.len()]
        };
        Self { lead, owners, described: Host::new(DType::Int32, &[described.len()], described) }
    }

    /// The batch and row of an index into `owners`.
    pub fn place(&self, index: usize) -> (usize, usize) {
        let rows = self.lead[self.lead.len() - 1];
        (index / rows, index % rows)
    }
}

/// A GEMM's inputs on the host, sized so that its results are about 1.
pub(crate) struct Inputs {
    pub a: HostOperand,
    /// `b`, then `up` if the GEMM is gated.
    pub weights: Vec<HostOperand>,
    /// One for each of those, or none.
    biases: Vec<Host>,
    bias_stride: usize,
    activation: Option<Activation>,
}

impl Inputs {
    pub fn random(rng: &mut Rng, shape: &Shape, layout: &Layout) -> Self {
        let Shape { n, k, groups, dtype, .. } = *shape;
        let a = HostOperand::random(
            rng,
            dtype,
            &[&layout.lead[..], &[k]].concat(),
            shape.a_scaling.format(),
            1.0,
        )
        .with_scales_in(shape.a_scale);
        let a = if shape.format.takes_fp4() {
            exact_in_nvfp4(rng, dtype, &a.values.shape).into()
        } else {
            a
        };
        let b_shape = &[groups, n, k][usize::from(shape.grouping == Grouping::Dense)..];
        let deviation = (k.max(1) as f64).sqrt().recip();
        let matrix = |_| {
            HostOperand::random(rng, dtype, b_shape, shape.format, deviation)
                .with_scales_in(shape.format.scale_argument())
        };
        let weights = (0..shape.matrices()).map(matrix).collect();
        let bias = |_| Host::normal(rng, Fp32, &b_shape[..b_shape.len() - 1], 1.0);
        let biases = (0..shape.matrices()).filter(|_| shape.biased).map(bias).collect();
        // A limit that many sums pass.
        let function = FUNCTIONS.iter().find(|it| Some(it.name) == shape.epilogue.function);
        let activation = function.map(|function| match function.usual {
            Activation::ClampedSilu { alpha, .. } => Activation::ClampedSilu { alpha, limit: 1.5 },
            Activation::LimitedSilu { .. } => Activation::LimitedSilu { limit: 1.5 },
            Activation::CappedSilu { .. } => Activation::CappedSilu { limit: 1.0 },
            Activation::Situ { .. } => Activation::Situ { beta: 1.5, linear_beta: 4.0 },
            usual => usual,
        });
        Self { a, weights, biases, bias_stride: 1, activation }
    }

    /// Gives the biases any of the types and strides that a kernel learns at run time.
    pub fn vary_biases(&mut self, rng: &mut Rng) {
        let dtype = [Fp32, Fp32, DType::Bf16, DType::Fp16][rng.usize(..4)];
        self.biases.iter_mut().for_each(|bias| *bias = bias.rounded(dtype));
        self.bias_stride = rng.usize(1..=2);
    }

    /// The dequantised weights of one output channel, each row with its bias.
    pub fn channel(&self, group: usize, column: usize) -> Vec<(Vec<f64>, f64)> {
        let bias = |index: usize| self.biases.get(index).map_or(0.0, |it| it.at(0, group, column));
        (0..).zip(&self.weights).map(|(index, it)| (it.row(group, column), bias(index))).collect()
    }

    pub fn expected(&self, row: &[f64], channel: &[(Vec<f64>, f64)]) -> Expected {
        let sum = |(weights, bias): &(Vec<f64>, f64)| {
            Expected::dot(row, weights, self.a.values.dtype).plus(*bias)
        };
        let gate = sum(&channel[0]);
        match (self.activation, channel.get(1)) {
            (Some(activation), Some(up)) => Expected::gated(gate, sum(up), activation),
            (Some(activation), None) => gate.ungated(activation),
            (None, _) => gate,
        }
    }
}

/// Rows that rounding to NVFP4 leaves as they are. Each block has the largest code, and each row's
/// first block the largest scale.
fn exact_in_nvfp4(rng: &mut Rng, dtype: DType, shape: &[usize]) -> Host {
    let (k, mut index, mut scales) = (shape[shape.len() - 1], 0, [1.0; 2]);
    let draw = |_| {
        let column = index % k;
        index += 1;
        if column == 0 {
            scales = [0.5f64.powi(rng.i32(8..11)), 448.0];
        } else if column % 16 == 0 {
            scales[1] = DType::E4m3fn.decode(&[rng.u8(0x68..0x7f)]);
        }
        scales[0] * scales[1] * if column % 16 == 3 { -6.0 } else { FP4_VALUES[rng.usize(..16)] }
    };
    Host::new(dtype, shape, Vec::from_iter((0..shape.iter().product::<usize>()).map(draw)))
}

/// The room to split K that a layer gives its dense GEMMs.
pub(crate) fn partials(stream: &Stream, sums: usize) -> Result<Placed> {
    Placed::poisoned(stream, Fp32, &[sums], Placement::Dense)
}

/// A GEMM's tensors on the device.
pub(crate) struct Operands {
    pub a: PlacedOperand,
    /// Copies of the same weights.
    weights: Vec<Vec<PlacedOperand>>,
    biases: Vec<Placed>,
    is_interleaved: bool,
    groups: Placed,
    /// Where each row lies in `a`, if they are shuffled.
    sources: Option<Placed>,
    /// Room for `a` in NVFP4, if the weights take that.
    quantized: Option<Placed>,
    pub out: PlacedOperand,
    grouping: Grouping,
    activation: Option<Activation>,
}

impl Operands {
    /// `column_major` decides for each tensor of scales.
    pub fn new(
        stream: &Stream,
        shape: &Shape,
        inputs: &Inputs,
        layout: &Layout,
        [placement, output]: [Placement; 2],
        mut column_major: impl FnMut() -> bool,
    ) -> Result<Self> {
        /// Small enough for the largest results to saturate.
        const OUT_SCALE: f64 = 0.007;
        let mut place = |host| PlacedOperand::new(stream, host, placement, column_major());
        let out = PlacedOperand::poisoned(
            stream,
            shape.out,
            &[&layout.lead[..], &[shape.n]].concat(),
            output,
        )?;
        let biases = inputs.biases.iter().map(|bias| {
            let spaced = bias
                .iter()
                .flat_map(|value| [value, f64::NAN].into_iter().take(inputs.bias_stride));
            let shape = [&bias.shape[..], &[inputs.bias_stride]].concat();
            Placed::new(stream, &Host::new(bias.dtype, &shape, spaced), Placement::Dense)
        });
        let bytes = quantized_bytes(layout.owners.len(), shape.k);
        let room = || Placed::poisoned(stream, DType::Uint8, &[bytes], Placement::Dense);
        let a = place(&inputs.a)?;
        let weights = match &inputs.weights[..] {
            [gate, up] if shape.format.is_interleaved() => {
                let both = HostOperand::interleaved([gate, up]);
                vec![PlacedOperand::new(stream, &both, Placement::Dense, false)?]
            }
            apart => apart.iter().map(place).collect::<Result<_>>()?,
        };
        Ok(Self {
            a,
            weights: vec![weights],
            is_interleaved: shape.format.is_interleaved(),
            biases: biases.collect::<Result<_>>()?,
            groups: Placed::new(stream, &layout.described, Placement::Unaligned)?,
            sources: None,
            quantized: shape.format.takes_fp4().then(room).transpose()?,
            out: if shape.out_scaling == Scaling::Tensor {
                out.with_scale(stream, OUT_SCALE)?
            } else {
                out
            },
            grouping: shape.grouping,
            activation: inputs.activation,
        })
    }

    pub fn copy_weights(
        &mut self,
        stream: &Stream,
        inputs: &Inputs,
        placement: Placement,
    ) -> Result<()> {
        let copy =
            inputs.weights.iter().map(|host| PlacedOperand::new(stream, host, placement, false));
        self.weights.push(copy.collect::<Result<_>>()?);
        Ok(())
    }

    /// Places the rows of `a` in a random order, from which the GEMM then gathers them.
    pub fn shuffle_rows(&mut self, stream: &Stream, rng: &mut Rng, a: &HostOperand) -> Result<()> {
        let mut order = Vec::from_iter(0..a.values.shape[0]);
        rng.shuffle(&mut order);
        let mut sources = vec![0.0; order.len()];
        order.iter().enumerate().for_each(|(place, &row)| sources[row] = place as f64);
        let sources = Host::new(DType::Int32, &[order.len()], sources);
        self.sources = Some(Placed::new(stream, &sources, Placement::Padded)?);
        self.a = PlacedOperand::of_tokens(stream, &a.with_rows(&order))?;
        Ok(())
    }

    pub fn links(&self) -> Links<'_> {
        let [sources, quantized] =
            [&self.sources, &self.quantized].map(|it| it.as_ref().map(Placed::view));
        Links { sources, quantized, ..Links::default() }
    }

    /// The copies of the weights take turns.
    pub fn gemm(&self, turn: usize) -> Gemm<'_> {
        let operands = [&self.a, &self.out].map(PlacedOperand::operand);
        let (gemm, groups) = (self.ungrouped(turn, operands, |b| b), self.groups.view());
        let gemm = gemm.linked(self.links());
        match self.grouping {
            Grouping::Dense => gemm,
            Grouping::Ends => gemm.grouped(Groups::Ends(groups)),
            Grouping::RowIds => gemm.grouped(Groups::RowIds(groups)),
            Grouping::Masked => gemm.grouped(Groups::Counts(groups)),
        }
    }

    /// Without its groups, from any rows, and with the `part` of each matrix of weights.
    pub fn ungrouped<'a>(
        &'a self,
        turn: usize,
        [a, out]: [Operand<'a>; 2],
        part: impl Fn(Operand<'a>) -> Operand<'a>,
    ) -> Gemm<'a> {
        let weights = &self.weights[turn % self.weights.len()];
        let mut matrices = weights.iter().map(|it| part(it.operand()));
        let (mut b, mut up) = (matrices.next().expect("there are weights"), matrices.next());
        if self.is_interleaved {
            let halves = b.interleaved().expect("it was made so");
            (b, up) = (halves[0], Some(halves[1]));
        }
        let gemm = Gemm::new(a, b, out);
        let activated =
            |activation| up.map_or(gemm.ungated(activation), |up| gemm.gated(up, activation));
        let gemm = self.activation.map_or(gemm, activated);
        let gemm = self.biases.first().map_or(gemm, |bias| gemm.bias(bias.first_column()));
        self.biases.get(1).map_or(gemm, |bias| gemm.up_bias(bias.first_column()))
    }
}
