//! Which of a block's modules the patterns of a quantisation config name.
//!
//! This decides only which kernels are listed: a layer is loaded as its tensors are stored. So a
//! pattern that cannot be judged quickly counts as a match.

use std::{collections::HashSet, sync::LazyLock};

use regex_lite::{Regex, RegexBuilder, escape};

use super::names::{self, Tensors};

/// Once they no longer differ in a layer's or an expert's number.
const MAX_PATTERNS: usize = 256;
const MAX_PROGRAM_BYTES: usize = 16 << 10;
/// Those that a pattern with a range or a choice of numbers is tried on.
const LAYERS: usize = 128;
const MAX_NUMBERED_PATTERNS: usize = 16;
const ROOTS: [&str; 6] =
    ["model.", "model.language_model.", "language_model.model.", "backbone.", "mtp.", ""];

/// Whose rule a pattern follows.
#[derive(Clone, Copy, Debug)]
pub(super) enum Matching {
    /// A regular expression for the start of a module's name, or the very end of the name.
    Transformers,
    /// The whole name, a class, or after `re:` a regular expression for the start.
    CompressedTensors,
    /// The whole name, with the shell's wildcards.
    ModelOpt,
}

impl Matching {
    fn expression(self, pattern: &str) -> String {
        match (self, pattern.strip_prefix("re:")) {
            (Self::Transformers, _) => format!("^(?:{pattern})|{}$", escape(pattern)),
            (Self::CompressedTensors, Some(expression)) => format!("^(?:{expression})"),
            (Self::CompressedTensors, None) if pattern == "Linear" => String::new(),
            (Self::CompressedTensors, None) => format!("^{}$", escape(pattern)),
            (Self::ModelOpt, _) => {
                let wild = [
                    (r"\*", ".*"),
                    (r"\?", "."),
                    (r"\[!", "[^"),
                    (r"\[", "["),
                    (r"\]", "]"),
                    (r"\-", "-"),
                ];
                let body =
                    wild.iter().fold(escape(pattern), |text, (from, to)| text.replace(from, to));
                format!("^{body}$")
            }
        }
    }
}

/// Whether it has the routed experts, the shared ones and the latent projections of some layer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Modules(pub [bool; 3]);

impl Modules {
    pub const ALL: Self = Self([true; 3]);
    pub const ROUTED: Self = Self([true, false, false]);

    pub fn others(self) -> Self {
        Self(self.0.map(|has_it| !has_it))
    }

    /// The kind of a module that is named in full, if it is one of a block's.
    pub fn of_name(name: &str, tensors: &Tensors) -> Option<Self> {
        let name = format!("{name}.");
        let has = |stems: &[String]| stems.iter().any(|stem| name.contains(&format!(".{stem}.")));
        Some(Self(stems_by_kind(tensors).each_ref().map(|it| has(it))))
            .filter(|it| *it != Self::default())
    }

    pub fn matched(patterns: &[&str], matching: Matching, tensors: &Tensors) -> Self {
        static NUMBER: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"\.\d+([.\\*$]|$)").expect("it is a valid expression"));
        let mut distinct = HashSet::new();
        for pattern in patterns {
            distinct.insert(NUMBER.replace_all(pattern, ".0$1"));
            if distinct.len() > MAX_PATTERNS {
                return Self::ALL;
            }
        }

        let (mut found, mut numbered, stems) = (Self::default(), 0, stems_by_kind(tensors));
        for pattern in distinct {
            let tells_numbers_apart = pattern.contains(|letter| matches!(letter, '1'..='9' | '?'));
            let is_literal = !pattern.contains(['(', '[', '{', '?', '|']);
            let layers = if tells_numbers_apart && !is_literal { LAYERS } else { 1 };
            numbered += usize::from(layers > 1);
            let built = RegexBuilder::new(&matching.expression(&pattern))
                .size_limit(MAX_PROGRAM_BYTES)
                .build();
            let Some(expression) = built.ok().filter(|_| numbered <= MAX_NUMBERED_PATTERNS) else {
                return Self::ALL;
            };
            for (has_it, stems) in found.0.iter_mut().zip(&stems) {
                *has_it =
                    *has_it || module_names(layers, stems).any(|name| expression.is_match(&name));
            }
        }
        found
    }
}

/// What follows `layers.N.` in the names of each kind of module.
fn stems_by_kind(Tensors { blocks, beside }: &Tensors) -> [Vec<String>; 3] {
    let within = |stems: &[&str]| {
        let each =
            blocks.iter().flat_map(|block| stems.iter().map(move |stem| format!("{block}{stem}")));
        let outside =
            stems.iter().filter(|stem| beside.iter().any(|it| format!("{stem}.").starts_with(it)));
        each.chain(outside.map(|&stem| stem.into())).collect()
    };
    let shared = names::SHARED.map(|prefix| prefix.trim_end_matches('.'));
    [
        within(&["experts", "experts.0", "moe"]),
        within(&shared),
        within(names::LATENT.as_flattened()),
    ]
}

fn module_names(layers: usize, stems: &[String]) -> impl Iterator<Item = String> {
    let ends = ["", ".gate_proj", ".up_proj", ".down_proj", ".w1"];
    let roots = (0..layers).flat_map(|layer| ROOTS.map(|root| format!("{root}layers.{layer}")));
    roots.flat_map(move |root| {
        Vec::from_iter(stems.iter().flat_map(|stem| ends.map(|end| format!("{root}.{stem}{end}"))))
    })
}
