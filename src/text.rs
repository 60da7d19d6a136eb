//! Reads text files as editors save them.

use std::{fs::File, io::Read, path::Path};

use crate::{Error, Result};

/// The file's text with `\n` line ends. It is UTF-8, or UTF-16 with a byte order mark, and at most
/// `limit` bytes long.
pub(crate) fn read(path: &Path, limit: usize) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::file(path, error))?;
    if bytes.len() > limit {
        return Err(Error::file(path, format!("is larger than the limit of {limit} bytes")));
    }
    decode(&bytes).map_err(|message| Error::file(path, message))
}

/// The parser's complaint about `text`, on one line.
pub(crate) fn toml_error(error: &toml::de::Error, text: &str) -> String {
    let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start.min(text.len()))];
    let line = before.iter().filter(|&&byte| byte == b'\n').count() + 1;
    format!("line {line}: {}", error.message())
}

fn decode(bytes: &[u8]) -> Result<String, String> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(plain(&text)),
        (text, encoding, true) => {
            let line = text
                .split(char::REPLACEMENT_CHARACTER)
                .next()
                .unwrap_or_default()
                .split('\n')
                .count();
            Err(format!("line {line} is not {}; save the file as UTF-8", encoding.name()))
        }
    }
}

/// With `\n` line ends and no byte order mark.
pub(crate) fn plain(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_encodings_and_line_ends_give_the_same_text() {
        let windows = "\u{feff}a\r\né\r\n";
        let little: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [windows.as_bytes(), &little, &big, "a\ré\r".as_bytes()] {
            assert_eq!(decode(bytes).unwrap(), "a\né\n");
        }
    }

    #[test]
    fn another_encoding_is_refused_by_line() {
        assert!(decode(b"a\n\xe9\n").unwrap_err().starts_with("line 2 "));
    }

    #[test]
    fn an_endless_file_is_refused_at_the_limit() {
        let error = read(Path::new("/dev/zero"), 100).unwrap_err();
        assert!(error.to_string().contains("limit of 100 bytes"));
    }
}
