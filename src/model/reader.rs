//! Finds and checks the tensors of one rank's share of a layer, before any is copied.

use std::{collections::HashSet, ops::Range};

use super::{
    assembly::{Assembly, Matrix, Projections},
    checkpoint::Checkpoint,
    cut::{Axis, Content, Cut, Part},
    family::{ExpertLayout, Tensors},
    layer::{Experts, Share, Sizes},
};
use crate::{
    DType::{self, Bf16, E4m3fn, E4m3fnuz, Fp16, Fp32, Uint8},
    Error, Result,
    ops::packed::Packed,
};

const FLOATS: [DType; 3] = [Bf16, Fp16, Fp32];
const PROJECTIONS: [&str; 3] = ["gate", "up", "down"];

pub(super) struct Reader<'c> {
    pub checkpoint: &'c Checkpoint,
    pub names: &'static Tensors,
    pub sizes: Sizes,
    pub fp8: DType,
    pub experts: Range<usize>,
    /// This rank's index among those that share an expert, and their number.
    pub tp: (usize, usize),
    pub has_own_tokens: bool,
    pub parts: Vec<Part<'c>>,
    /// The names of the tensors that this rank or another one uses.
    pub used: HashSet<String>,
}

impl<'c> Reader<'c> {
    pub fn read(mut self) -> Result<(Assembly, Vec<Part<'c>>)> {
        let (names, sizes @ Sizes { hidden, experts: all, dtype, .. }) = (self.names, self.sizes);
        let gate = self.whole("gate", names.gate, dtype, &[all, hidden])?;
        let gate_bias =
            names.gate_bias.map(|it| self.whole("gate.bias", it, Fp32, &[all])).transpose()?;
        let router_bias = sizes
            .biased
            .then(|| self.whole("router.bias", names.router_bias, Fp32, &[all]))
            .transpose()?;
        let (experts, shared) = match names.layout {
            ExpertLayout::Separate { projections, shared } => self.separate(projections, shared)?,
            ExpertLayout::Stacked { gate_up, down, ends } => {
                (self.stacked([gate_up, down], ends)?, None)
            }
        };
        if let Some(name) = self.checkpoint.names().find(|name| !self.used.contains(*name)) {
            return Err(self
                .checkpoint
                .refuse(name, "has no place in the block that the config describes"));
        }
        let first_expert = self.experts.start;
        Ok((
            Assembly { sizes, first_expert, gate, gate_bias, router_bias, experts, shared },
            self.parts,
        ))
    }

    /// Gives its name.
    fn add(&mut self, name: String, dtype: DType, shape: &[usize], content: Content<'c>) -> String {
        self.parts.push(Part { name: name.clone(), dtype, shape: shape.into(), content });
        name
    }

    /// It becomes `dtype`, unless it is fp32: rounding a gate would change the choice of experts.
    fn whole(&mut self, name: &str, stored: &str, dtype: DType, shape: &[usize]) -> Result<String> {
        let (from, count) = (self.checkpoint.get(stored, &FLOATS, shape)?, shape.iter().product());
        let dtype = if from.dtype == Fp32 { Fp32 } else { dtype };
        self.used.insert(stored.into());
        let cut = Cut::new(from, count, Axis::whole(0..1), Axis::whole(0..count));
        Ok(self.add(name.into(), dtype, shape, Content::Plain(vec![cut])))
    }

    fn share(&self, part: Experts) -> Result<Share> {
        part.share(self.tp.0, self.tp.1).map_err(|why| Error::argument("the model", why))
    }

    fn stacked(&mut self, [gate_up, down]: [&str; 2], ends: [&str; 3]) -> Result<Projections> {
        let Sizes { hidden, experts: all, routed, .. } = self.sizes;
        let format = Packed::of(routed.format)
            .ok_or_else(|| Error::argument("the model", "must have packed weights"))?;
        let (share, count, per_byte) =
            (self.share(routed)?, self.experts.len(), format.codes_per_byte());
        let (block, mut found) = (routed.format.block[1], Projections::default());
        let in_bytes = |Range { start, end }: &Range<usize>| start / per_byte..end / per_byte;
        for (index, projection) in PROJECTIONS.into_iter().enumerate() {
            let is_down = projection == "down";
            let (stem, n, k) = match is_down {
                true => (down, hidden, routed.intermediate),
                false => (gate_up, 2 * routed.intermediate, hidden),
            };
            let (rows, depth) = match is_down {
                true => (Axis::whole(0..n), share.clone()),
                false => {
                    (Axis { share: share.clone(), step: 2, phase: index }, Axis::whole(0..k).share)
                }
            };
            let names = ends.map(|end| format!("{}{stem}{end}", self.names.experts));
            let blocks = k.div_ceil(block);
            let codes =
                self.checkpoint.get(&names[0], &[Uint8], &[all, n, blocks, block / per_byte])?;
            let scales =
                self.checkpoint.get(&names[1], &[routed.format.scale], &[all, n, blocks])?;
            let bias = self.checkpoint.get(&names[2], &FLOATS, &[all, n])?;
            self.used.extend(names);

            let bytes = Axis::of(Share { own: in_bytes(&depth.own), held: in_bytes(&depth.held) });
            let pair = |expert| {
                let rows = rows.clone().within(expert, n);
                [
                    Cut::new(codes, blocks * block / per_byte, rows.clone(), bytes.clone()),
                    Cut::new(scales, blocks, rows, Axis::blocks(&depth, block)),
                ]
            };
            let (channels, k) = (rows.share.held.len(), depth.held.len());
            let [slices, width] = format.shape(channels, k);
            let pairs = Content::Packed(format, self.experts.clone().map(pair).collect());
            let data =
                self.add(format!("experts.{projection}"), Uint8, &[count, slices, width], pairs);
            found.matrices.push(Matrix::Packed { data, format, n: channels, k });

            // The ranks' results are summed, so only the first adds the last bias.
            let mut rows = rows;
            if is_down && self.tp.0 > 0 {
                rows.share.own = 0..0;
            }
            let cut = |expert| Cut::new(bias, 1, rows.clone().within(expert, n), Axis::whole(0..1));
            let biases = Content::Plain(self.experts.clone().map(cut).collect());
            found.biases.push(self.add(
                format!("experts.{projection}.bias"),
                Fp32,
                &[count, channels],
                biases,
            ));
        }
        Ok(found)
    }

