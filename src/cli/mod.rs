//! The `warpsmith` command. Results go to standard output and everything else to standard error.

mod bench;
mod cache;
mod check;
mod compile;
mod doctor;
mod list;
mod options;
mod prewarm;
mod progress;
#[cfg(feature = "serve")]
mod serve;
mod spills;

use std::{
    env,
    ffi::OsString,
    io::{self, Write},
    process::ExitCode,
};

use clap::{CommandFactory, Parser, Subcommand};

use self::progress::progress;
use crate::{
    Error,
    check::{Failure, Outcome},
    compiler::worker,
    jit::Settings,
};

/// GPU kernels for mixture-of-experts inference, compiled at first use and cached by hash.
#[derive(Parser)]
#[command(name = "warpsmith", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print the result as one JSON object.
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Show the devices, compilers and cache that were found, and what to install.
    Doctor,
    /// List the built-in templates and their parameters.
    List,
    /// Compile one variant of a template. Needs no GPU.
    Compile(compile::Arguments),
    /// Compile templates for every target, and fail if any spills registers. Needs no GPU.
    Spills(spills::Arguments),
    /// Compile every kernel that a model or a manifest can need. Needs no GPU.
    Prewarm(prewarm::Arguments),
    /// Look after the cache, and make or unpack bundles.
    #[command(subcommand)]
    Cache(cache::Action),
    /// Compare the kernels with references on the CPU.
    Check(check::Arguments),
    /// Check, then time.
    #[command(subcommand)]
    Bench(bench::Benchmark),
    /// Compile and cache for a fleet, whose machines name it in WARPSMITH_REMOTE.
    #[cfg(feature = "serve")]
    Serve(serve::Arguments),
    /// Print the script that completes this command in a shell.
    Completions {
        /// The shell that will read it.
        shell: clap_complete::Shell,
    },
    #[command(name = worker::COMMAND, hide = true)]
    Worker,
}

/// What a command has to say, in both forms.
struct Report {
    plain: Vec<u8>,
    json: serde_json::Value,
    succeeded: bool,
}

impl Report {
    fn new(lines: impl IntoIterator<Item = String>, json: serde_json::Value) -> Self {
        let plain = lines.into_iter().flat_map(|line| (line + "\n").into_bytes()).collect();
        Self { plain, json, succeeded: true }
    }

    /// For the ranks that leave the talking to rank 0.
    fn silent() -> Self {
        Self::new([], ().into())
    }

    fn succeeded_if(self, succeeded: bool) -> Self {
        Self { succeeded, ..self }
    }
}

/// Runs the command line. The status is 0, 1 for failed work, or 2 for a wrong call or bad input.
pub fn main() -> ExitCode {
    execute(&Cli::parse()).into()
}

/// The same inside a program that has just started, and that `host` starts again.
pub fn main_within(host: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    worker::HOST.get_or_init(|| host);
    execute(&Cli::parse_from(["warpsmith".into()].into_iter().chain(arguments)))
}

fn execute(cli: &Cli) -> u8 {
    // By default streams share eight queues, and a rank could get stuck behind one that waits for it.
    for name in ["CUDA_DEVICE_MAX_CONNECTIONS", "GPU_MAX_HW_QUEUES"] {
        if matches!(cli.command, Command::Check(_) | Command::Bench(_))
            && env::var_os(name).is_none()
        {
            // SAFETY: this is the start of the program, and it has no other thread yet.
            unsafe { env::set_var(name, "32") };
        }
    }
    crate::log::to_stderr();
    let (output, status) = match run(cli) {
        Ok(report) => {
            let output = if cli.json && !report.json.is_null() {
                format!("{}\n", report.json).into_bytes()
            } else {
                report.plain
            };
            (output, u8::from(!report.succeeded))
        }
        Err(failure) => {
            note(format!("error: {failure}"));
            let is_input = matches!(
                failure,
                Failure::Error(
                    Error::Argument { .. } | Error::Template { .. } | Error::File { .. }
                )
            );
            let json = format!("{}\n", serde_json::json!({ "error": failure.to_string() }));
            (if cli.json { json.into_bytes() } else { Vec::new() }, if is_input { 2 } else { 1 })
        }
    };
    match io::stdout().write_all(&output).and_then(|()| io::stdout().flush()) {
        // A reader that has seen enough, such as `head`, is no failure.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            note(format!("error: the result could not be written: {error}"));
            1
        }
        _ => status,
    }
}

fn run(cli: &Cli) -> Outcome<Report> {
    // A job only warns of a variable that makes no sense. Here someone is at hand to mend it.
    if !matches!(cli.command, Command::Doctor | Command::Completions { .. } | Command::Worker)
        && let Some(problem) = Settings::from_environment().1.pop()
    {
        return Err(problem.into());
    }
    match &cli.command {
        Command::Doctor => Ok(doctor::run()),
        Command::List => Ok(list::run()),
        Command::Compile(arguments) => compile::run(arguments),
        Command::Spills(arguments) => spills::run(arguments),
        Command::Prewarm(arguments) => prewarm::run(arguments),
        Command::Cache(action) => cache::run(action),
        Command::Check(arguments) => check::run(arguments),
        Command::Bench(benchmark) => bench::run(benchmark),
        #[cfg(feature = "serve")]
        Command::Serve(arguments) => serve::run(arguments, cli.json),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), "warpsmith", &mut script);
            let json = serde_json::json!({ "script": String::from_utf8_lossy(&script) });
            Ok(Report { plain: script, json, succeeded: true })
        }
        // Its only failure is a parent that has gone, and so there is nobody to tell.
        Command::Worker => Ok(Report::silent().succeeded_if(worker::work().is_ok())),
    }
}

/// Like `eprintln`, but it survives a closed standard error.
fn note(line: String) {
    let _ = writeln!(io::stderr(), "{line}");
}
