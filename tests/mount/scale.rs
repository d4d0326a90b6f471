//! What the mount asks of the metadata nodes, and of its own memory.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{fs, io, thread};

use flashweave_client::NewFile;
use flashweave_proto::{Call, Request};
use prost::Message;

use crate::support::*;

/// Writes `counted.toml`, which leads through a proxy that counts all requests but lease renewals.
fn count_requests(lab: &Lab) -> Arc<AtomicUsize> {
    let (listener, fsd) = (TcpListener::bind("127.0.0.1:0").unwrap(), lab.node("fsd1").address);
    let proxy = listener.local_addr().unwrap().to_string();
    lab.write("counted.toml", lab.text("lab/cluster.toml").replace(&fsd, &proxy));
    let count = Arc::new(AtomicUsize::new(0));
    let relay =
        |mut from: TcpStream, mut to: TcpStream, count: Arc<AtomicUsize>| -> io::Result<()> {
            loop {
                let mut frame = vec![0; 12];
                from.read_exact(&mut frame).inspect_err(|_| drop(to.shutdown(Shutdown::Both)))?;
                frame.resize(12 + u32::from_le_bytes(frame[4..8].try_into().unwrap()) as usize, 0);
                from.read_exact(&mut frame[12..])?;
                let call = Request::decode(&frame[12..]).ok().and_then(|request| request.call);
                count.fetch_add(
                    call.is_some_and(|call| !matches!(call, Call::Listen(_))).into(),
                    SeqCst,
                );
                to.write_all(&frame)?;
            }
        };
    let counter = count.clone();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect(&fsd) else { continue };
            [&client, &server].into_iter().for_each(|socket| socket.set_nodelay(true).unwrap());
            let (mut back, mut answers) =
                (client.try_clone().unwrap(), server.try_clone().unwrap());
            let counter = counter.clone();
            thread::spawn(move || io::copy(&mut answers, &mut back));
            thread::spawn(move || relay(client, server, counter));
        }
    });
    count
}

fn write_all(lab: &Lab, names: &[String], data: &[u8]) {
    let files: Vec<_> = names.iter().map(|name| NewFile::new(name, data)).collect();
    lab.client().write_many(&files).into_iter().for_each(Result::unwrap);
}

#[test]
fn a_first_epoch_asks_by_the_directory_and_a_second_asks_nothing() {
    if !has_fuse() {
        return;
    }
    let lab = Lab::small();
    (0..4).for_each(|class| lab.client().create_dir(format!("/{class}")).unwrap());
    let (sample, shard) = (random_bytes(1, 5000), random_bytes(2, 30 * MIB));
    write_all(&lab, &Vec::from_iter((0..3000).map(|n| format!("/{}/{n}.jpg", n % 4))), &sample);
    write_all(&lab, &["/0/shard.tar".into()], &shard);
    let requests = count_requests(&lab);
    let a = lab.mount("a", "--cluster counted.toml");
    let epoch = || {
        let before = requests.swap(0, SeqCst);
        let files = walkdir::WalkDir::new(&a.directory).min_depth(2).into_iter();
        let mut paths: Vec<_> = files.map(|entry| entry.unwrap().into_path()).collect();
        fastrand::Rng::with_seed(before as u64).shuffle(&mut paths);
        assert_eq!(paths.len(), 3001);
        for path in paths {
            let mut file = fs::File::open(&path).unwrap();
            rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
            let mut data = Vec::new();
            file.read_to_end(&mut data).unwrap();
            assert!((data == sample || data == shard) && !path.with_extension("json").exists());
        }
        requests.load(SeqCst)
    };
    assert!((5..20).contains(&epoch()));
    // Longer than a lease, so that it must have been renewed.
    thread::sleep(flashweave_proto::limits::CACHE_LEASE);
    assert_eq!(epoch(), 0);
    lab.client().write("/1/1.jpg", &sample).unwrap();
    assert_eq!(epoch(), 1);
}

/// `FLASHWEAVE_TEST_ENTRIES` sets the count.
#[test]
fn a_huge_directory_is_listed_during_creations_with_no_repeat_and_in_bounded_memory() {
    if !has_fuse() {
        return;
    }
    let count = std::env::var("FLASHWEAVE_TEST_ENTRIES").map_or(100_000, |it| it.parse().unwrap());
    let lab = Lab::small();
    lab.client().create_dir("/d").unwrap();
    let names: Vec<_> = (0..count).map(|n| format!("/d/{n:07}")).collect();
    write_all(&lab, &names, b"");
    let requests = count_requests(&lab);
    let a = lab.mount("a", "--cluster counted.toml --metadata-cache 4MiB");
    let (before, client) = (a.peak_bytes(), lab.client());
    let (mut old, mut last) = (0, String::new());
    for (step, entry) in fs::read_dir(a.path("d")).unwrap().enumerate() {
        assert!(step > 0 || requests.load(SeqCst) < 10, "the first page waits for no other");
        let name = entry.unwrap().file_name().into_string().unwrap();
        assert!(name > last);
        if step % 500 == 0 {
            client.write(format!("/d/{:07} new", step * 7919 % count), "").unwrap();
        }
        (old, last) = (old + usize::from(name.len() == 7), name);
    }
    assert_eq!(old, count);
    client.remove_dir_all("/d").unwrap();
    assert!(!a.path("d").exists());
    assert!(a.peak_bytes() < before + 16 * MIB, "{before} grew to {}", a.peak_bytes());
}

#[test]
fn hundreds_of_readers_and_writers_stay_within_the_budget() {
    if !has_fuse() {
        return;
    }
    let lab = Lab::start("--targets 2 --meta 1 --drive-size 2GiB");
    let data = random_bytes(1, 8 * MIB);
    write_all(&lab, &["/0".into()], &data);
    let a = lab.mount("a", "");
    (1..300).for_each(|n| _ = fs::copy(a.path("0"), a.path(&n.to_string())).unwrap());
    thread::scope(|scope| {
        for n in 0..360 {
            let (path, data) = (a.path(&n.to_string()), &data);
            scope.spawn(move || match n {
                300.. => fs::write(path, data).unwrap(),
                _ => {
                    let (mut file, mut part) = (fs::File::open(path).unwrap(), vec![0; 256 << 10]);
                    for expected in data.chunks(part.len()) {
                        file.read_exact(&mut part).unwrap();
                        assert!(part == expected);
                    }
                }
            });
        }
    });
    // The budget for data in docs/mount.md, with a request for each writer.
    assert!(a.peak_bytes() < (300 + 60) * MIB, "{} MiB", a.peak_bytes() / MIB);
}