    /// The routed experts and the shared ones.
    fn separate(
        &mut self,
        projections: [&str; 3],
        shared_stem: &str,
    ) -> Result<(Projections, Option<Projections>)> {
        let (Sizes { experts: all, routed, shared, .. }, experts) =
            (self.sizes, self.names.experts);
        let of = |stem: &str| projections.map(|projection| format!("{stem}.{projection}"));
        let of_expert = |expert: usize| of(&format!("{experts}{expert}"));
        (0..all).for_each(|expert| self.note_used(of_expert(expert), routed));
        shared.inspect(|shared| self.note_used(of(shared_stem), *shared));
        // Qwen saves it even for a shared expert of no channels. Any other has been refused.
        self.used.extend(shared.is_none().then(|| "shared_expert_gate.weight".into()));
        let stems = Vec::from_iter(self.experts.clone().map(of_expert));
        let routed = self.mlp("experts", (routed, self.share(routed)?), &stems, &[stems.len()])?;
        // Where the ranks' results are summed, the shared experts go with the first routed ones.
        let Some(shared) = shared.filter(|_| self.has_own_tokens || self.experts.start == 0) else {
            return Ok((routed, None));
        };
        let whole = Axis::whole(0..shared.intermediate).share;
        let share = if self.has_own_tokens { whole } else { self.share(shared)? };
        Ok((routed, Some(self.mlp("shared", (shared, share), &[of(shared_stem)], &[])?)))
    }

    fn note_used(&mut self, stems: [String; 3], part: Experts) {
        for end in &["weight", "weight_scale_inv"][..1 + usize::from(part.is_fp8())] {
            self.used.extend(stems.iter().map(|stem| format!("{stem}.{end}")));
        }
    }

    /// `stems` has the names of each expert's projections.
    fn mlp(
        &mut self,
        name: &str,
        (part, share): (Experts, Share),
        stems: &[[String; 3]],
        lead: &[usize],
    ) -> Result<Projections> {
        let (hidden, mut found) = (Axis::whole(0..self.sizes.hidden).share, Projections::default());
        let (stored, dtype) = match part.is_fp8() {
            true => (E4m3fn, self.fp8),
            false => (self.sizes.dtype, self.sizes.dtype),
        };
        for (index, projection) in PROJECTIONS.into_iter().enumerate() {
            let mut sides = [(part.intermediate, &share), (self.sizes.hidden, &hidden)];
            sides.rotate_left(usize::from(projection == "down"));
            let cuts = |end: &str, types: &[DType], block: [usize; 2]| -> Result<Vec<Cut<'c>>> {
                let shape = [0, 1].map(|side| sides[side].0.div_ceil(block[side]));
                let axes = [0, 1].map(|side| match block[side] {
                    1 => Axis::of(sides[side].1.clone()),
                    block => Axis::blocks(sides[side].1, block),
                });
                let cut = |stems: &[String; 3]| {
                    let from =
                        self.checkpoint.get(&format!("{}.{end}", stems[index]), types, &shape)?;
                    Ok(Cut::new(from, shape[1], axes[0].clone(), axes[1].clone()))
                };
                stems.iter().map(cut).collect()
            };
            let values = cuts("weight", &[stored], [1, 1])?;
            let scales = part
                .is_fp8()
                .then(|| cuts("weight_scale_inv", &FLOATS, part.format.block))
                .transpose()?;
            let shape = |cuts: &[Cut<'_>]| [lead, &cuts[0].sides()].concat();
            let values = self.add(
                format!("{name}.{projection}"),
                dtype,
                &shape(&values),
                Content::Plain(values),
            );
            found.matrices.push(match scales {
                None => Matrix::Plain { values },
                Some(scales) => {
                    let content = if dtype == E4m3fnuz { Content::Doubled } else { Content::Plain };
                    let scales = self.add(
                        format!("{values}.scales"),
                        Fp32,
                        &shape(&scales),
                        content(scales),
                    );
                    Matrix::Scaled { values, scales }
                }
            });
        }
        Ok(found)
    }
}
