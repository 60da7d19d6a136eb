//! Finds and checks the tensors of one rank's share of a layer, before any is copied.

use std::collections::HashSet;

use super::{
    Model,
    assembly::{self, Assembly, Matrix, Projections},
    checkpoint::Checkpoint,
    cut::{Axis, Cut},
    family::Extra,
    layer::{Experts, LatentSpace, Share, Sizes},
    matrices::{FLOATS, Site, Taken},
    names,
    part::{Content, Part},
    quantization::Scheme,
    sites::Finder,
};
use crate::{
    DType::{self, E4m3fnuz, Fp32, Int32, Int64, Uint8},
    Error, Result, Target,
    ops::{Format, format::RowScales, packed::Packed},
};

pub(super) struct Reader<'c> {
    model: &'c Model,
    checkpoint: &'c Checkpoint,
    target: Target,
    /// The config's, until the checkpoint has shown this layer's own formats.
    sizes: Sizes,
    /// This rank's index among those that share out the experts, and among those that share one.
    ep_index: usize,
    tp_index: usize,
    parts: Vec<Part<'c>>,
    /// The names of the tensors that this rank or another one uses.
    used: HashSet<String>,
}

impl<'c> Reader<'c> {
    pub fn read(
        model: &'c Model,
        checkpoint: &'c Checkpoint,
        target: Target,
        [layer, rank]: [usize; 2],
    ) -> Result<(Assembly, Vec<Part<'c>>)> {
        let limits =
            model.description.limits.each_ref().map(|it| it.get(layer).copied().unwrap_or(0.0));
        let mut reader = Self {
            model,
            checkpoint,
            target,
            sizes: model.description.layers[0].with_limits(limits),
            ep_index: rank / model.tp,
            tp_index: rank % model.tp,
            parts: Vec::new(),
            used: HashSet::new(),
        };
        let assembly = reader.block()?;
        match checkpoint.names().find(|name| !reader.used.contains(*name)) {
            Some(name) => {
                Err(checkpoint.refuse(name, "has no place in the block that the config describes"))
            }
            None => Ok((assembly, reader.parts)),
        }
    }

    fn block(&mut self) -> Result<Assembly> {
        let (model, description) = (self.model, &self.model.description);
        let (dialect, interleaves) =
            (description.quantization.dialect, description.family.has(Extra::Interleaved));
        let finder = Finder { checkpoint: self.checkpoint, dialect, interleaves };
        let Sizes { hidden, experts: all, routed, .. } = self.sizes;
        self.router()?;

        let placement = model.placement(model.has_own_tokens);
        if let Some(map) = placement.map(model.has_own_tokens.then_some(self.ep_index)) {
            self.add_given(
                assembly::EXPERT_MAP,
                Int32,
                map.into_iter().map(|slot| slot as f64).collect(),
            );
        }
        let sites = finder.routed(routed, all, self.sizes.width());
        self.sizes.routed.scheme = self.scheme(&sites, 0)?;
        let held = placement.experts_of(self.ep_index);
        let share = self.share(self.sizes.routed)?;
        let experts = self.mlp("experts", &sites, self.sizes.routed, share, Some(held))?;

        // A family's default alone does not call for tensors.
        self.sizes.shared =
            self.sizes.shared.filter(|_| description.states_shared || finder.has_shared());
        let shared = self.shared(&finder)?;
        let mut latent = Vec::new();
        if let Some(space) = self.sizes.latent {
            let sites = finder.latent(space.width, hidden);
            let scheme = self.scheme(&sites, 2)?.taking_fp4(false);
            self.sizes.latent = Some(LatentSpace { scheme, ..space });
            for (name, site) in ["latent.down", "latent.up"].into_iter().zip(&sites) {
                let shares = site.sides.map(|side| Axis::whole(0..side).share);
                latent.push(self.matrix(
                    name.into(),
                    site,
                    scheme,
                    &Taken { experts: &[0], shares },
                    &[],
                )?);
            }
            if space.norm.is_some() {
                if model.ep * model.tp > 1 && !model.has_own_tokens {
                    let problem = "normalises the sum of all experts, so it can be shared out only over an exchange";
                    return Err(model.config.refuse("latent_moe_use_norm", problem));
                }
                self.whole(assembly::LATENT_NORM, names::LATENT_NORM, Fp32, &[space.width])?;
            }
        }
        let singles = self.parts.iter().map(|part| &*part.name);
        Ok(Assembly {
            sizes: self.sizes,
            part_of: (placement.run_of(self.ep_index).start, placement.len()),
            singles: assembly::SINGLES
                .into_iter()
                .filter(|it| singles.clone().any(|name| name == *it))
                .collect(),
            experts,
            shared,
            latent,
        })
    }

