//! The `warpsmith` command.

fn main() -> std::process::ExitCode {
    warpsmith::cli::main()
}
