//! Large files, in order and at random, and many small ones.

use std::time::Instant;

use anyhow::Result;

use super::run::{Plan, Run, share_out};
use super::settings::Work;
use super::work::{Samples, Stream};
use crate::interrupt;

const BATCH: &str = "a batch of up to 256 files";

pub(super) fn measure_large(run: &mut Run) -> Result<()> {
    let (side, settings, directory) = (run.side, run.settings, run.directory("large")?);
    let (pattern, file_bytes) = (run.team.pattern_of(run.team.number()), settings.stream_bytes());
    let file =
        |at| Stream::holding(pattern.part(at), directory.join(format!("file-{at}")), file_bytes);
    let files: Vec<_> = (0..settings.streams.into()).map(file).collect();
    let bytes = Some(file_bytes * files.len() as u64);
    let plan = Plan { name: "stream-write", timed: "a write of 1 MiB", reads: false, bytes };
    run.time(plan, |tally| share_out(files.len(), files.len(), |at| files[at].write(side, tally)))?;
    if settings.wants(Work::Stream) {
        run.evict(files.iter().map(|it| &it.path))?;
        let plan = Plan { name: "stream-read", timed: "a read of up to 1 MiB", reads: true, bytes };
        run.time(plan, |tally| {
            share_out(files.len(), files.len(), |at| files[at].read_pieces(side, tally, |_| Ok(())))
        })?;
    }
    if settings.wants(Work::Random) {
        read_randomly(run, &files)?;
    }
    run.clear("large")
}

fn read_randomly(run: &mut Run, files: &[Stream]) -> Result<()> {
    let (side, settings) = (run.side, run.settings);
    run.evict(files.iter().map(|it| &it.path))?;
    let plan = Plan { name: "random-read", timed: "a read of 4 KiB", reads: true, bytes: None };
    run.time(plan, |tally| {
        let readers = files.iter().map(|it| side.open(&it.path)).collect::<Result<Vec<_>, _>>()?;
        let end = Instant::now() + settings.random_time();
        share_out(settings.threads, settings.threads.into(), |_| {
            let mut count = 0;
            while count == 0 || Instant::now() < end {
                interrupt::check()?;
                let at = fastrand::usize(..files.len());
                count += files[at].read_any_block(side, &*readers[at], tally)?;
            }
            Ok(count)
        })
    })
    .map(drop)
}

pub(super) fn measure_small(run: &mut Run) -> Result<()> {
    let (side, settings) = (run.side, run.settings);
    let samples =
        Samples::new(&run.directory("small")?, settings.files, settings.file_size.0 as usize);
    let plan = |name, reads| Plan { name, timed: BATCH, reads, bytes: Some(samples.bytes()) };
    run.time(plan("small-write", false), |tally| samples.write(side, tally))?;
    run.evict(samples.paths())?;
    run.time(plan("small-read", true), |tally| samples.read(side, tally))?;
    run.clear("small")
}
