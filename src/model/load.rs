//! Finds one rank's share of a layer in a checkpoint.

use std::{collections::HashSet, ops::Range, path::Path};

use super::{
    Model,
    checkpoint::Checkpoint,
    cut::{Axis, Content, Cut, Part},
    layer::{Experts, Share, Sizes},
};
use crate::{
    DType::{self, Bf16, E4m3fn, E4m3fnuz, Fp16, Fp32, Uint8},
    Error, Result, Stream, TensorView,
    error::require,
    mxfp4,
    ops::{SCALE_BLOCK, Scaling},
};

const FLOATS: [DType; 3] = [Bf16, Fp16, Fp32];
const PROJECTIONS: [&str; 3] = ["gate", "up", "down"];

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
    /// The names of the tensors that this rank or another one uses.
    used: HashSet<String>,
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

    /// It becomes `dtype`, unless it is fp32: rounding a gate would change the choice of experts.
    fn whole(&mut self, name: &str, stored: &str, dtype: DType, shape: &[usize]) -> Result<()> {
        let (from, count) = (self.checkpoint.get(stored, &FLOATS, shape)?, shape.iter().product());
        let dtype = if from.dtype == Fp32 { Fp32 } else { dtype };
        self.used.insert(stored.into());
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
            self.used.extend(["blocks", "scales", "bias"].map(|end| format!("{stem}_{end}")));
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
        let stem = |expert| format!("experts.{expert}");
        (0..all).for_each(|expert| self.note_used(&stem(expert), routed));
        shared.inspect(|shared| self.note_used("shared_experts", *shared));
        // Qwen saves it even for a shared expert of no channels. Any other has been refused.
        self.used.extend(shared.is_none().then(|| "shared_expert_gate.weight".into()));
        let stems = Vec::from_iter(self.experts.clone().map(stem));
        self.mlp("experts", (routed, self.share(routed)?), &stems, &[stems.len()])?;
        // Where the ranks' results are summed, the shared experts go with the first routed ones.
        let Some(shared) = shared.filter(|_| self.has_own_tokens || self.experts.start == 0) else {
            return Ok(());
        };
        let whole = Axis::whole(0..shared.intermediate).share;
        let share = if self.has_own_tokens { whole } else { self.share(shared)? };
        self.mlp("shared", (shared, share), &["shared_experts".into()], &[])
    }

    fn note_used(&mut self, stem: &str, part: Experts) {
        let ends = &["weight", "weight_scale_inv"][..1 + usize::from(part.is_fp8())];
        for end in ends {
            self.used
                .extend(PROJECTIONS.map(|projection| format!("{stem}.{projection}_proj.{end}")));
        }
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
    /// Checks the whole layer, asks `place` for each part's memory, and only then copies. Where
    /// that memory `is_in_use`, the whole share is read first, so that a failure leaves it alone.
    pub(super) fn fill<'v>(
        &self,
        stream: &Stream,
        path: &Path,
        [layer, rank]: [usize; 2],
        is_in_use: bool,
        place: impl FnOnce(Held, &[Part<'_>]) -> Result<Vec<TensorView<'v>>>,
    ) -> Result<Held> {
        let ranks = self.ep * self.tp;
        require!(rank < ranks, "rank", "must be under ep x tp, which is {ranks}, not {rank}");
        if let Some(conflict) = &self.description.conflict {
            return Err(conflict.clone());
        }
        let named =
            self.config.optional(&["transformers_weights"], "a file's name", |it| it.as_str())?;
        let checkpoint = Checkpoint::open(path, named, layer)?;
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
            used: HashSet::new(),
        };
        if sizes.has_biases { reader.interleaved() } else { reader.separate() }?;
        if let Some(name) = checkpoint.names().find(|name| !reader.used.contains(*name)) {
            return Err(
                checkpoint.refuse(name, "has no place in the block that the config describes")
            );
        }

        let held =
            Held { sizes, first_expert, intermediate: reader.share(sizes.routed)?.held.len() };
        let views = place(held, &reader.parts)?;
        require!(views.len() == reader.parts.len(), "weights", "must be those of this layer");
        for (Part { name, dtype, shape, .. }, view) in reader.parts.iter().zip(&views) {
            let is_here = view.device == stream.device().facts().id && view.is_contiguous();
            require!(
                is_here && view.dtype() == *dtype && view.shape() == shape,
                name,
                "must be contiguous {dtype} of the shape {shape:?}, on the stream's device"
            );
        }
        let mut placed = reader.parts.iter().zip(views);
        if is_in_use {
            let staged = reader.parts.iter().map(|part| part.read().collect::<Result<Vec<_>>>());
            let staged = staged.collect::<Result<Vec<_>>>()?;
            checkpoint.check_unchanged()?;
            for ((part, view), pieces) in placed.zip(staged) {
                part.write(stream, view, pieces.into_iter().map(Ok))?;
            }
        } else {
            placed.try_for_each(|(part, view)| part.write(stream, view, part.read()))?;
            checkpoint.check_unchanged()?;
        }
        Ok(held)
    }

    /// The config's layer, with each kind of expert in the format that the checkpoint has here.
    fn stored_sizes(&self, checkpoint: &Checkpoint) -> Result<Sizes> {
        let layers = &self.description.layers;
        let named = |start: &str, end: &str| {
            checkpoint.names().find(|name| name.starts_with(start) && name.ends_with(end))
        };
        let refuse_any = |start, end, problem| match named(start, end) {
            Some(name) => Err(checkpoint.refuse(name, problem)),
            None => Ok(()),
        };
        let mut sizes = layers[0];
        if sizes.has_biases {
            refuse_any(
                "experts.",
                "_proj",
                "is not in MXFP4, the one format of gpt-oss that is supported",
            )?;
            return match sizes.routed.scaling {
                Scaling::Mxfp4 => Ok(sizes),
                _ => Err(self
                    .config
                    .refuse_whole("must have the quant_method mxfp4 for gpt-oss to be loaded")),
            };
        }
        refuse_any(
            "experts.",
            "_proj",
            "stacks all experts, which is not supported; they must be stored one by one",
        )?;
        refuse_any(
            "shared_expert.",
            "",
            "is of a shared expert with a gate of its own, which is not supported",
        )?;
        refuse_any(
            "",
            ".weight_scale",
            "is a kind of scale that is not supported; FP8 weights need a weight_scale_inv for each 128x128 block",
        )?;
        if sizes.routed.scaling == Scaling::Mxfp4 && named("experts.", "_proj.weight").is_none() {
            return Err(self
                .config
                .refuse_whole("has MXFP4 weights, which can be loaded only for gpt-oss"));
        }

        let has_blocks = layers.iter().any(|layer| layer.routed.scaling == Scaling::Block);
        let stored = |part: Experts, stem| match named(stem, ".weight_scale_inv") {
            None => Ok(Experts { scaling: Scaling::None, ..part }),
            Some(_) if has_blocks => Ok(Experts { scaling: Scaling::Block, ..part }),
            Some(name) => Err(checkpoint.refuse(
                name,
                "needs a config with FP8 in 128x128 blocks, the one kind that can be loaded",
            )),
        };
        sizes.routed = stored(sizes.routed, "experts.")?;
        // A family's default alone does not call for tensors.
        let has_shared = self.description.states_shared || named("shared_experts.", "").is_some();
        let shared = sizes.shared.filter(|_| has_shared);
        sizes.shared = shared.map(|shared| stored(shared, "shared_experts.")).transpose()?;
        Ok(sizes)
    }
}
