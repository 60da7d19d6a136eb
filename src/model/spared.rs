//! Which experts a quantised checkpoint keeps in 16 bits, by the patterns of its config.
//!
//! This decides only which kernels are listed: a layer is loaded as its tensors are stored. So a
//! pattern that cannot be judged quickly counts as a match.

use std::{collections::HashSet, sync::LazyLock};

use regex_lite::{Regex, RegexBuilder, escape};

/// Once they no longer differ in a layer's or an expert's number.
const MAX_PATTERNS: usize = 256;
const MAX_PROGRAM_BYTES: usize = 16 << 10;
/// Those that a pattern with a range or a choice of numbers is tried on.
const LAYERS: usize = 128;
const MAX_NUMBERED_PATTERNS: usize = 16;
const ROOTS: [&str; 5] = ["model.", "model.language_model.", "language_model.model.", "mtp.", ""];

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

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Spared {
    pub routed: bool,
    pub shared: bool,
}

impl Spared {
    pub const ALL: Self = Self { routed: true, shared: true };

    pub fn by(patterns: &[&str], matching: Matching) -> Self {
        static NUMBER: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"\.\d+([.\\*$]|$)").expect("it is a valid expression"));
        let mut distinct = HashSet::new();
        for pattern in patterns {
            distinct.insert(NUMBER.replace_all(pattern, ".0$1"));
            if distinct.len() > MAX_PATTERNS {
                return Self::ALL;
            }
        }

        let (mut spared, mut numbered) = (Self::default(), 0);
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
            let matches =
                |stems| module_names(layers, stems).any(|name| expression.is_match(&name));
            spared.routed = spared.routed || matches(["experts", "experts.0"]);
            spared.shared = spared.shared || matches(["shared_experts", "shared_expert"]);
        }
        spared
    }
}

fn module_names(layers: usize, stems: [&'static str; 2]) -> impl Iterator<Item = String> {
    let blocks = (0..layers).flat_map(|layer| {
        ROOTS.map(|root| {
            ["mlp", "block_sparse_moe"].map(|block| format!("{root}layers.{layer}.{block}"))
        })
    });
    let ends = ["", ".gate_proj", ".up_proj", ".down_proj", ".w1"];
    blocks
        .flatten()
        .flat_map(move |block| stems.map(|stem| ends.map(|end| format!("{block}.{stem}{end}"))))
        .flatten()
}
