//! Finds the one sentence of a compiler's log that an author needs, and the line of theirs that it is
//! about. A broken rule of the language lies under many lines of template instantiations.

use crate::template::is_built_in_file;

/// `file(12)` as NVRTC writes it, or `file:12:3` as clang does.
fn place(text: &str) -> Option<(&str, u32)> {
    let text = text.trim().trim_start_matches("./");
    let (file, line) = match text.strip_suffix(')') {
        Some(open) => open.rsplit_once('(')?,
        None => text.rsplit_once(':')?.0.rsplit_once(':')?,
    };
    Some((file, line.parse().ok()?))
}

/// The place that a line of the log points to.
fn mentioned(line: &str) -> Option<(&str, u32)> {
    if let Some((_, rest)) = line.rsplit_once(" at line ") {
        // NVRTC leaves the file out if it is that of the line before.
        let (number, file) = rest.trim_end().split_once(" of ")?;
        return Some((file.trim_start_matches("./"), number.parse().ok()?));
    }
    place(line.split_once(": error: ").or_else(|| line.split_once(": note: "))?.0)
}

/// A failed `static_assert` is its text.
fn sentence(message: &str) -> &str {
    let of_nvrtc = message.strip_prefix("static assertion failed with \"");
    let of_clang = || {
        let rest = message.strip_prefix("static assertion failed")?;
        Some(rest.rsplit_once("': ").or_else(|| rest.split_once(": "))?.1)
    };
    of_nvrtc.and_then(|it| it.strip_suffix('"')).or_else(of_clang).unwrap_or(message)
}

/// The log, after a line that sums it up if its own first line does not.
pub(super) fn with_summary(log: String) -> String {
    let lines = Vec::from_iter(log.lines());
    let is_error = |line: &&str| line.contains(": error: ") || line.contains("error   :");
    let errors = Vec::from_iter((0..lines.len()).filter(|&at| is_error(&lines[at])));
    let Some(&first) = errors.first() else { return log };
    let message = lines[first].split_once(": error: ").map_or(lines[first].trim(), |it| it.1);
    let own = lines[first..*errors.get(1).unwrap_or(&lines.len())]
        .iter()
        .filter_map(|line| mentioned(line))
        .find(|(file, _)| !is_built_in_file(file));
    if first == 0 && own == mentioned(lines[0]) && sentence(message) == message {
        return log;
    }
    let place = own.map_or(String::new(), |(file, line)| format!("{file}, line {line}: "));
    format!("{place}{}\n\n{log}", sentence(message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_compilers_logs_give_the_same_sentence() {
        let nvrtc = "language/dot.cuh(9): error: static assertion failed with \"a: b\"\n  static_assert(x);\n  detected during:\n  instantiation of \"f\" at line 3 of language/map.cuh\n  instantiation of \"g\" at line 12 of my (1).cu\n\nx.cu(1): error: later";
        let clang = "In file included from ./my (1).cu:1:\n./language/dot.cuh:9:3: error: static assertion failed due to requirement 'x': a: b\n./language/map.cuh:3:1: note: in instantiation\n./my (1).cu:12:5: note: in instantiation";
        for log in [nvrtc, clang] {
            assert_eq!(with_summary(log.into()), format!("my (1).cu, line 12: a: b\n\n{log}"));
        }
        for plain in ["add.cu(3): error: identifier \"y\" is undefined", "out of memory"] {
            assert_eq!(with_summary(plain.into()), plain);
        }
    }
}
