//! Splitting a run among hosts.
//!
//! Each runs `stage share`, and gets its job on standard input, so that no key or pattern meets a shell
//! or a list of processes. It answers in lines of JSON, and stops when its input ends.

use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use flashweave_config::Hosts;
use flashweave_stage::{Event, Job, Report, Share};
use serde::{Deserialize, Serialize};

use super::view::View;
use crate::connect::Connection;
use crate::{interrupt, program};

/// Hosts whose orders differ in this could split the files differently.
const ORDER_VERSION: u32 = 1;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Serialize, Deserialize)]
struct Order<J> {
    version: u32,
    job: J,
}

#[derive(Serialize, Deserialize)]
enum Line {
    Event(Event),
    Report(Report),
}

/// Runs a share of the job on each host, and adds up their reports.
pub(super) fn spread(
    connection: &Connection,
    job: &Job,
    hosts: &Hosts,
    ssh: &str,
    view: &View,
) -> Result<Report> {
    let own = program::command()?;
    let arguments = connection.arguments()?;
    let words = [own.get_program()].into_iter().chain(own.get_args());
    let words = words.chain(arguments.iter().map(OsString::as_os_str));
    let words = Vec::from_iter(words.chain(["stage", "share"].map(OsStr::new)).map(quote));
    let (remote, names) = (OsString::from_vec(words.join(&b' ')), hosts.names());
    let run = |index: usize, host: &str| {
        let share = Share { index: index as u64, count: names.len() as u64 };
        let mut command = Command::new("/bin/sh");
        command.args(["-c", &format!("exec {ssh} \"$@\""), "sh", host]).arg(&remote);
        let report = follow(&mut command, &Job { share, ..job.clone() }, host, view);
        report.inspect_err(|error| view.complain(Some(host), &format!("{error:#}"))).ok()
    };
    let reports = std::thread::scope(|scope| {
        let threads =
            names.iter().enumerate().map(|(index, host)| scope.spawn(move || run(index, host)));
        Vec::from_iter(Vec::from_iter(threads).into_iter().map(|it| it.join().ok().flatten()))
    });
    let failed = reports.iter().filter(|it| it.is_none()).count();
    ensure!(failed == 0, "{failed} of {} hosts did not finish; run this again", names.len());
    let mut sum = Report::default();
    reports.into_iter().flatten().for_each(|report| sum += report);
    Ok(sum)
}

fn quote(word: &OsStr) -> Vec<u8> {
    let pieces = Vec::from_iter(word.as_bytes().split(|&byte| byte == b'\''));
    [b"'", &pieces.join(&b"'\\''"[..])[..], b"'"].concat()
}

/// Runs one host's share.
fn follow(command: &mut Command, job: &Job, host: &str, view: &View) -> Result<Report> {
    let order = serde_json::to_string(&Order { version: ORDER_VERSION, job })?;
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let (Some(mut input), Some(output), Some(errors)) =
        (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        bail!("it has no pipes");
    };
    let report = std::thread::scope(|scope| {
        scope.spawn(|| {
            for line in BufReader::new(errors).split(b'\n').map_while(Result::ok) {
                let line = String::from_utf8_lossy(&line);
                view.complain(Some(host), line.trim_start_matches("flashweave: ").trim());
            }
        });
        // If it has ended already, its status tells more.
        _ = writeln!(input, "{order}");
        let mut input = Some(input);
        let mut report = None;
        for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
            match serde_json::from_slice(&line) {
                Ok(Line::Event(event)) => {
                    drop(view.show(Some(host), event).map_err(|_| input.take()))
                }
                Ok(Line::Report(last)) => report = Some(last),
                // A login script may print anything.
                Err(_) => {}
            }
        }
        report
    });
    let status = child.wait()?;
    report.with_context(|| format!("it ended with {status}"))
}

/// The other end.
pub(super) fn serve(connection: &Connection) -> Result<()> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    let Order::<serde_json::Value> { version, job } = serde_json::from_str(&line)?;
    ensure!(version == ORDER_VERSION, "this host has another release of flashweave");
    let job: Job =
        serde_json::from_value(job).context("this host has another release of flashweave")?;
    let client = connection.client()?;
    interrupt::catch()?;

    let pending = Arc::new(Pending::default());
    let (for_input, for_progress) = (pending.clone(), pending.clone());
    std::thread::spawn(move || {
        _ = io::copy(&mut io::stdin(), &mut io::sink());
        for_input.is_called_off.store(true, Relaxed);
    });
    std::thread::spawn(move || {
        while for_progress.send().is_ok() {
            std::thread::sleep(PROGRESS_INTERVAL);
        }
    });
    let report = flashweave_stage::run(&client, &job, |event| {
        match event {
            Event::Listed(more) => drop(pending.listed.fetch_add(more, Relaxed)),
            Event::Moved(more) => drop(pending.moved.fetch_add(more, Relaxed)),
            rare => send(&Line::Event(rare))?,
        }
        match pending.is_called_off.load(Relaxed) {
            true => Err(io::ErrorKind::Interrupted.into()),
            false => interrupt::check(),
        }
    })?;
    Ok(send(&Line::Report(report))?)
}

/// Progress that has not been sent yet.
#[derive(Default)]
struct Pending {
    listed: AtomicU64,
    moved: AtomicU64,
    is_called_off: AtomicBool,
}

impl Pending {
    fn send(&self) -> io::Result<()> {
        let report = |count: &AtomicU64, event: fn(u64) -> Event| match count.swap(0, Relaxed) {
            0 => Ok(()),
            more => send(&Line::Event(event(more))),
        };
        report(&self.listed, Event::Listed).and_then(|()| report(&self.moved, Event::Moved))
    }
}

/// It starts a line of its own, whatever a login script has left unfinished.
fn send(line: &Line) -> io::Result<()> {
    writeln!(io::stdout(), "\n{}", serde_json::to_string(line)?)
}
