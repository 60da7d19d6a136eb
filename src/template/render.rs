//! Handlebars rendering that keeps the author's line numbers.

use std::{cell::Cell, fmt::Display, io, sync::LazyLock};

use handlebars::{
    Context, Handlebars, Output, RenderContext, RenderErrorReason, Renderable, Template,
    handlebars_helper,
};

use super::pieces;

/// Names that parameters cannot have, because the renderer uses them.
pub(super) const RESERVED: [&str; 14] = [
    "arguments",
    "threads",
    "aligned_bytes",
    "names",
    "references",
    "target",
    "vendor",
    "add",
    "sub",
    "mul",
    "div",
    "range",
    "operands",
    "placeholders",
];

const MAX_OUTPUT_BYTES: usize = 8 << 20;
const PIECE_BYTES: usize = 1 << 10;
const MAX_NESTING: usize = 16;
const MAX_COUNT: u64 = 4096;
const MAX_LOOP_TURNS: u64 = 1 << 20;

thread_local! {
    /// Of the rendering that this thread is in.
    static LOOP_TURNS: Cell<u64> = const { Cell::new(0) };
}

/// Brackets a line's number while it passes through the renderer.
pub(super) const MARK: char = '\u{1}';

static ENGINE: LazyLock<Handlebars<'static>> = LazyLock::new(|| {
    fn bounded(count: u64) -> Result<std::ops::Range<u64>, RenderErrorReason> {
        let excess = || RenderErrorReason::Other(format!("a count may be at most {MAX_COUNT}"));
        (count <= MAX_COUNT).then_some(0..count).ok_or_else(excess)
    }
    fn defined(result: Option<i64>) -> Result<i64, RenderErrorReason> {
        result.ok_or_else(|| RenderErrorReason::Other("overflow or division by zero".into()))
    }
    fn list(items: impl Iterator<Item = String>) -> String {
        items.collect::<Vec<_>>().join(", ")
    }
    handlebars_helper!(add: |a: i64, b: i64| defined(a.checked_add(b))?);
    handlebars_helper!(sub: |a: i64, b: i64| defined(a.checked_sub(b))?);
    handlebars_helper!(mul: |a: i64, b: i64| defined(a.checked_mul(b))?);
    handlebars_helper!(div: |a: i64, b: i64| defined(a.checked_div(b))?);
    handlebars_helper!(range: |count: u64| {
        // Nested loops that write nothing would otherwise run for hours.
        LOOP_TURNS.set(LOOP_TURNS.get().saturating_add(count));
        if LOOP_TURNS.get() > MAX_LOOP_TURNS {
            Err(RenderErrorReason::Other(format!("loops may turn {MAX_LOOP_TURNS} times in all")))?;
        }
        bounded(count)?.collect::<Vec<_>>()
    });
    handlebars_helper!(operands: |constraint: str, array: str, count: u64|
        list(bounded(count)?.map(|i| format!("\"{constraint}\"({array}[{i}])"))));
    handlebars_helper!(placeholders: |first: u64, count: u64|
        list(bounded(count)?.map(|i| format!("%{}", first.saturating_add(i)))));

    let mut engine = Handlebars::new();
    engine.set_strict_mode(true);
    engine.register_escape_fn(handlebars::no_escape);
    engine.register_helper("add", Box::new(add));
    engine.register_helper("sub", Box::new(sub));
    engine.register_helper("mul", Box::new(mul));
    engine.register_helper("div", Box::new(div));
    engine.register_helper("range", Box::new(range));
    engine.register_helper("operands", Box::new(operands));
    engine.register_helper("placeholders", Box::new(placeholders));
    engine
});

/// A file's text, ready to be rendered any number of times.
#[derive(Debug)]
pub(super) enum Parsed {
    Plain(String),
    Tagged(Box<Template>),
}

impl Parsed {
    pub fn new(text: &str) -> Result<Self, String> {
        if !text.contains("{{") {
            return Ok(Self::Plain(text.to_owned()));
        }
        Ok(Self::Tagged(pieces::parse(&mark_lines(text)?, PIECE_BYTES)?.into()))
    }

    /// The rendered text, with a `#line` wherever a block has repeated or dropped lines.
    pub fn render(&self, values: &Context) -> Result<String, String> {
        let template = match self {
            Self::Plain(text) => return Ok(text.clone()),
            Self::Tagged(template) => template,
        };
        LOOP_TURNS.set(0);
        let mut output = Bounded(String::new());
        let rendered = template.render(&ENGINE, values, &mut RenderContext::new(None), &mut output);
        rendered.map_err(|error| match error.reason() {
            RenderErrorReason::MissingVariable(Some(name)) => {
                at(error.line_no, format!("{name} is not a declared parameter"))
            }
            other => at(error.line_no, other),
        })?;
        Ok(restore_lines(&output.0))
    }
}

