//! Many writers, or many waiters for a lock, for `bench/scale.py`. It finds the cluster by `FLASHWEAVE_CLUSTER`.
//!
//! It reads one order on each line, and answers each with how many times it has done the thing.
//!
//! | Order | What it does |
//! |---|---|
//! | `writers COUNT` | Opens writers that each hold a segment, until there are so many, and renews them all. |
//! | `lease COUNT COLUMNS` | Has those writers lease so many more segments, one at a time, and seal each. |
//! | `admit COUNT COLUMNS` | So many times: opens a writer, leases its first segment, seals that, and ends the writer. |
//! | `lock COUNT WAITERS` | Has one lock handed on about so many times, while so many wait for it. |

use std::cell::Cell;
use std::error::Error;
use std::io::stdin;
use std::rc::Rc;
use std::time::{Duration, Instant};

use flashweave_client::engine::Engine;
use flashweave_client::vfs::{Lock, LockOwner, ROOT, Vfs};
use flashweave_client::{Client, Config};
use flashweave_proto::limits::WRITER_LEASE;
use flashweave_proto::{
    EndWriter, Layout, LeaseSegment, OpenWriter, Renew, Seal, Segment, WriterId,
};
use flashweave_reactor::{Handle, Remote, Spin};
use flashweave_rpc::Credentials;
use futures_util::future::try_join_all;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// The segments that the writers hold are as wide as those of the default layout.
const HELD_COLUMNS: usize = 4;
/// How many writers are opened or renewed at once.
const AT_ONCE: usize = 64;
/// The waiters for the lock are spread over so many clients.
const MOUNTS: usize = 8;
const LOCK_FILE: &str = "crowd.lock";

fn connect(handle: &Handle, config: &Config) -> Rc<Engine> {
    let credentials = Credentials::new(config.cluster(), config.key().clone());
    let nodes = config.metadata_endpoints();
    Engine::new(handle, &credentials, nodes, Duration::from_secs(60), Default::default())
}

async fn lease(engine: &Engine, writer: WriterId, columns: usize) -> Result<Segment> {
    let layout = Layout { stripe_count: columns.try_into()?, ..Layout::standard(2) };
    let wanted_bytes = columns as u64 * layout.chunk_bytes;
    Ok(engine.change(LeaseSegment { writer, layout, wanted_bytes, ..Default::default() }).await?)
}

async fn lease_and_seal(engine: &Engine, writer: WriterId, columns: usize) -> Result<()> {
    let Segment { id, epoch, .. } = lease(engine, writer, columns).await?;
    engine.change(Seal { writer, segment: id, epoch, sent_bytes: 0 }).await?;
    Ok(())
}

async fn renew(engine: &Engine, writers: &[WriterId]) -> Result<()> {
    for some in writers.chunks(AT_ONCE) {
        let renew = |&writer| engine.query(Renew { writer: Some(writer), ..Renew::default() });
        try_join_all(some.iter().map(renew)).await?;
    }
    Ok(())
}

async fn open_writers(engine: &Engine, writers: &mut Vec<WriterId>, count: usize) -> Result<()> {
    let mut renewed = Instant::now();
    let open = async |_| {
        let writer = engine.change(OpenWriter {}).await?;
        lease(engine, writer, HELD_COLUMNS).await.map(|_| writer)
    };
    while writers.len() < count {
        writers.extend(try_join_all((writers.len()..count).take(AT_ONCE).map(open)).await?);
        if renewed.elapsed() > WRITER_LEASE / 3 {
            renewed = Instant::now();
            renew(engine, writers).await?;
        }
    }
    renew(engine, writers).await
}

/// Tells how often the lock went from one owner to another.
async fn pass_lock(mounts: &[Rc<Vfs>], count: usize, waiters: usize) -> Result<usize> {
    let (holder, handovers) = (Cell::new(0), Cell::new(0));
    let contend = async |(owner, vfs): (u64, &Rc<Vfs>)| -> Result<()> {
        let found = vfs.lookup(ROOT, LOCK_FILE.as_ref()).await?.ok_or("the file has gone")?;
        let (file, range) = (vfs.open(found.inode).await?, Lock::WHOLE_FILE);
        let lock = Lock { owner: LockOwner::Flock(owner), exclusive: true, range, pid: 0 };
        while handovers.get() < count {
            while !file.try_lock(&lock).await? {
                file.wait_for(&lock).await?;
            }
            handovers.set(handovers.get() + usize::from(holder.replace(owner) != owner));
            file.unlock(lock.owner, Lock::WHOLE_FILE).await?;
        }
        Ok(())
    };
    try_join_all((0..=waiters as u64).zip(mounts.iter().cycle()).map(contend)).await?;
    Ok(handovers.get())
}

struct Crowd {
    config: Config,
    engine: Rc<Engine>,
    writers: Cell<Vec<WriterId>>,
}

impl Crowd {
    async fn obey(&self, order: &str, numbers: &[usize]) -> Result<usize> {
        let (engine, mut writers) = (&self.engine, self.writers.take());
        let done = match (order, numbers) {
            ("writers", &[count]) => {
                open_writers(engine, &mut writers, count).await.map(|()| count)
            }
            ("lease", &[count, columns]) if !writers.is_empty() => {
                for &writer in writers.iter().cycle().take(count) {
                    lease_and_seal(engine, writer, columns).await?;
                }
                Ok(count)
            }
            ("admit", &[count, columns]) => {
                for _ in 0..count {
                    let writer = engine.change(OpenWriter {}).await?;
                    lease_and_seal(engine, writer, columns).await?;
                    engine.change(EndWriter { writer, confirmed: true }).await?;
                }
                Ok(count)
            }
            ("lock", &[count, waiters]) => {
                let mount = |_| Vfs::new(&connect(engine.handle(), &self.config), 1 << 20);
                let mounts = Vec::from_iter((0..MOUNTS).map(mount));
                let handovers = pass_lock(&mounts, count, waiters).await;
                try_join_all(mounts.iter().map(|it| it.close())).await?;
                handovers
            }
            _ => Err("the top of client/examples/crowd.rs has the orders".into()),
        };
        self.writers.set(writers);
        done
    }
}

fn main() -> Result<()> {
    Client::from_env()?.create(format!("/{LOCK_FILE}"))?.close()?;
    let config = Config::from_env()?;
    let crowd = Remote::start("crowd", Spin::For(Duration::ZERO), move |reactor| Crowd {
        engine: connect(reactor.handle(), &config),
        config,
        writers: Cell::default(),
    })?;
    for line in stdin().lines() {
        let line = line?;
        let mut words = line.split_whitespace();
        let order = words.next().unwrap_or_default();
        let numbers = words.map(str::parse).collect::<std::result::Result<Vec<_>, _>>()?;
        let done = crowd.run(async |crowd| crowd.obey(order, &numbers).await);
        println!("{}", done.ok_or("the client's thread has stopped")??);
    }
    Ok(())
}
