//! Works out from a checkpoint's names and shapes where each projection of a block lies.

use super::{
    checkpoint::Checkpoint,
    layer::Experts,
    matrices::{Site, Stacking},
    names::{self, Stems},
    quantization::Dialect,
};

#[derive(Clone, Copy)]
pub(super) struct Finder<'c> {
    pub checkpoint: &'c Checkpoint,
    pub dialect: Dialect,
    /// Whether the rows of gate and up alternate where one tensor has both.
    pub interleaves: bool,
}

impl<'c> Finder<'c> {
    fn shape_of(&self, stem: &str) -> Option<Vec<usize>> {
        let described = |end| self.checkpoint.describe(&format!("{stem}{end}"));
        names::VALUES.iter().find_map(described).map(|(_, shape)| shape)
    }

    /// Down is left out, as layouts share its name.
    fn has(&self, prefix: &str, [gate, up, _]: Stems) -> bool {
        [gate, up].iter().any(|stem| self.shape_of(&format!("{prefix}{stem}")).is_some())
    }

    /// The projections of `all` routed experts that take rows of `width`.
    pub fn routed(&self, part: Experts, all: usize, width: usize) -> Vec<Site<'c>> {
        let Some(&(prefix, stems)) =
            names::STACKED.iter().find(|(prefix, stems)| self.has(prefix, *stems))
        else {
            let prefixes = Vec::from_iter((0..all).map(|expert| format!("experts.{expert}.")));
            let stems = names::SINGLE
                .into_iter()
                .find(|&stems| prefixes.iter().any(|it| self.has(it, stems)));
            return self.mlp(&prefixes, stems.unwrap_or(names::SINGLE[0]), part, width);
        };
        let mut sites = self.mlp(&[prefix.into()], stems, part, width);
        // Those whose output channels are the last dimension are transposed. One of them may be square.
        let channels_at = |axis: usize| {
            sites.iter().all(|site| {
                let channels = site.sides[0] * (1 + usize::from(site.half.is_some()));
                self.shape_of(&site.stems[0])
                    .is_some_and(|shape| shape.get(axis) == Some(&channels))
            })
        };
        let (is_transposed, last) = (!channels_at(1) && channels_at(2), sites.len() - 1);
        for (index, site) in sites.iter_mut().enumerate() {
            (site.experts, site.stacking, site.is_transposed) = match prefix {
                names::DBRX => (all, Stacking::Merged, index == last),
                _ => (all, Stacking::Stacked, is_transposed),
            };
        }
        sites
    }

    pub fn has_shared(&self) -> bool {
        self.checkpoint.names().any(|name| names::SHARED.iter().any(|it| name.starts_with(it)))
    }

    pub fn shared(&self, part: Experts, hidden: usize) -> Vec<Site<'c>> {
        let layouts =
            names::SHARED.into_iter().flat_map(|prefix| names::SINGLE.map(|stems| (prefix, stems)));
        // Two layouts differ only in the gate.
        let lacks_gate = |&(prefix, [gate, ..]): &(&str, Stems)| !self.has(prefix, [gate; 3]);
        let found =
            layouts.filter(|&(prefix, stems)| self.has(prefix, stems)).min_by_key(lacks_gate);
        let (prefix, stems) = found.unwrap_or((names::SHARED[0], names::SINGLE[0]));
        self.mlp(&[prefix.into()], stems, part, hidden)
    }

    /// Into the latent space, and out of it.
    pub fn latent(&self, width: usize, hidden: usize) -> [Site<'c>; 2] {
        let is_there = |stems: &[&str; 2]| stems.iter().any(|stem| self.shape_of(stem).is_some());
        let [down, up] = names::LATENT.into_iter().find(is_there).unwrap_or(names::LATENT[0]);
        [self.site(vec![down.into()], [width, hidden]), self.site(vec![up.into()], [hidden, width])]
    }

    /// Gate if there is one, up and down, with tensors after each of the `prefixes`.
    fn mlp(
        &self,
        prefixes: &[String],
        stems: Stems,
        part: Experts,
        hidden: usize,
    ) -> Vec<Site<'c>> {
        let site = |index: usize| {
            let own = prefixes.iter().map(|prefix| format!("{prefix}{}", stems[index])).collect();
            let sides =
                if index < 2 { [part.intermediate, hidden] } else { [hidden, part.intermediate] };
            let is_fused = index < 2 && part.is_gated && stems[0] == stems[1];
            Site { half: is_fused.then_some((index, self.interleaves)), ..self.site(own, sides) }
        };
        (usize::from(!part.is_gated)..3).map(site).collect()
    }

    fn site(&self, stems: Vec<String>, sides: [usize; 2]) -> Site<'c> {
        let Self { checkpoint, dialect, .. } = *self;
        let (experts, stacking) = (stems.len(), Stacking::Apart);
        Site {
            checkpoint,
            stems,
            stacking,
            experts,
            is_transposed: false,
            sides,
            half: None,
            dialect,
        }
    }
}
