//! A large tree of files, for `bench/scale.py`. It finds the cluster by `FLASHWEAVE_CLUSTER`, and prints JSON.
//!
//! | Usage | What it does |
//! |---|---|
//! | `tree fill FROM TO BYTES` | Creates the files with these numbers, in batches. |
//! | `tree time COUNT SECONDS` | Times each kind of request, one at a time, in a tree of so many files. |
//! | `tree load COUNT` | Makes all those requests from four threads, until its input ends. |
//! | `tree read COUNT FILES` | When its input ends: connects, lists the large directory, and reads so many files. |
//! | `tree remove COUNT EVERY FIRST` | Removes every so manyth file, from this number on. |
//! | `tree overwrite COUNT EVERY FIRST` | Writes into those files instead. |
//! | `tree verify COUNT BYTES ROOT EVERY` | Checks that ROOT has just the files of the tree, but for every so manyth. |
//!
//! Every tenth file is in one large directory, and the others are 900 to a directory.

use std::error::Error;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use flashweave_client::{Client, NewFile, OpenOptions};

const LARGE: &str = "/tree/large";
const IN_LARGE_EVERY: u64 = 10;
const NUMBERS_TO_A_DIRECTORY: u64 = 1000;
const FILLERS: u64 = 8;
const LOADERS: u64 = 4;
/// Each waits for one change at a time, and they share Raft's syncs.
const CHANGERS: u64 = 256;
const REQUESTS: [&str; 5] = [
    "stat",
    "stat in the large directory",
    "open and read",
    "create in the large directory",
    "remove from it",
];

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;
/// For each of the requests.
type Times = [Duration; REQUESTS.len()];

fn directory(number: u64) -> String {
    format!("/tree/{:05}", number / NUMBERS_TO_A_DIRECTORY)
}

fn path(number: u64) -> String {
    let directory =
        if number.is_multiple_of(IN_LARGE_EVERY) { LARGE.into() } else { directory(number) };
    format!("{directory}/sample-{number:08}.jpg")
}

fn contents(number: u64, bytes: usize) -> Vec<u8> {
    let mut data = number.to_le_bytes().repeat(bytes.div_ceil(8));
    data.truncate(bytes);
    data
}

fn check(number: u64, data: &[u8]) -> Result<()> {
    match !data.is_empty() && data == contents(number, data.len()) {
        true => Ok(()),
        false => Err(format!("{} has wrong bytes", path(number)).into()),
    }
}

fn on_threads<T: Send>(count: u64, work: impl Fn(u64) -> Result<T> + Sync) -> Result<Vec<T>> {
    let work = &work;
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|at| scope.spawn(move || work(at))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a thread panicked")).collect()
    })
}

