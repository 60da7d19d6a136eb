//! Cuts one rank's share of a layer out of a checkpoint. Nothing is requantised.

use std::{ops::Range, path::Path};

use super::{
    Model,
    checkpoint::{Checkpoint, Stored},
    layer::{Experts, Share, Sizes},
};
use crate::{
    DType::{self, Bf16, E4m3fn, E4m3fnuz, Fp16, Fp32, Uint8},
    Error, Result, Stream, Tensor, TensorView,
    device::Rows,
    error::require,
    mxfp4,
    ops::{SCALE_BLOCK, gemm::problem::Scaling},
};

const FLOATS: [DType; 3] = [Bf16, Fp16, Fp32];
const PROJECTIONS: [&str; 3] = ["gate", "up", "down"];

/// The rows or the columns that are taken from a stored matrix.
#[derive(Clone)]
struct Axis {
    share: Share,
    /// Entry i lies at `i * step + phase`.
    step: usize,
    phase: usize,
}

impl Axis {
    fn of(share: Share) -> Self {
        Self { share, step: 1, phase: 0 }
    }

    fn whole(range: Range<usize>) -> Self {
        Self::of(Share { own: range.clone(), held: range })
    }

    /// The scales of a share.
    fn blocks(share: &Share, block: usize) -> Self {
        Self::whole(share.held.start / block..share.held.end.div_ceil(block))
    }

    /// Of a tensor that holds several matrices of `rows`.
    fn within(self, matrix: usize, rows: usize) -> Self {
        Self { phase: self.phase + matrix * rows, ..self }
    }
}

/// A matrix that is yet to be copied. What it holds and does not own is zero.
struct Cut<'c> {
    from: Stored<'c>,
    /// Elements of a stored row.
    pitch: usize,
    rows: Axis,
    columns: Share,
}

impl<'c> Cut<'c> {
    fn new(from: Stored<'c>, pitch: usize, rows: Axis, columns: Axis) -> Self {
        Self { from, pitch, rows, columns: columns.share }
    }

    fn sides(&self) -> [usize; 2] {
        [self.rows.share.held.len(), self.columns.held.len()]
    }

    fn bytes(&self, dtype: DType) -> Vec<u8> {
        let (Axis { share: rows, step, phase }, Share { own, held }) = (&self.rows, &self.columns);
        let (from, size) = (self.from.dtype, self.from.dtype.size());
        let mut bytes = vec![0; rows.held.len() * held.len() * size];
        for row in rows.own.clone() {
            let source = &self.from.bytes[((row * step + phase) * self.pitch + own.start) * size..];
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
            return converted;
        }
        bytes
    }
}

enum Content<'c> {
    /// One for each expert.
    Plain(Vec<Cut<'c>>),
    /// FP8 scales, for values that are halved on their way to e4m3fnuz.
    Doubled(Vec<Cut<'c>>),
    /// Codes and scales.
    Packed(Vec<[Cut<'c>; 2]>),
}

/// One tensor of a loaded layer.
pub(crate) struct Part<'c> {
    /// Such as `experts.up.scales`.
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    content: Content<'c>,
}

impl Part<'_> {
    /// `to` has been checked against it.
    fn write(&self, stream: &Stream, to: TensorView<'_>) -> Result<()> {
        let upload = |index: usize, bytes: &[u8]| {
            let rows = Rows::one(to.address + (index * bytes.len()) as u64, bytes.len());
            // SAFETY: `to` is contiguous memory of this device, and its shape is that of the cuts.
            unsafe { stream.device().backend().upload(stream.handle(), rows, bytes) }
        };
        match &self.content {
            Content::Plain(cuts) => {
                (0..).zip(cuts).try_for_each(|(index, cut)| upload(index, &cut.bytes(self.dtype)))
            }
            Content::Doubled(cuts) => (0..).zip(cuts).try_for_each(|(index, cut)| {
                let bytes = cut.bytes(Fp32);
                let scales = bytes.as_chunks().0.iter().map(|scale| f32::from_le_bytes(*scale));
                upload(index, &Vec::from_iter(scales.flat_map(|scale| (2.0 * scale).to_le_bytes())))
            }),
            Content::Packed(pairs) => {
                let [codes, scales] =
                    pairs[0].each_ref().map(|it| Tensor::unfilled(stream, Uint8, &it.sides()));
                let (codes, scales) = (codes?, scales?);
                for (index, pair) in pairs.iter().enumerate() {
                    codes.write_bytes(stream, &pair[0].bytes(Uint8))?;
                    scales.write_bytes(stream, &pair[1].bytes(Uint8))?;
                    mxfp4::pack(stream, &codes, &scales, to.select(index)?)?;
                }
                stream.synchronize()
            }
        }
    }
}

/// Finds and checks every tensor before any is copied.
struct Reader<'c> {
    checkpoint: &'c Checkpoint,
    sizes: Sizes,
    fp8: DType,
    experts: Range<usize>,
    /// This rank's index among those that share an expert, and their number.
    tp: (usize, usize),
    has_own_tokens: bool,
    parts: Vec<Part<'c>>,
}

