//! Running this program on another host.
//!
//! It gets its orders on standard input, so that no key or pattern meets a shell or a list of
//! processes, and it answers in lines of JSON.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::program;

pub(crate) const DEFAULT_SSH: &str = "ssh -o BatchMode=yes";

/// The command that stands for the other host here.
pub(crate) struct Remote {
    pub(crate) child: Child,
    pub(crate) input: ChildStdin,
    pub(crate) output: ChildStdout,
    pub(crate) errors: ChildStderr,
}

impl Remote {
    pub(crate) fn start(command: &mut Command) -> Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child =
            command.spawn().with_context(|| format!("cannot run {:?}", command.get_program()))?;
        match (child.stdin.take(), child.stdout.take(), child.stderr.take()) {
            (Some(input), Some(output), Some(errors)) => Ok(Self { child, input, output, errors }),
            _ => bail!("it has no pipes"),
        }
    }
}

/// The words that start this program, which the other host must have at the same path.
pub(crate) fn own_words() -> io::Result<Vec<OsString>> {
    let own = program::command()?;
    Ok([own.get_program()].into_iter().chain(own.get_args()).map(OsString::from).collect())
}

/// `ssh` is for the shell here. The words reach the program there as they are.
pub(crate) fn over_ssh(ssh: &str, host: &str, words: &[OsString]) -> Command {
    let quoted = Vec::from_iter(words.iter().map(|word| quote(word.as_bytes())));
    let mut command = Command::new("/bin/sh");
    command.args(["-c", &format!("exec {ssh} \"$@\""), "sh", host]);
    command.arg(OsString::from_vec(quoted.join(&b' ')));
    command
}

fn quote(word: &[u8]) -> Vec<u8> {
    let pieces = Vec::from_iter(word.split(|&byte| byte == b'\''));
    [b"'", &pieces.join(&b"'\\''"[..])[..], b"'"].concat()
}

/// Other lines are passed over, since a login script may print anything.
pub(crate) fn answers<T: DeserializeOwned>(output: ChildStdout) -> impl Iterator<Item = T> {
    let lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
    lines.filter_map(|line| serde_json::from_slice(&line).ok())
}

pub(crate) fn complaints(errors: ChildStderr) -> impl Iterator<Item = String> {
    let lines = BufReader::new(errors).split(b'\n').map_while(Result::ok);
    lines
        .map(|line| String::from_utf8_lossy(&line).trim_start_matches("flashweave: ").trim().into())
}

/// For the other end. It starts a line of its own, whatever a login script has left unfinished.
pub(crate) fn answer(line: &impl Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "\n{}", serde_json::to_string(line)?)
}