fn fill(numbers: Range<u64>, bytes: usize) -> Result<()> {
    let client = Client::from_env()?;
    client.create_dir_all(LARGE)?;
    let started = Instant::now();
    let directories =
        numbers.start / NUMBERS_TO_A_DIRECTORY..numbers.end.div_ceil(NUMBERS_TO_A_DIRECTORY);
    on_threads(FILLERS, |thread| {
        for at in directories.clone().filter(|at| at % FILLERS == thread) {
            let first = at * NUMBERS_TO_A_DIRECTORY;
            if numbers.contains(&first) {
                client.create_dir(directory(first))?;
            }
            let own = first.max(numbers.start)..numbers.end.min(first + NUMBERS_TO_A_DIRECTORY);
            let files: Vec<_> = own.map(|it| (path(it), contents(it, bytes))).collect();
            let files: Vec<_> = files.iter().map(|(path, data)| NewFile::new(path, data)).collect();
            client.write_many(&files).into_iter().try_for_each(|outcome| outcome)?;
        }
        Ok(())
    })?;
    let rate = (numbers.end - numbers.start) as f64 / started.elapsed().as_secs_f64();
    println!(r#"{{"per_second": {rate}}}"#);
    Ok(())
}

/// One request of each kind, on files that are drawn at random.
fn round(client: &Client, count: u64) -> Result<Times> {
    fn timed<T>(request: impl FnOnce() -> flashweave_client::Result<T>) -> Result<(T, Duration)> {
        let (started, output) = (Instant::now(), request()?);
        Ok((output, started.elapsed()))
    }
    let any = || fastrand::u64(..count);
    let any_large = || path(any() / IN_LARGE_EVERY * IN_LARGE_EVERY);
    let (number, new) = (any(), format!("{}.{}", any_large(), fastrand::u64(..)));
    let stat = timed(|| client.metadata(path(any())))?.1;
    let stat_large = timed(|| client.metadata(any_large()))?.1;
    let (data, read) = timed(|| client.read(path(number)))?;
    check(number, &data)?;
    let create = timed(|| client.write_many(&[NewFile::new(&new, &[])]).remove(0))?.1;
    Ok([stat, stat_large, read, create, timed(|| client.remove_file(&new))?.1])
}

/// At least one.
fn rounds(client: &Client, count: u64, goes_on: impl Fn() -> bool) -> Result<Vec<Times>> {
    let mut all = vec![round(client, count)?];
    while goes_on() {
        all.push(round(client, count)?);
    }
    Ok(all)
}

fn time(count: u64, time: Duration) -> Result<()> {
    let (client, started) = (Client::from_env()?, Instant::now());
    let mut all = rounds(&client, count, || started.elapsed() < time)?;
    let medians = REQUESTS.iter().enumerate().map(|(at, name)| {
        all.sort_unstable_by_key(|times| times[at]);
        format!("{name:?}: {}", all[all.len() / 2][at].as_secs_f64() * 1e6)
    });
    println!("{{{}}}", medians.collect::<Vec<_>>().join(", "));
    Ok(())
}

fn load(count: u64) -> Result<()> {
    let (client, started, has_ended) =
        (Client::from_env()?, Instant::now(), AtomicBool::new(false));
    let all = on_threads(LOADERS + 1, |thread| match thread {
        LOADERS => {
            await_end_of_input();
            has_ended.store(true, Relaxed);
            Ok(Vec::new())
        }
        _ => rounds(&client, count, || !has_ended.load(Relaxed)),
    })?;
    let times = all.concat().concat();
    let rate = times.len() as f64 / started.elapsed().as_secs_f64();
    let slowest = times.into_iter().max().unwrap_or_default().as_secs_f64();
    println!(r#"{{"per_second": {rate}, "slowest_seconds": {slowest}}}"#);
    Ok(())
}

fn read(count: u64, files: usize) -> Result<()> {
    let numbers: Vec<_> = (0..files).map(|_| fastrand::u64(..count)).collect();
    let paths: Vec<_> = numbers.iter().copied().map(path).collect();
    await_end_of_input();
    let client = Client::from_env()?;
    let listed = client.read_dir(LARGE)?.try_fold(0, |listed, entry| entry.map(|_| listed + 1))?;
    if listed != count.div_ceil(IN_LARGE_EVERY) {
        return Err(format!("{LARGE} lists {listed} files").into());
    }
    for (numbers, paths) in numbers.chunks(8).zip(paths.chunks(8)) {
        numbers
            .iter()
            .zip(client.read_many(paths))
            .try_for_each(|(&number, data)| check(number, &data?))?;
    }
    Ok(())
}

fn change(
    [count, every, first]: [u64; 3],
    action: impl Fn(&Client, String) -> Result<()> + Sync,
) -> Result<()> {
    let client = Client::from_env()?;
    let changed = on_threads(CHANGERS, |thread| {
        let mut own = (first + thread * every..count).step_by((every * CHANGERS) as usize);
        own.try_for_each(|number| action(&client, path(number)))
    });
    changed.map(drop)
}

fn overwrite(client: &Client, path: String) -> Result<()> {
    let file = client.open_with(path, OpenOptions::new().write(true))?;
    file.write_at(&[0xff; 700], 100)?;
    Ok(file.close()?)
}

fn verify(count: u64, bytes: usize, root: &str, every: u64) -> Result<()> {
    let (client, mut listed) = (Client::from_env()?, 0);
    for directory in client.read_dir(root)? {
        let mut entries = client.read_dir(format!("{root}/{}", directory?.name.display()))?;
        listed = entries.try_fold(listed, |listed, entry| entry.map(|_| listed + 1))?;
    }
    let numbers: Vec<_> = (0..count).filter(|it| !it.is_multiple_of(every)).collect();
    if listed != numbers.len() {
        return Err(format!("{root} lists {listed} files").into());
    }
    on_threads(LOADERS, |thread| {
        for numbers in numbers.chunks(512).skip(thread as usize).step_by(LOADERS as usize) {
            let paths: Vec<_> =
                numbers.iter().map(|&it| path(it).replacen("/tree", root, 1)).collect();
            for ((&number, path), data) in numbers.iter().zip(&paths).zip(client.read_many(&paths))
            {
                if data? != contents(number, bytes) {
                    return Err(format!("{path} has wrong bytes").into());
                }
            }
        }
        Ok(())
    })?;
    println!(r#"{{"files": {listed}}}"#);
    Ok(())
}

fn await_end_of_input() {
    // An input that fails has ended too.
    _ = io::stdin().read_to_end(&mut Vec::new());
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let count = |text: &str| text.parse::<std::num::NonZeroU64>().map(u64::from);
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["fill", from, to, bytes] => {
            fill(from.parse()?..count(to)?.max(from.parse()?), bytes.parse()?)
        }
        ["time", files, seconds] => {
            time(count(files)?, Duration::try_from_secs_f64(seconds.parse()?)?)
        }
        ["load", files] => load(count(files)?),
        ["read", files, each] => read(count(files)?, each.parse()?),
        ["remove", files, every, first] => {
            change([count(files)?, count(every)?, first.parse()?], |it, path| {
                Ok(it.remove_file(path)?)
            })
        }
        ["overwrite", files, every, first] => {
            change([count(files)?, count(every)?, first.parse()?], overwrite)
        }
        ["verify", files, bytes, root, every] => {
            verify(count(files)?, bytes.parse()?, root, count(every)?)
        }
        _ => Err("the top of client/examples/tree.rs has the usage".into()),
    }
}
