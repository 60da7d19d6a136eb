//! The one error type of the library.

use std::path::PathBuf;

/// The result of anything that can fail in Warpsmith.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. An op that returns any of these but `Device` and `Assertion` has launched nothing.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument breaks a rule of the call.
    #[error("{argument}: {rule}")]
    #[non_exhaustive]
    Argument {
        /// The argument's name.
        argument: String,
        /// What it must be, and what it is.
        rule: String,
    },

    /// A template is malformed, or was given parameters that it does not declare.
    #[error("{file}: {message}")]
    #[non_exhaustive]
    Template {
        /// The template's file.
        file: String,
        /// What is wrong, with the line where one is known.
        message: String,
    },

    /// The compiler refused a rendered template.
    #[error("{file} does not compile for {target} with {parameters}:\n{log}")]
    #[non_exhaustive]
    Compile {
        /// The template's file.
        file: String,
        /// The architecture.
        target: String,
        /// Every parameter, as `NAME=VALUE`.
        parameters: String,
        /// The compiler's messages, whose files and lines are the template's own.
        log: String,
    },

    /// A file cannot be read, understood or written.
    #[error("{}: {message}", path.display())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// What went wrong.
        message: String,
    },

    /// A driver, device or compiler is missing or unsupported. The text says what to install.
    #[error("{0}")]
    Unavailable(String),

    /// A kernel is not cached, and `WARPSMITH_ON_MISS` forbids compiling it. The text says how it
    /// differs from the nearest one that is.
    #[error("{0}")]
    Miss(String),

    /// A rank of a group has died, stalled, failed or disagreed. If that happened in a kernel, or
    /// the rank did not answer, the group cannot be used again; the device can.
    #[error("{message}")]
    #[non_exhaustive]
    Rank {
        /// The rank at fault.
        rank: usize,
        /// What happened, naming the rank.
        message: String,
    },

    /// An `assert` of your own kernel has failed. The text has its line and where it failed.
    #[error("{0}")]
    Assertion(String),

    /// The driver reported a failure.
    #[error("{call} failed: {message}")]
    #[non_exhaustive]
    Device {
        /// The driver's function.
        call: &'static str,
        /// The driver's name and words for the failure.
        message: String,
    },
}

impl Error {
    #[cold]
    pub(crate) fn argument(argument: impl ToString, rule: impl Into<String>) -> Self {
        Self::Argument { argument: argument.to_string(), rule: rule.into() }
    }

    /// `what` follows "rank N".
    pub(crate) fn rank(rank: usize, what: impl std::fmt::Display) -> Self {
        Self::Rank { rank, message: format!("rank {rank} {what}") }
    }

    pub(crate) fn file(path: impl Into<PathBuf>, message: impl ToString) -> Self {
        Self::File { path: path.into(), message: message.to_string() }
    }
}

/// Returns an argument error unless the condition holds. The text is built only on failure.
macro_rules! require {
    ($condition:expr, $argument:expr, $($rule:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::argument($argument, format!($($rule)+)));
        }
    };
}
pub(crate) use require;

/// "a", "a or b", "a, b or c".
pub(crate) fn one_of<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let mut words: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    let last = words.pop().unwrap_or_default();
    if words.is_empty() { last } else { format!("{} or {last}", words.join(", ")) }
}