    fn router(&mut self) -> Result<()> {
        let (family, Sizes { hidden, experts: all, dtype, top_k, .. }) =
            (self.model.description.family, self.sizes);
        self.whole(assembly::GATE, names::GATE, dtype, &[all, hidden])?;
        if self.sizes.has_gate_bias {
            self.whole(assembly::GATE_BIAS, names::GATE_BIAS, Fp32, &[all])?;
        }
        let table = self
            .checkpoint
            .describe(names::HASH_TABLE[0])
            .filter(|_| family.has(Extra::HashLayers));
        if let Some((_, shape)) = table {
            let sides = [shape.first().copied().unwrap_or(1).max(1), top_k];
            let ids = Cut::whole(
                self.checkpoint.get(names::HASH_TABLE[0], &[Int32, Int64], &[&sides])?,
                sides,
            );
            if ids.values()?.iter().any(|id| !(0.0..all as f64).contains(id)) {
                return Err(self
                    .checkpoint
                    .refuse(names::HASH_TABLE[0], &format!("must name experts under {all}")));
            }
            self.used.insert(names::HASH_TABLE[0].into());
            self.add(assembly::TABLE.into(), Int32, &sides, Content::Plain(vec![ids]));
            self.sizes.biased = false;
        } else if self.sizes.biased && family.has(Extra::ZeroBias) {
            self.add_given(assembly::ROUTER_BIAS, Fp32, vec![0.0; all]);
        } else if self.sizes.biased {
            self.whole(assembly::ROUTER_BIAS, names::ROUTER_BIAS, Fp32, &[all])?;
        }
        if self.sizes.gate_norm.is_some() {
            let weight = self.find(names::GATE_NORM, &[hidden])?.values()?;
            self.add_given(
                assembly::GATE_NORM,
                Fp32,
                weight.iter().map(|it| it / (hidden as f64).sqrt()).collect(),
            );
            self.whole(assembly::EXPERT_SCALES, names::EXPERT_SCALES, Fp32, &[all])?;
        }
        Ok(())
    }

    fn shared(&mut self, finder: &Finder<'c>) -> Result<Option<Projections>> {
        let (model, hidden) = (self.model, self.sizes.hidden);
        // Qwen saves it even for a shared expert of no channels.
        let has_own_gate = model.description.family.has(Extra::SharedGate);
        self.used.extend(has_own_gate.then(|| names::SHARED_GATE[0].into()));
        let Some(part) = self.sizes.shared else { return Ok(None) };
        let sites = finder.shared(part, hidden);
        let part = Experts { scheme: self.scheme(&sites, 1)?, ..part };
        self.sizes.shared = Some(part);
        // Where the ranks' results are summed, the shared experts go with the first routed ones.
        if !model.has_own_tokens && self.ep_index > 0 {
            return Ok(None);
        }
        if has_own_gate {
            self.whole(assembly::SHARED_GATE, names::SHARED_GATE, Fp32, &[hidden])?;
        } else if self.sizes.has_shared_gate {
            // The sigmoid of 0 is the half that a mean needs.
            self.add_given(assembly::SHARED_GATE, Fp32, vec![0.0; hidden]);
        }
        let whole = Axis::whole(0..part.intermediate).share;
        let share = if model.has_own_tokens { whole } else { self.share(part)? };
        self.mlp("shared", &sites, part, share, None).map(Some)
    }

