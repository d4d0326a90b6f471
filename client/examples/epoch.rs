//! One shuffled pass over a data set, for `bench/cache_vs_local.py`. It prints JSON.
//!
//! | Usage | What each thread does |
//! |---|---|
//! | `epoch local DIR THREADS` | Reads one file after another, 1 MiB at a time. |
//! | `epoch stream DIR THREADS` | The same, in the cluster that `FLASHWEAVE_CLUSTER` names. |
//! | `epoch batch DIR THREADS FILES` | Reads so many files at once there, through a listing, as a loader does. |
//!
//! Listing the files is part of the time, and so is a CRC of each.

use std::error::Error;
use std::io::Read;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use crc_fast::{CrcAlgorithm, Digest, crc32_iscsi};
use flashweave_client::{Client, Listing, Located};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Deals batches out to threads, each with a buffer of its own, and adds up what they tell.
fn deal<T: Sync>(
    mut files: Vec<T>,
    [threads, batch]: [usize; 2],
    read: impl Fn(&[T], &mut Vec<u8>) -> Result<u64> + Sync,
) -> Result<u64> {
    fastrand::shuffle(&mut files);
    let next = AtomicUsize::new(0);
    let work = || {
        let mut buffer = Vec::new();
        let batches = std::iter::from_fn(|| files.chunks(batch).nth(next.fetch_add(1, Relaxed)));
        batches.map(|files| read(files, &mut buffer)).sum::<Result<u64>>()
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        threads.into_iter().map(|thread| thread.join().expect("a thread panicked")).sum()
    })
}

fn stream(mut file: impl Read, buffer: &mut Vec<u8>) -> Result<u64> {
    buffer.resize(1 << 20, 0);
    let mut crc = Digest::new(CrcAlgorithm::Crc32Iscsi);
    loop {
        match file.read(buffer)? {
            0 => return Ok(crc.finalize()),
            len => crc.update(&buffer[..len]),
        }
    }
}

fn batch(client: &Client, files: &[Located], buffer: &mut Vec<u8>) -> Result<u64> {
    buffer.resize(files.iter().map(|it| it.size() as usize).sum(), 0);
    let mut rest = &mut buffer[..];
    let mut cut = |it: &Located| rest.split_off_mut(..it.size() as usize).unwrap_or_default();
    let mut reads: Vec<_> = files.iter().map(|it| (it, cut(it))).collect();
    client.read_located(&mut reads).into_iter().try_for_each(|read| read.map(drop))?;
    Ok(reads.iter().map(|(_, data)| u64::from(crc32_iscsi(data))).sum())
}

fn list_local(folder: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    for entry in folder.read_dir()? {
        match entry? {
            entry if entry.file_type()?.is_dir() => list_local(&entry.path(), files)?,
            entry => files.push(entry.path()),
        }
    }
    Ok(())
}

fn list(client: &Client, root: &str) -> Result<Vec<Located>> {
    let mut bytes = Vec::new();
    client.write_listing(root, |_| true, &mut bytes)?;
    let listing = Listing::new(bytes)?;
    (0..listing.len()).map(|number| Ok(listing.get(number)?)).collect()
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let count = |text: &str| text.parse::<NonZeroUsize>().map(usize::from);
    let (client, started) = (Client::from_env()?, Instant::now());
    let crcs = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["local", folder, threads] => {
            let mut files = Vec::new();
            list_local(folder.as_ref(), &mut files)?;
            deal(files, [count(threads)?, 1], |it, buffer| {
                stream(std::fs::File::open(&it[0])?, buffer)
            })
        }
        ["stream", root, threads] => {
            deal(list(&client, root)?, [count(threads)?, 1], |it, buffer| {
                stream(client.open(it[0].path())?, buffer)
            })
        }
        ["batch", root, threads, files] => {
            deal(list(&client, root)?, [count(threads)?, count(files)?], |it, buffer| {
                batch(&client, it, buffer)
            })
        }
        _ => {
            Err("usage: epoch local DIR THREADS | stream DIR THREADS | batch DIR THREADS FILES"
                .into())
        }
    }?;
    let (seconds, from_targets) = (started.elapsed().as_secs_f64(), client.traffic()?.tcp_bytes);
    let hit_rate = client.cache_counts()?.and_then(|it| it.hit_rate()).unwrap_or(0.0);
    println!(
        r#"{{"seconds": {seconds}, "crcs": {crcs}, "target_bytes": {from_targets}, "hit_rate": {hit_rate}}}"#
    );
    Ok(())
}