pub(super) fn at(line: Option<usize>, reason: impl Display) -> String {
    line.map_or(reason.to_string(), |line| format!("line {line}: {reason}"))
}

/// Starts each line outside a tag with its number. On the way it refuses what could exhaust the
/// renderer's stack: partials, which can recurse, and deep nesting.
fn mark_lines(text: &str) -> Result<String, String> {
    let mut marked = String::with_capacity(text.len() * 2);
    let (mut in_tag, mut blocks, mut brackets) = (false, 0usize, 0usize);
    for (number, line) in (1..).zip(text.split_inclusive('\n')) {
        if !in_tag {
            marked += &format!("{MARK}{number}{MARK}");
        }
        marked += line;
        for (at, letter) in line.char_indices() {
            let rest = &line[at..];
            if let Some(tag) = rest.strip_prefix("{{") {
                let tag = tag.trim_start_matches(['~', ' ', '\t']);
                if tag.trim_start_matches(['#', ' ']).starts_with(['>', '*']) {
                    return Err(format!("line {number}: partials are not supported; use #include"));
                }
                blocks += usize::from(tag.starts_with(['#', '^']));
                blocks = blocks.saturating_sub(tag.starts_with('/').into());
                (in_tag, brackets) = (true, 0);
            } else if rest.starts_with("}}") {
                in_tag = false;
            } else if in_tag && matches!(letter, '(' | '[' | '{') {
                brackets += 1;
            } else if letter == MARK {
                return Err(format!("line {number}: holds a control character"));
            }
            if blocks > MAX_NESTING || brackets > MAX_NESTING {
                return Err(format!("line {number}: may nest {MAX_NESTING} blocks or brackets"));
            }
        }
    }
    Ok(marked)
}

fn restore_lines(marked: &str) -> String {
    let mut text = String::with_capacity(marked.len());
    let mut expected = 1;
    for line in marked.split_inclusive('\n') {
        let pieces: Vec<&str> = line.split(MARK).collect();
        // Handlebars can swallow the line end after a block's tag, which leaves several marks.
        let (marks, _) = pieces[1..].as_chunks::<2>();
        let mark = marks.iter().find(|[_, text]| !text.trim().is_empty()).or(marks.last());
        let number = mark.and_then(|[number, _]| number.parse().ok()).unwrap_or(expected);
        // A directive cannot interrupt a continued line; the next plain line catches up.
        if number != expected && !text.ends_with("\\\n") {
            text += &format!("#line {number}\n");
            expected = number;
        }
        text.extend(pieces.into_iter().step_by(2));
        expected += 1usize;
    }
    text
}

struct Bounded(String);

impl Output for Bounded {
    fn write(&mut self, text: &str) -> io::Result<()> {
        if self.0.len() + text.len() > MAX_OUTPUT_BYTES {
            return Err(io::Error::other(format!("renders to over {MAX_OUTPUT_BYTES} bytes")));
        }
        self.0.push_str(text);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn text() -> impl Strategy<Value = String> {
        let leaves = vec![
            "a",
            " ",
            "\n",
            "\n  ",
            "{{N}}",
            "{{~N}}",
            "{{N~}}",
            "{{add N\n1}}",
            "{{{N}}}",
            "\\{{N}}",
            "\\\\{{N}}",
            "{{! {{#if }}",
            "{{!-- }} {{/if}} --}}",
            "{{M}}",
        ];
        let run =
            |part| prop::collection::vec(part, 0..6).prop_map(|parts: Vec<String>| parts.concat());
        let leaf = prop::sample::select(leaves).prop_map(String::from).boxed();
        run(leaf).prop_recursive(3, 64, 6, move |inner| {
            let opening = prop::sample::select(vec!["{{#if N}}", "{{#if 0~}}", "{{~#if N}}"]);
            let middle =
                prop::sample::select(vec!["", "{{else}}", "{{~else~}}", "{{else if N}}", "{{^}}"]);
            let block = (
                opening,
                inner.clone(),
                middle,
                inner.clone(),
                prop::sample::select(vec!["{{/if}}", "{{~/if~}}"]),
            );
            run(prop_oneof![inner, block.prop_map(|(a, b, c, d, e)| format!("{a}{b}{c}{d}{e}"))]
                .boxed())
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 3000, ..crate::testing::seeded() })]
        #[test]
        fn a_text_parsed_in_pieces_renders_and_fails_as_if_whole(text in text(), piece_bytes in 0..40usize) {
            // The limit on nesting counts the openers in comments too.
            let Ok(marked) = mark_lines(&text) else { return Err(TestCaseError::reject("too deep")) };
            let render = |piece_bytes| Parsed::Tagged(pieces::parse(&marked, piece_bytes)?.into()).render(&serde_json::json!({ "N": 3 }).into());
            prop_assert_eq!(render(piece_bytes), render(usize::MAX));
        }
    }
}