    /// Gives its name.
    fn add(&mut self, name: String, dtype: DType, shape: &[usize], content: Content<'c>) -> String {
        self.parts.push(Part { name: name.clone(), dtype, shape: shape.into(), content });
        name
    }

    fn add_given(&mut self, name: &str, dtype: DType, values: Vec<f64>) -> String {
        self.add(name.into(), dtype, &[values.len()], Content::Plain(vec![Cut::Given(values)]))
    }

    /// The tensor of floats that has one of these names, as one row.
    fn find(&mut self, names: &[&str], shape: &[usize]) -> Result<Cut<'c>> {
        let name =
            names.iter().find(|it| self.checkpoint.describe(it).is_some()).unwrap_or(&names[0]);
        self.used.insert((*name).into());
        Ok(Cut::whole(self.checkpoint.get(name, &FLOATS, &[shape])?, [1, shape.iter().product()]))
    }

    /// It becomes `dtype`, unless it is fp32: rounding a gate would change the choice of experts.
    fn whole(&mut self, name: &str, stored: &[&str], dtype: DType, shape: &[usize]) -> Result<()> {
        let cut = self.find(stored, shape)?;
        let dtype = if cut.stored_type() == Some(Fp32) { Fp32 } else { dtype };
        self.add(name.into(), dtype, shape, Content::Plain(vec![cut]));
        Ok(())
    }

    fn share(&self, part: Experts) -> Result<Share> {
        part.share(self.tp_index, self.model.tp).map_err(|why| Error::argument("the model", why))
    }

    /// That of a `kind` of module, as in [`Modules`](super::modules::Modules), in this layer. All
    /// its tensors count as used, as other ranks take those that this one does not.
    fn scheme(&mut self, sites: &[Site<'c>], kind: usize) -> Result<Scheme> {
        let schemes = &self.model.description.quantization.schemes;
        let scheme =
            sites[0].scheme(schemes[kind].iter().chain(schemes.iter().flatten()).copied())?;
        let biases =
            names::BIASES.iter().filter(|_| self.model.description.family.has(Extra::Biases));
        for site in sites {
            for end in site.ends(scheme.stored).into_iter().chain(biases.clone().copied()) {
                self.used.extend(site.stems.iter().map(|stem| format!("{stem}{end}")));
            }
        }
        Ok(self.model.as_chosen(scheme))
    }

    /// `held` are the experts to take, if they are routed ones.
    fn mlp(
        &mut self,
        name: &str,
        sites: &[Site<'c>],
        part: Experts,
        share: Share,
        held: Option<&[usize]>,
    ) -> Result<Projections> {
        let (experts, lead) = (held.unwrap_or(&[0]), Vec::from_iter(held.map(<[_]>::len)));
        let mut found = Projections { activation: part.activation, ..Projections::default() };
        for (projection, site) in ["gate", "up", "down"][3 - sites.len()..].iter().zip(sites) {
            let (name, is_down) = (format!("{name}.{projection}"), *projection == "down");
            let whole = |side: usize| Axis::whole(0..site.sides[side]).share;
            let shares =
                if is_down { [whole(0), share.clone()] } else { [share.clone(), whole(1)] };
            let taken = Taken { experts, shares };
            found.matrices.push(self.matrix(name.clone(), site, part.scheme, &taken, &lead)?);
            if self.sizes.has_biases {
                let shape = [&lead[..], &[taken.shares[0].held.len()]].concat();
                let biases = Content::Plain(self.biases(site, &taken, is_down)?);
                found.biases.push(self.add(format!("{name}.bias"), Fp32, &shape, biases));
            }
        }
        if part.scheme == Scheme::of(Format::TENSOR) && sites[0].end(names::INPUT_SCALES).is_some()
        {
            let (down, others) = sites.split_last().expect("an MLP has projections");
            for (stage, sites) in [("input", others), ("hidden", std::slice::from_ref(down))] {
                let scale = self.static_scale(sites)?;
                found.static_scales.push(self.add_given(
                    &format!("{name}.{stage}_scale"),
                    Fp32,
                    vec![scale],
                ));
            }
        }
        Ok(found)
    }

    /// The largest of all experts', as the engines take it.
    fn static_scale(&self, sites: &[Site<'c>]) -> Result<f64> {
        let mut largest = 0.0;
        for site in sites {
            let scales =
                site.scalars(site.end(names::INPUT_SCALES).unwrap_or(names::INPUT_SCALES[0]))?;
            largest = scales.into_iter().fold(largest, f64::max);
        }
        Ok(if self.target.fp8() == E4m3fnuz { 2.0 * largest } else { largest })
    }

    fn biases(
        &mut self,
        site: &Site<'c>,
        taken: &Taken<'_>,
        is_down: bool,
    ) -> Result<Vec<Cut<'c>>> {
        let mut rows = taken.shares[0].clone();
        // The ranks' results are summed, so only the first adds the last bias.
        if is_down && self.tp_index > 0 {
            rows.own = 0..0;
        }
        if !self.model.description.family.has(Extra::OutputBias) {
            return site.biases(taken.experts, rows);
        }
        let output = self.find(names::OUTPUT_BIAS, &[self.sizes.hidden])?.values()?;
        let values =
            if is_down && !rows.own.is_empty() { output } else { vec![0.0; rows.held.len()] };
        Ok(taken.experts.iter().map(|_| Cut::Given(values.clone())).collect())
    }

    /// `lead` has the number of experts, if they have a dimension.
    fn matrix(
        &mut self,
        name: String,
        site: &Site<'c>,
        scheme: Scheme,
        taken: &Taken<'_>,
        lead: &[usize],
    ) -> Result<Matrix> {
        let (stored, (format, dtype)) = (scheme.stored, self.sizes.operands(scheme, self.target)?);
        let shape = |sides: &[usize]| [lead, sides].concat();
        let values = site.values(stored, self.sizes.dtype, taken)?;
        let [n, k] = taken.shares.each_ref().map(|share| share.held.len());
        if format == Format::UNSCALED {
            return Ok(Matrix::Plain {
                values: self.add(name, dtype, &shape(&[n, k]), Content::Plain(values)),
            });
        }
        let (scales, scales_name) = (site.scales(stored, taken)?, format!("{name}.scales"));
        let Some(packed) = Packed::of(format, dtype)? else {
            let content = if dtype == E4m3fnuz { Content::Doubled } else { Content::Plain };
            let values = self.add(name, dtype, &shape(&[n, k]), Content::Plain(values));
            let scales = self.add(scales_name, Fp32, &shape(&scales[0].sides()), content(scales));
            return Ok(Matrix::Scaled { values, scales });
        };

        let scale_types = packed.packing().scale_types;
        let scale_type =
            scales[0].stored_type().filter(|it| scale_types.contains(it)).unwrap_or(scale_types[0]);
        let mut sources = vec![(packed.code_type(), values), (scale_type, scales)];
        if stored.packing().is_some_and(|it| it.zero_points == Some(true)) {
            sources.push((Uint8, site.zero_points(stored, taken)?));
        }
        let data =
            self.add(name, Uint8, &shape(&packed.shape(n, k)), Content::Packed(packed, sources));
        let scales = match packed.packing().row_scales {
            RowScales::None => None,
            RowScales::Derived => Some(self.add(scales_name, Fp32, &shape(&[n]), Content::Derived)),
            RowScales::Given => {
                let all = site.global_scales()?;
                let own = Cut::Given(taken.experts.iter().map(|&expert| all[expert]).collect());
                Some(self.add(scales_name, Fp32, &shape(&[1, 1]), Content::Plain(vec![own])))
            }
        };
        Ok(Matrix::Packed { data, format: packed, sides: [n, k], scales })
    }
}
