//! Finds the words and numbers of a user's source, and the files that it names, as the preprocessor
//! does.

use std::ops::Range;

/// A place where the compiler would look for a file.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Mention {
    /// The bytes between the quotes or the angle brackets.
    Named(Range<usize>),
    /// The file is left to a macro, or is embedded. These are the bytes of the directive's word.
    Opaque(Range<usize>),
}

/// With its bytes in the source.
pub(super) enum Token {
    File(Mention),
    Word(Range<usize>),
    Number(Range<usize>),
}

/// Bytes of source, in which a backslash joins a line to the next.
#[derive(Clone, Copy)]
struct Cursor<'a> {
    bytes: &'a [u8],
    at: usize,
}

fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | 0x80..)
}

impl Cursor<'_> {
    fn peek(&mut self) -> Option<u8> {
        while let [b'\\', rest @ ..] = &self.bytes[self.at..] {
            let blanks = rest.iter().take_while(|byte| matches!(byte, b' ' | b'\t')).count();
            if rest.get(blanks) != Some(&b'\n') {
                break;
            }
            self.at += blanks + 2;
        }
        self.bytes.get(self.at).copied()
    }

    fn next_if(&mut self, test: impl Fn(u8) -> bool) -> Option<u8> {
        self.peek().filter(|&byte| test(byte)).inspect(|_| self.at += 1)
    }

    fn eat(&mut self, text: &[u8]) -> bool {
        let mut ahead = *self;
        let is_there = text.iter().all(|&byte| ahead.next_if(|it| it == byte).is_some());
        *self = if is_there { ahead } else { *self };
        is_there
    }

    fn word(&mut self) -> Vec<u8> {
        std::iter::from_fn(|| self.next_if(is_word)).collect()
    }

    /// Comments count as blanks, and the end of a line does not.
    fn skip_blanks(&mut self) {
        loop {
            if self.eat(b"/*") {
                while !self.eat(b"*/") && self.next_if(|_| true).is_some() {}
            } else if self.eat(b"//") {
                while self.next_if(|byte| byte != b'\n').is_some() {}
            } else if self.next_if(|byte| matches!(byte, b' ' | b'\t' | 0x0b | 0x0c)).is_none() {
                return;
            }
        }
    }

    /// One that is not closed ends with its line, as an apostrophe in skipped text does.
    fn skip_literal(&mut self, quote: u8) {
        while let Some(byte) = self.next_if(|byte| byte != b'\n').filter(|&byte| byte != quote) {
            self.next_if(|next| byte == b'\\' && next != b'\n');
        }
    }

    fn skip_raw_literal(&mut self) {
        const MAX_DELIMITER: usize = 16;
        let rest = &self.bytes[self.at..];
        let Some(length) = rest.iter().take(MAX_DELIMITER + 1).position(|&byte| byte == b'(')
        else {
            return self.skip_literal(b'"');
        };
        let end = [b")", &rest[..length], b"\""].concat();
        self.at += rest
            .windows(end.len())
            .position(|it| it == end)
            .map_or(rest.len(), |at| at + end.len());
    }

    /// Its digits may be parted by apostrophes, and its exponent may have a sign.
    fn skip_number(&mut self) -> usize {
        let (mut last, mut end) = (b'0', self.at);
        loop {
            let is_sign = |byte| b"+-".contains(&byte) && b"eEpP".contains(&last);
            let mut ahead = *self;
            let next = match ahead.eat(b"'") {
                true => ahead.next_if(is_word),
                false => ahead.next_if(|byte| is_word(byte) || byte == b'.' || is_sign(byte)),
            };
            let Some(byte) = next else { return end };
            (*self, last, end) = (ahead, byte, ahead.at);
        }
    }

    /// What follows the directive or the operator at `word`.
    fn file(&mut self, word: Range<usize>) -> Mention {
        self.skip_blanks();
        let Some(open) = self.next_if(|byte| matches!(byte, b'"' | b'<')) else {
            return Mention::Opaque(word);
        };
        let (start, close) = (self.at, if open == b'<' { b'>' } else { open });
        while self.next_if(|byte| byte != close && byte != b'\n').is_some() {}
        let name = start..self.at;
        self.eat(&[close]);
        Mention::Named(name)
    }
}

pub(super) fn tokens(text: &str) -> impl Iterator<Item = Token> {
    let (mut cursor, mut starts_line) = (Cursor { bytes: text.as_bytes(), at: 0 }, true);
    std::iter::from_fn(move || {
        loop {
            cursor.skip_blanks();
            let is_directive = starts_line && (cursor.eat(b"#") || cursor.eat(b"%:"));
            cursor.skip_blanks();
            starts_line = false;
            let (start, mut ahead) = (cursor.at, cursor);
            ahead.eat(b".");
            if ahead.next_if(|byte| byte.is_ascii_digit()).is_some() {
                return Some(Token::Number(start..cursor.skip_number()));
            }
            let word = cursor.word();
            let place = start..cursor.at;
            match &word[..] {
                b"include" | b"include_next" | b"import" if is_directive => {
                    return Some(Token::File(cursor.file(place)));
                }
                b"embed" if is_directive => return Some(Token::File(Mention::Opaque(place))),
                b"__has_include" | b"__has_include_next" | b"__has_embed" => {
                    cursor.skip_blanks();
                    if cursor.eat(b"(") {
                        return Some(Token::File(cursor.file(place)));
                    }
                }
                b"R" | b"LR" | b"uR" | b"UR" | b"u8R" if cursor.eat(b"\"") => {
                    cursor.skip_raw_literal();
                }
                [] => match cursor.next_if(|_| true)? {
                    quote @ (b'"' | b'\'') => cursor.skip_literal(quote),
                    byte => starts_line = byte == b'\n',
                },
                _ => return Some(Token::Word(place)),
            }
        }
    })
}

pub(super) fn mentions(text: &str) -> Vec<Mention> {
    let file = |token| if let Token::File(mention) = token { Some(mention) } else { None };
    tokens(text).filter_map(file).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn directives_are_found_where_the_preprocessor_finds_them() {
        for (text, expected) in [
            ("#include \"a\"\n  # include <b> // #include \"c\"", &["a", "b"][..]),
            ("/* note */ #include \"a\"\n#/**/include/* \n */\"b\"", &["a", "b"]),
            ("/*\n#include \"../a\"\n*/\n// \\\n#include \"b\"", &[]),
            ("#inc\\\nlude \\  \n \"a\"\n%:include <b>\n#import \"c\"", &["a", "b", "c"]),
            ("x = \"/*\"; y = '\"';\n#include \"a\"\nz = \"\\\"/*\";\n#include \"b\"", &["a", "b"]),
            ("x = 1'000; /*\n#include \"a\"\n*/", &[]),
            ("#error don't\n#include \"a\"", &["a"]),
            ("x = R\"q(\n#include \"a\" )\" /*\n)q\";\n#include \"b\"", &["b"]),
            ("int include; x #include \"a\"", &[]),
            ("#if defined(__has_include) && __has_include (<a//b>)", &["a//b"]),
            (
                "#include NAME\n#embed \"a\"\n#if __has_include(NAME)",
                &["!include", "!embed", "!__has_include"],
            ),
        ] {
            let shown = |mention| match mention {
                Mention::Named(name) => text[name].to_owned(),
                Mention::Opaque(word) => format!("!{}", &text[word]),
            };
            assert_eq!(Vec::from_iter(mentions(text).into_iter().map(shown)), expected, "{text}");
        }
    }
}
