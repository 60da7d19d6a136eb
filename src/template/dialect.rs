//! The C++ of format 2: what is refused in it, its float literals, and what it uses of the language.

use std::collections::HashSet;

use super::lexer::{Token, tokens};

/// The names with two underscores that every compiler has.
const PORTABLE: [&str; 9] = [
    "__shared__",
    "__align__",
    "__restrict__",
    "__device__",
    "__forceinline__",
    "__has_include",
    "__FILE__",
    "__LINE__",
    "__VA_ARGS__",
];

/// Why a word would tie a kernel to one vendor, or to slow arithmetic.
fn objection(word: &str) -> Option<&'static str> {
    Some(match word {
        "threadIdx" => "use thread_index()",
        "blockIdx" => "use program_id(axis)",
        "gridDim" => "use num_programs(axis)",
        "blockDim" => "use THREADS",
        "warpSize" => "use WARP_SIZE",
        "__syncthreads" => "use sync_block()",
        "double" => "use float",
        "asm" => "use the functions of docs/language.md",
        _ if word.starts_with("__") && !PORTABLE.contains(&word) => {
            "use the functions of docs/language.md"
        }
        _ => return None,
    })
}

fn is_double(number: &str) -> bool {
    let is_hexadecimal = number.starts_with("0x") || number.starts_with("0X");
    let marks: &[char] = if is_hexadecimal { &['p', 'P'] } else { &['.', 'e', 'E'] };
    number.contains(marks) && number.ends_with(|last: char| last == '.' || last.is_ascii_digit())
}

/// The text for the compiler, in which every literal with a point is a float.
pub(super) fn translate(text: &str, names_its_targets: bool) -> Result<String, String> {
    let (mut translated, mut copied) = (String::with_capacity(text.len()), 0);
    for token in tokens(text) {
        match token {
            Token::Number(place) if is_double(&text[place.clone()]) => {
                translated.extend([&text[copied..place.end], "f"]);
                copied = place.end;
            }
            Token::Word(place) if !names_its_targets => {
                let word = &text[place.clone()];
                if let Some(advice) = objection(word) {
                    let line = 1 + text[..place.start].matches('\n').count();
                    return Err(format!(
                        "line {line}: `{word}` is not for every target; {advice}, or name the kernel's `targets` in its header"
                    ));
                }
            }
            _ => {}
        }
    }
    Ok(translated + &text[copied..])
}

/// The parts of the language that only a source which names them gets: headers of
/// templates/language/, and the names that they bring.
const OPTIONAL: [(&str, &[&str]); 6] = [
    ("random", &["rand", "randn", "randint"]),
    (
        "atomics",
        &[
            "atomic_add",
            "atomic_max",
            "atomic_min",
            "atomic_and",
            "atomic_or",
            "atomic_xor",
            "atomic_xchg",
            "atomic_cas",
            "histogram",
        ],
    ),
    ("dot", &["dot", "accumulator"]),
    ("pipeline", &["pipeline"]),
    ("peers", &["barrier", "signal", "wait"]),
    ("report", &["print", "assert"]),
];

/// What a template's text and its own headers mention.
#[derive(Clone, Debug, Default)]
pub(crate) struct Uses {
    /// Of [`OPTIONAL`].
    names: Vec<&'static str>,
    /// In format 1, whether it can tell how a tensor's rows lie.
    pub reads_layouts: bool,
}

impl Uses {
    pub(super) fn of<'a>(texts: impl Iterator<Item = &'a str>) -> Self {
        let words = |text: &'a str| {
            tokens(text).filter_map(move |token| match token {
                Token::Word(place) => Some(&text[place]),
                _ => None,
            })
        };
        let words = HashSet::<_>::from_iter(texts.flat_map(words));
        let offered = OPTIONAL.iter().flat_map(|(_, names)| names.iter().copied());
        let is_of_layout = |word: &&str| {
            word.ends_with("_layout") || ["aligned_bytes", "TensorLayout"].contains(word)
        };
        Self {
            names: offered.filter(|name| words.contains(name)).collect(),
            reads_layouts: words.iter().any(is_of_layout),
        }
    }

    /// Whether it needs that header.
    pub fn has(&self, header: &str) -> bool {
        self.headers().any(|it| it == header)
    }

    pub(super) fn headers(&self) -> impl Iterator<Item = &'static str> {
        let used = OPTIONAL.iter().filter(|it| it.1.iter().any(|name| self.names.contains(name)));
        used.map(|(header, _)| *header)
    }

    /// Those that are functions.
    pub(super) fn functions(&self) -> impl Iterator<Item = &'static str> {
        self.names.iter().copied().filter(|name| *name != "assert")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn literals_become_floats_and_nothing_else_changes() {
        for (text, expected) in [
            ("x*0.1+.5-1.+1e-6,2E+3;0x1p-3", "x*0.1f+.5f-1.f+1e-6f,2E+3f;0x1p-3f"),
            ("1'000.5 0x1e 0xe.8p1 1.5f 7 1ull", "1'000.5f 0x1e 0xe.8p1f 1.5f 7 1ull"),
            ("a1.b \"1.5\" '.' /* 2.5 double */ // 3.5 __x", ""),
            ("#define HALF 0.5\n#include \"1.5\"", "#define HALF 0.5f\n#include \"1.5\""),
            ("f(xs...); int a[2][2] = {{1, 2}, {3, 4}};", ""),
        ] {
            let expected = if expected.is_empty() { text } else { expected };
            assert_eq!(translate(text, false).unwrap(), expected);
        }
    }

    #[test]
    fn one_vendors_words_are_refused_unless_the_targets_are_named() {
        for word in ["threadIdx", "__expf", "__builtin_fabsf", "asm", "double"] {
            let text = format!("__shared__ int a;\n{word}");
            let refusal = translate(&text, false).unwrap_err();
            assert!(refusal.starts_with(&format!("line 2: `{word}`")), "{refusal}");
            assert_eq!(translate(&text, true).unwrap(), text);
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn translating_only_adds_suffixes_and_settles(text in "[0-9.eExp+'\"/*\\\\\n aé#-]{0,40}") {
            let once = translate(&text, true).unwrap();
            prop_assert_eq!(once.replace('f', ""), text);
            prop_assert_eq!(translate(&once, true).unwrap(), once);
        }
    }
}