impl<'c> Reader<'c> {
    fn add(
        &mut self,
        name: impl Into<String>,
        dtype: DType,
        shape: &[usize],
        content: Content<'c>,
    ) {
        self.parts.push(Part { name: name.into(), dtype, shape: shape.into(), content });
    }

    fn whole(&mut self, name: &str, stored: &str, dtype: DType, shape: &[usize]) -> Result<()> {
        let (from, count) = (self.checkpoint.get(stored, &FLOATS, shape)?, shape.iter().product());
        let cut = Cut::new(from, count, Axis::whole(0..1), Axis::whole(0..count));
        self.add(name, dtype, shape, Content::Plain(vec![cut]));
        Ok(())
    }

    fn share(&self, part: Experts) -> Result<Share> {
        part.share(self.tp.0, self.tp.1).map_err(|why| Error::argument("the model", why))
    }

    /// gpt-oss: a tensor holds all the experts, and gate and up take turns in one.
    fn interleaved(&mut self) -> Result<()> {
        let Sizes { hidden, experts: all, routed, dtype, .. } = self.sizes;
        self.whole("gate", "router.weight", dtype, &[all, hidden])?;
        self.whole("gate.bias", "router.bias", Fp32, &[all])?;
        let (share, count) = (self.share(routed)?, self.experts.len());
        let halved = |Range { start, end }: &Range<usize>| start / 2..end / 2;
        for (index, projection) in PROJECTIONS.into_iter().enumerate() {
            let is_down = projection == "down";
            let (stem, n, k) = match is_down {
                true => ("experts.down_proj", hidden, routed.intermediate),
                false => ("experts.gate_up_proj", 2 * routed.intermediate, hidden),
            };
            let (rows, depth) = match is_down {
                true => (Axis::whole(0..n), share.clone()),
                false => {
                    (Axis { share: share.clone(), step: 2, phase: index }, Axis::whole(0..k).share)
                }
            };
            let blocks = k.div_ceil(mxfp4::BLOCK);
            let get = |end, types: &[DType], shape: &[usize]| {
                self.checkpoint.get(&format!("{stem}_{end}"), types, shape)
            };
            let codes = get("blocks", &[Uint8], &[all, n, blocks, mxfp4::BLOCK / 2])?;
            let scales = get("scales", &[Uint8], &[all, n, blocks])?;
            let bias = get("bias", &FLOATS, &[all, n])?;

            let bytes = Axis::of(Share { own: halved(&depth.own), held: halved(&depth.held) });
            let pair = |expert| {
                let rows = rows.clone().within(expert, n);
                [
                    Cut::new(codes, blocks * mxfp4::BLOCK / 2, rows.clone(), bytes.clone()),
                    Cut::new(scales, blocks, rows, Axis::blocks(&depth, mxfp4::BLOCK)),
                ]
            };
            let channels = rows.share.held.len();
            let [slices, width] = mxfp4::packed_shape(channels, depth.held.len());
            let pairs = Content::Packed(self.experts.clone().map(pair).collect());
            self.add(format!("experts.{projection}"), Uint8, &[count, slices, width], pairs);

            // The ranks' results are summed, so only the first adds the last bias.
            let mut rows = rows;
            if is_down && self.tp.0 > 0 {
                rows.share.own = 0..0;
            }
            let cut = |expert| Cut::new(bias, 1, rows.clone().within(expert, n), Axis::whole(0..1));
            let biases = Content::Plain(self.experts.clone().map(cut).collect());
            self.add(format!("experts.{projection}.bias"), Fp32, &[count, channels], biases);
        }
        Ok(())
    }

    /// DeepSeek and Qwen: each projection of each expert is a tensor.
    fn separate(&mut self) -> Result<()> {
        let Sizes { hidden, experts: all, routed, shared, dtype, biased, .. } = self.sizes;
        self.whole("gate", "gate.weight", dtype, &[all, hidden])?;
        if biased {
            self.whole("router.bias", "gate.e_score_correction_bias", Fp32, &[all])?;
        }
        let stems: Vec<_> =
            self.experts.clone().map(|expert| format!("experts.{expert}")).collect();
        self.mlp("experts", (routed, self.share(routed)?), &stems, &[stems.len()])?;
        // Where the ranks' results are summed, the shared experts go with the first routed ones.
        let Some(shared) = shared.filter(|_| self.has_own_tokens || self.experts.start == 0) else {
            return Ok(());
        };
        let whole = Axis::whole(0..shared.intermediate).share;
        let share = if self.has_own_tokens { whole } else { self.share(shared)? };
        self.mlp("shared", (shared, share), &["shared_experts".into()], &[])
    }

