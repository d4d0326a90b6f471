//! The `flashweave` binary.

fn main() -> std::process::ExitCode {
    flashweave_cli::main(std::env::args_os().collect(), None).into()
}
