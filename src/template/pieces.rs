//! Parses a long template in pieces.
//!
//! Handlebars counts lines from the start of the text for each tag, which takes quadratic time. So
//! the middle of each long run of text and tags is parsed apart, and then put back in the tree.

use handlebars::{
    Template,
    template::{Parameter, TemplateElement},
};

use super::render::{MARK, at};

/// The usual cause of an error in the syntax.
const BRACES: &str = "; where C++ needs two braces, write `{ {`, or use format 2";

/// Names the tag that stands for a piece.
const STAND_IN: &str = "warpsmith_piece_";

/// What lies between two tags of a block, or the whole file.
#[derive(Default)]
struct Body {
    /// Where the text that can go into the piece starts: its offset, and the index of its line.
    start: Option<(usize, usize)>,
    /// The file's number for the line on which that text starts.
    line: usize,
    piece: Template,
}

struct Parser {
    /// What has not been parsed yet, and the file's number for each of its lines.
    text: String,
    lines: Vec<usize>,
    line: usize,
    pieces: Vec<Template>,
    piece_bytes: usize,
}

/// `marked` has a [`MARK`] at the start of each line outside a tag.
pub(super) fn parse(marked: &str, piece_bytes: usize) -> Result<Template, String> {
    let mut parser =
        Parser { text: String::new(), lines: vec![1], line: 1, pieces: Vec::new(), piece_bytes };
    let (mut body, mut outer, mut rest) = (Body::default(), Vec::new(), marked);
    let mut is_trimming = false;
    while !rest.is_empty() {
        let (token, after) = rest.split_at(token_length(rest));
        let tag = token.strip_prefix("{{").map(|it| it.trim_start_matches(['~', ' ', '\t', '\n']));
        let is_else = tag.is_some_and(|it| {
            let after_word = it.strip_prefix("else");
            it.starts_with('^')
                || after_word.is_some_and(|it| it.starts_with([' ', '\t', '\n', '~', '}']))
        });
        let closes = tag.is_some_and(|it| it.starts_with('/'));
        // A cut must not part a tag from white space that it may swallow, or from a backslash.
        let may_cut = match tag {
            Some(_) => {
                !token.starts_with("{{~")
                    && !parser.text.ends_with('\\')
                    && !after.trim_start_matches([' ', '\t']).starts_with('\n')
            }
            None => token.starts_with(MARK) && parser.text.ends_with('\n'),
        };
        // After `~}}`, Handlebars trims each text up to the next tag that is no comment.
        let ends_trimming = tag.is_some_and(|it| !it.starts_with('!'));
        let may_cut = may_cut && (ends_trimming || !is_trimming);
        is_trimming = if ends_trimming { token.ends_with("~}}") } else { is_trimming };
        if is_else || closes {
            parser.finish(std::mem::take(&mut body));
        } else if may_cut {
            parser.cut(&mut body)?;
        }
        if closes {
            body = outer.pop().unwrap_or_default();
        } else if tag.is_some_and(|it| it.starts_with('#')) {
            outer.push(std::mem::take(&mut body));
        }
        parser.push(token);
        rest = after;
    }
    parser.finish(body);
    let (text, lines) = (std::mem::take(&mut parser.text), std::mem::take(&mut parser.lines));
    parser.compile(&text, &lines)
}

/// Of a tag, of a raw block, or of text up to a tag or the end of its line.
fn token_length(text: &str) -> usize {
    let through = |from: usize, end: &str| {
        text[from..].find(end).map_or(text.len(), |at| from + at + end.len())
    };
    if text.starts_with("{{{{") {
        return through(through(4, "{{{{"), "}}}}");
    } else if text.starts_with("{{!--") && text.contains("--}}") {
        return through(2, "--}}");
    } else if text.starts_with("{{") {
        return through(2, "}}");
    }
    let (bytes, mut at) = (text.as_bytes(), 0);
    loop {
        at += match bytes[at..] {
            [] | [b'{', b'{', ..] => return at,
            [b'\n', ..] => return at + 1,
            [b'\\', b'{', b'{', b'{', b'{', ..] => 5,
            [b'\\', b'{', b'{', ..] => 3,
            [b'\\', b'\\', ..] => bytes[at..].iter().take_while(|&&byte| byte == b'\\').count(),
            _ => 1,
        };
    }
}

impl Parser {
    fn push(&mut self, token: &str) {
        self.text += token;
        let first = self.line + 1;
        self.line += token.matches('\n').count();
        self.lines.extend(first..=self.line);
    }

    fn cut(&mut self, body: &mut Body) -> Result<(), String> {
        let Some((offset, index)) = body.start else {
            (body.start, body.line) = (Some((self.text.len(), self.lines.len() - 1)), self.line);
            return Ok(());
        };
        if self.text.len() - offset > self.piece_bytes {
            let (text, mut lines) = (self.text.split_off(offset), self.lines.split_off(index + 1));
            lines.insert(0, std::mem::replace(&mut body.line, self.line));
            let Template { elements, mapping, .. } = self.compile(&text, &lines)?;
            body.piece.elements.extend(elements);
            body.piece.mapping.extend(mapping);
        }
        Ok(())
    }

    fn finish(&mut self, body: Body) {
        if let Some((offset, index)) = body.start.filter(|_| !body.piece.elements.is_empty()) {
            // What follows the stand-in gets a line of its own, and so its own number.
            self.text.insert_str(offset, &format!("{{{{{STAND_IN}{}\n}}}}", self.pieces.len()));
            self.lines.insert(index + 1, body.line);
            self.pieces.push(body.piece);
        }
    }

    fn compile(&mut self, text: &str, lines: &[usize]) -> Result<Template, String> {
        let mut template = Template::compile(text).map_err(|error| {
            at(
                error.pos().and_then(|(line, _)| lines.get(line - 1).copied()),
                format!("{}{BRACES}", error.reason()),
            )
        })?;
        self.restore(&mut template, lines);
        Ok(template)
    }

    /// Gives the elements the file's line numbers, and the pieces their places.
    fn restore(&mut self, template: &mut Template, lines: &[usize]) {
        let mut places = std::mem::take(&mut template.mapping).into_iter();
        for mut element in std::mem::take(&mut template.elements) {
            let mut place = places.next();
            if let Some(piece) = self.piece_for(&element) {
                template.elements.extend(piece.elements);
                template.mapping.extend(piece.mapping);
                continue;
            }
            if let TemplateElement::HelperBlock(block) = &mut element {
                block
                    .template
                    .iter_mut()
                    .chain(&mut block.inverse)
                    .for_each(|it| self.restore(it, lines));
            }
            place.iter_mut().for_each(|it| it.0 = lines.get(it.0 - 1).copied().unwrap_or(it.0));
            template.elements.push(element);
            template.mapping.extend(place);
        }
    }

    fn piece_for(&mut self, element: &TemplateElement) -> Option<Template> {
        let TemplateElement::Expression(tag) = element else { return None };
        let index: usize = Parameter::as_name(&tag.name)?.strip_prefix(STAND_IN)?.parse().ok()?;
        self.pieces.get_mut(index).map(std::mem::take)
    }
}