    fn mlp(
        &mut self,
        name: &str,
        (part, share): (Experts, Share),
        stems: &[String],
        lead: &[usize],
    ) -> Result<()> {
        let hidden = Axis::whole(0..self.sizes.hidden).share;
        let (stored, dtype) = match part.is_fp8() {
            true => (E4m3fn, self.fp8),
            false => (self.sizes.dtype, self.sizes.dtype),
        };
        for projection in PROJECTIONS {
            let mut sides = [(part.intermediate, &share), (self.sizes.hidden, &hidden)];
            sides.rotate_left(usize::from(projection == "down"));
            let cuts = |end: &str, types: &[DType], block: usize| -> Result<Vec<Cut<'c>>> {
                let shape = sides.map(|(length, _)| length.div_ceil(block));
                let axes = sides.map(|(_, it)| {
                    if block == 1 { Axis::of(it.clone()) } else { Axis::blocks(it, block) }
                });
                let cut = |stem| {
                    let from = self.checkpoint.get(
                        &format!("{stem}.{projection}_proj.{end}"),
                        types,
                        &shape,
                    )?;
                    Ok(Cut::new(from, shape[1], axes[0].clone(), axes[1].clone()))
                };
                stems.iter().map(cut).collect()
            };
            let values = cuts("weight", &[stored], 1)?;
            let scales = part
                .is_fp8()
                .then(|| cuts("weight_scale_inv", &FLOATS, SCALE_BLOCK))
                .transpose()?;
            let shape = |cuts: &[Cut<'_>]| [lead, &cuts[0].sides()].concat();
            self.add(
                format!("{name}.{projection}"),
                dtype,
                &shape(&values),
                Content::Plain(values),
            );
            if let Some(scales) = scales {
                let content = if dtype == E4m3fnuz { Content::Doubled } else { Content::Plain };
                self.add(
                    format!("{name}.{projection}.scales"),
                    Fp32,
                    &shape(&scales),
                    content(scales),
                );
            }
        }
        Ok(())
    }
}

/// What `rank` holds of a layer, besides its tensors.
#[derive(Clone, Copy, Debug)]
pub(super) struct Held {
    /// Of the whole layer.
    pub sizes: Sizes,
    pub first_expert: usize,
    /// Of a routed expert, on this rank.
    pub intermediate: usize,
}

impl Model {
    /// Checks the whole layer, asks `place` for each part's memory, and only then copies.
    pub(super) fn fill<'v>(
        &self,
        stream: &Stream,
        path: &Path,
        [layer, rank]: [usize; 2],
        place: impl FnOnce(&[Part<'_>]) -> Result<Vec<TensorView<'v>>>,
    ) -> Result<Held> {
        let ranks = self.ep * self.tp;
        require!(rank < ranks, "rank", "must be under ep x tp, which is {ranks}, not {rank}");
        let checkpoint = Checkpoint::open(path, layer)?;
        let sizes = self.stored_sizes(&checkpoint)?;
        let count = sizes.experts / self.ep;
        let first_expert = rank / self.tp * count;
        let mut reader = Reader {
            checkpoint: &checkpoint,
            sizes,
            fp8: stream.device().fp8(),
            experts: first_expert..first_expert + count,
            tp: (rank % self.tp, self.tp),
            has_own_tokens: self.has_own_tokens,
            parts: Vec::new(),
        };
        if sizes.has_biases { reader.interleaved() } else { reader.separate() }?;

        let views = place(&reader.parts)?;
        require!(views.len() == reader.parts.len(), "weights", "must be those of this layer");
        for (Part { name, dtype, shape, .. }, view) in reader.parts.iter().zip(&views) {
            let is_here = view.device == stream.device().facts().id && view.is_contiguous();
            require!(
                is_here && view.dtype() == *dtype && view.shape() == shape,
                name,
                "must be contiguous {dtype} of the shape {shape:?}, on the stream's device"
            );
        }
        reader.parts.iter().zip(views).try_for_each(|(part, view)| part.write(stream, view))?;
        Ok(Held { sizes, first_expert, intermediate: reader.share(sizes.routed)?.held.len() })
    }

    /// Of the model's kinds of layer, the one that the checkpoint has here.
    fn stored_sizes(&self, checkpoint: &Checkpoint) -> Result<Sizes> {
        let is_stored = |part: Experts, stem: &str| {
            part.is_fp8() == checkpoint.has(&format!("{stem}.down_proj.weight_scale_inv"))
        };
        let fits = |sizes: &&Sizes| {
            is_stored(sizes.routed, "experts.0")
                && sizes.shared.is_none_or(|shared| is_stored(shared, "shared_experts"))
        };
        let sizes = *self.layers.iter().find(fits).unwrap_or(&self.layers[0]);
        let is_known = match sizes.routed.scaling {
            Scaling::Mxfp4 => sizes.has_biases,
            Scaling::Block | Scaling::None => !sizes.has_biases,
            Scaling::Tensor | Scaling::Row => false,
        };
        if !is_known || checkpoint.has("shared_expert_gate.weight") {
            return Err(self.config.refuse_whole(
                "describes weights that cannot be loaded; those of gpt-oss can in MXFP4, and those of DeepSeek and Qwen3 in 16 bits or block-scaled FP8, unless their shared experts have a gate",
            ));
        }
        Ok(sizes)
    }
}
