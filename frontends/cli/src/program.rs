//! How this program was started, for the commands that start it again.

use std::ffi::OsString;
use std::io;
use std::process::Command;
use std::sync::OnceLock;

struct Start {
    arguments: Vec<OsString>,
    launcher: Option<Vec<OsString>>,
}

static START: OnceLock<Start> = OnceLock::new();

pub(crate) fn remember(arguments: &[OsString], launcher: Option<Vec<OsString>>) {
    START.get_or_init(|| Start { arguments: arguments.to_vec(), launcher });
}

/// Those that it was given, after its own name.
pub(crate) fn arguments() -> &'static [OsString] {
    START.get().and_then(|start| start.arguments.get(1..)).unwrap_or_default()
}

/// This program, with no arguments yet.
pub(crate) fn command() -> io::Result<Command> {
    let launcher = START.get().and_then(|start| start.launcher.as_ref()?.split_first());
    let Some((program, first)) = launcher else {
        return Ok(Command::new(std::env::current_exe()?));
    };
    let mut command = Command::new(program);
    command.args(first);
    Ok(command)
}
