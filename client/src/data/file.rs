//! An open file, and when its writes are committed.
//!
//! [`OpenFile`] and [`DataPath`] share this file because each needs the other: a file takes its memory
//! from the shared budget, and when that runs out, all files must commit.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use async_lock::Semaphore;
use flashweave_proto::file_change::Subject;
use flashweave_proto::limits::MAX_BLOB_BYTES;
use flashweave_proto::{
    CacheClientId, Code, Create, Discard, Failure, FileChange, FileKind, FileMap, FilesetId, Inode,
    InodeId, Layout, Location, Step, Truncate,
};
use flashweave_segment::{Buffers, Host, Transports};
use futures_channel::oneshot;
use futures_util::future::{OptionFuture, join_all};

use super::budget::{Budget, Permit};
use super::read::{DataReader, FileView};
use super::write::{
    ChangeLog, Committer, Draft, Fate, PendingWrites, Room, Run, ShardWriters, Stream,
    WRITE_BEHIND_BYTES, WriteBuffer,
};
use crate::meta::{Chores, Losses, MetaClient, Meters, Pin, Pins, Purpose, RETRY_PAUSE, Result};

/// A commit starts when this much waits for one. Three of these fit the budget, so that one can be
/// committed while the next is stored and the third is written.
const COMMIT_BYTES: usize = 32 << 20;
/// A commit also starts when the oldest write has waited this long. The upkeep checks once a second.
const COMMIT_AGE: Duration = Duration::from_secs(4);
/// The most runs in one commit. Even if all are inline, they fit one change.
const COMMIT_RUNS: usize = 4096;
/// The most runs in a step of the log, so that a whole batch fits one change.
const LOGGED_RUNS: usize = 8;
/// A file from this size on gets segments of its own.
const LARGE_FILE_BYTES: u64 = MAX_BLOB_BYTES as u64;

/// What all of a client's open files share: the read path, the write path, and the write-behind budget.
pub(crate) struct DataPath {
    meta: Rc<MetaClient>,
    pins: Rc<Pins>,
    losses: Losses,
    chores: Rc<Chores>,
    buffers: Buffers,
    reader: Rc<DataReader>,
    meters: Rc<Meters>,
    committer: Rc<Committer>,
    log: Rc<ChangeLog>,
    room: Room,
    write_behind: Rc<Budget>,
    /// The open files that have been written to, or are unpublished.
    written: RefCell<Vec<Weak<OpenFile>>>,
    /// The commits in progress.
    commits: Rc<Chores>,
}

impl DataPath {
    pub(crate) fn new(
        meta: &Rc<MetaClient>,
        meters: &Rc<Meters>,
        chores: &Rc<Chores>,
        transports: Transports,
    ) -> Rc<Self> {
        let (host, buffers) = (Host::with(meta.handle(), transports), Buffers::default());
        let reader = DataReader::new(meta, meters, chores, &host, &buffers);
        let committer =
            Rc::new(Committer::new(meta, meters, ShardWriters::new(meta, chores, host)));
        Rc::new(Self {
            meta: meta.clone(),
            pins: Pins::new(meta),
            losses: Losses::new(meta, chores),
            chores: chores.clone(),
            reader,
            meters: meters.clone(),
            log: ChangeLog::new(meta, &committer),
            committer,
            buffers,
            room: Room::new(meta),
            write_behind: Budget::new(WRITE_BEHIND_BYTES),
            written: RefCell::default(),
            commits: Chores::new(meta.handle()),
        })
    }

    pub(crate) fn meta(&self) -> &Rc<MetaClient> {
        &self.meta
    }

    pub(crate) fn pins(&self) -> &Rc<Pins> {
        &self.pins
    }

    pub(crate) fn losses(&self) -> &Losses {
        &self.losses
    }

    pub(crate) fn buffers(&self) -> &Buffers {
        &self.buffers
    }

    pub(crate) fn reader(&self) -> &DataReader {
        &self.reader
    }

    pub(crate) fn committer(&self) -> &Committer {
        &self.committer
    }

    pub(crate) fn log(&self) -> &Rc<ChangeLog> {
        &self.log
    }

    pub(crate) fn meters(&self) -> &Meters {
        &self.meters
    }

    /// Opens a file that exists.
    pub(crate) async fn open(self: &Rc<Self>, at: Location, append: bool) -> Result<Rc<OpenFile>> {
        OpenFile::new(self, self.meta.first_page(at).await?, append)
    }

    /// Creates a file and opens it. By its mode, `create` may instead open one that exists, or make an
    /// unpublished one, which has no name until [`OpenFile::commit`] gives it one.
    pub(crate) async fn create(
        self: &Rc<Self>,
        create: Create,
        append: bool,
    ) -> Result<Rc<OpenFile>> {
        let inode = self.committer.create(create).await?;
        OpenFile::new(self, FileMap { inode, ..FileMap::default() }, append)
    }

    /// The open files that have been written to, or are unpublished.
    pub(crate) fn written_files(&self) -> Vec<Rc<OpenFile>> {
        let mut written = self.written.borrow_mut();
        written.retain(|file| file.strong_count() > 0);
        written.iter().filter_map(Weak::upgrade).collect()
    }

    /// Starts to commit the writes that have waited too long.
    pub(crate) fn commit_old_writes(&self) {
        for file in self.written_files() {
            let now = self.meta.handle().now();
            if file.pending.dirty_since().is_some_and(|since| now - since >= COMMIT_AGE) {
                file.commit_behind(true);
            }
        }
    }

    /// Waits for the commits that have begun, whose callers may have stopped waiting.
    pub(crate) async fn commits_finished(&self) {
        self.commits.all_finished().await;
    }

    /// Waits for a part of the write-behind budget, and has every file commit meanwhile.
    pub(super) async fn write_permit(&self, bytes: usize) -> Permit {
        let mut with_tails = false;
        loop {
            if let Some(permit) = self.write_behind.try_take(bytes) {
                return permit;
            }
            self.written_files().iter().for_each(|file| file.commit_behind(with_tails));
            // Buffers that are still being filled are taken only if nothing else gives way.
            let returned = self.meta.handle().timeout(RETRY_PAUSE, self.write_behind.returned());
            with_tails = returned.await.is_none();
        }
    }

    /// Whether so many more bytes may be buffered for a file of this layout.
    async fn may_buffer(&self, layout: &Layout, bytes: usize) -> bool {
        let in_progress = || {
            let files = self.written_files();
            let own_streams = files.iter().filter(|it| it.own_stream.get().is_some()).count();
            (WRITE_BEHIND_BYTES - self.write_behind.left(), own_streams)
        };
        self.room.take(layout, bytes, in_progress).await
    }
}

/// An open file. Dropping it loses the writes that are not committed, and the whole file if that is
/// still unpublished.
pub struct OpenFile {
    data: Rc<DataPath>,
    view: FileView,
    pending: PendingWrites,
    /// The segments that a large file has to itself.
    own_stream: OnceCell<Rc<Stream>>,
    /// Commits take turns, and each takes all that is written by then, so writes keep their order.
    committing: Semaphore,
    commit_is_queued: Cell<bool>,
    /// The file is among the data path's written files.
    is_tracked: Cell<bool>,
    /// How many commits have been left to the log, and are not done.
    left_behind: Cell<usize>,
    /// The time of the last write, and the time that the file was given after that write.
    time_set: Cell<Option<(i64, i64)>>,
    failure: OnceCell<Failure>,
    locked_by: Cell<Option<CacheClientId>>,
    /// A cache client needs no pin, since its leases tell the leader what it may have open.
    _pin: Option<Pin>,
}

impl OpenFile {
    /// Opens the file that a page of a map is of, without a request.
    pub(crate) fn new(data: &Rc<DataPath>, map: FileMap, append: bool) -> Result<Rc<Self>> {
        match map.inode.kind() {
            FileKind::File => {}
            FileKind::Directory => return Err(Code::IsDirectory.into()),
            _ => return Err(Failure::new(Code::Invalid, "it is not a regular file")),
        }
        let pin =
            (!data.meta.is_cache_client()).then(|| data.pins.pin(map.inode.id, Purpose::Read));
        let pending = PendingWrites::new(append);
        let file = Rc::new(Self {
            data: data.clone(),
            view: FileView::new(&data.reader, pending.buffer(), map),
            pending,
            own_stream: OnceCell::new(),
            committing: Semaphore::new(1),
            commit_is_queued: Cell::new(false),
            is_tracked: Cell::new(false),
            left_behind: Cell::new(0),
            time_set: Cell::new(None),
            failure: OnceCell::new(),
            locked_by: Cell::new(None),
            _pin: pin,
        });
        if file.is_unpublished() {
            file.track();
        }
        Ok(file)
    }

    pub(super) fn data(&self) -> &DataPath {
        &self.data
    }

    /// The file as it is committed, without the writes that wait here.
    pub(crate) fn view(&self) -> &FileView {
        &self.view
    }

    /// The buffer that the file's writes are copied into.
    pub(crate) fn write_buffer(&self) -> &Arc<WriteBuffer> {
        self.pending.buffer()
    }

    pub(crate) fn id(&self) -> InodeId {
        self.view.inode().id
    }

    pub(crate) fn fileset(&self) -> FilesetId {
        self.id().fileset()
    }

    /// The file's size as last seen, with this handle's own writes.
    pub fn size(&self) -> u64 {
        self.pending.file_size(self.view.inode().size)
    }

    /// Whether the file may have writes that are not committed.
    pub(crate) fn is_dirty(&self) -> bool {
        self.pending.is_dirty()
    }

    /// Whether the file has no name yet, and goes if it is dropped without one.
    pub(crate) fn is_unpublished(&self) -> bool {
        self.view.inode().unnamed_in.is_some()
    }

    /// The cache client whose locks the file's commits depend on, if they depend on any.
    pub(crate) fn locked_by(&self) -> Option<CacheClientId> {
        self.locked_by.get()
    }

    pub(crate) fn set_locked_by(&self, cache_client: Option<CacheClientId>) {
        self.locked_by.set(cache_client);
    }

    /// Learns a state of the inode, and adds the uncommitted writes to its size and times.
    pub(crate) fn overlay(&self, inode: &mut Inode) {
        self.view.learn(inode.clone());
        if let Some(time_ns) = self.written_ns().filter(|_| self.check().is_ok()) {
            let size = self.size();
            inode.account(size.saturating_sub(inode.size), 0);
            inode.size = size;
            inode.changed_ns = inode.changed_ns.max(time_ns);
            inode.modified_ns = self.time_set_after(time_ns).unwrap_or(time_ns);
        }
    }

    fn time_set_after(&self, written_ns: i64) -> Option<i64> {
        self.time_set.get().filter(|it| it.0 == written_ns).map(|(_, set_ns)| set_ns)
    }

    /// The time of the latest write, if that is not committed. The commit stores exactly this time.
    fn written_ns(&self) -> Option<i64> {
        self.pending.written_ns(|| self.data.meta.leader_time_ns())
    }

    /// Fills `buffer`, unless the file ends first. This handle's own writes are committed before.
    pub async fn read_at(self: &Rc<Self>, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        self.sync_before_read().await?;
        self.view.read(offset, buffer).await
    }

    /// Reads the whole file.
    pub async fn read_all(self: &Rc<Self>) -> Result<Vec<u8>> {
        let size = self.size() as usize;
        // A sparse file can be of any size. Zeroed memory is cheap, but asking for too much aborts.
        Vec::<u8>::new().try_reserve_exact(size).map_err(|_| {
            Failure::new(Code::TooLarge, format!("its {size} bytes do not fit in memory"))
        })?;
        let mut data = vec![0; size];
        let len = self.read_at(0, &mut data).await?;
        data.truncate(len);
        Ok(data)
    }

    pub(super) async fn sync_before_read(self: &Rc<Self>) -> Result<()> {
        if self.is_tracked.get() { Box::pin(self.sync()).await } else { Ok(()) }
    }

    /// Writes all of `data`. A write that may not fit the pool or the quota is also committed.
    pub async fn write_at(self: &Rc<Self>, mut offset: u64, mut data: &[u8]) -> Result<()> {
        let mut fits = true;
        loop {
            let taken = self.write_buffer().absorb(offset, data);
            (data, offset) = (&data[taken..], offset + taken as u64);
            if data.is_empty() {
                return if fits { Ok(()) } else { self.sync().await };
            }
            if fits && !self.make_room(offset, data.len()).await? {
                // Writes that have returned get the last room, in all files. Each keeps its own failure.
                let files = self.data.written_files();
                Box::pin(join_all(files.iter().map(|file| file.sync()))).await;
                fits = false;
            }
            if !fits {
                self.renew_buffer(offset, data.len()).await?;
            }
        }
    }

    /// Makes later writes append, or not. The two kinds never share a commit.
    pub(crate) async fn set_append(self: &Rc<Self>, append: bool) -> Result<()> {
        while self.write_buffer().appends() != append {
            self.sync().await?;
            if !self.is_dirty() {
                self.write_buffer().set_append(append);
            }
        }
        Ok(())
    }

    /// Gives the write buffer room for a write that it did not take. Returns false, having done nothing, if
    /// the pool or the quota may be too full. [`OpenFile::write_at`] must then do the write.
    pub(crate) async fn make_room(self: &Rc<Self>, offset: u64, len: usize) -> Result<bool> {
        self.check()?;
        let (layout, (size, _)) = (self.layout(), self.pending.next_buffer(offset, len));
        let fits = self.data.may_buffer(&layout, size).await;
        if fits {
            self.renew_buffer(offset, len).await?;
        }
        Ok(fits)
    }

    /// Gets a new tail for a write. A caller that is ahead of the drives waits here, for the budget.
    async fn renew_buffer(self: &Rc<Self>, offset: u64, len: usize) -> Result<()> {
        self.check()?;
        self.track();
        let (size, grows) = self.pending.next_buffer(offset, len);
        if !grows {
            self.dispatch();
        }
        let permit = self.data.write_permit(size).await;
        self.check()?;
        let (buffer, now) = (self.data.buffers.take(size), self.data.meta.handle().now());
        self.pending.renew_tail((offset, len), buffer, permit, now, || self.dispatch());
        Ok(())
    }

    /// Turns the tail into a run, and starts to store it.
    fn dispatch(self: &Rc<Self>) {
        self.dispatch_for(false);
    }

    /// As [`OpenFile::dispatch`]. `is_waiting` says that a commit is about to follow.
    fn dispatch_for(self: &Rc<Self>, is_waiting: bool) {
        let Some((tail, permit)) = self.pending.take_tail() else { return };
        let (offset, len, bytes) = (tail.offset, tail.len, tail.buffer.len());
        let (committer, appends) = (&self.data.committer, self.write_buffer().appends());
        let end = if appends { self.size() } else { offset } + len as u64;
        let stream = match end {
            _ if !appends && Run::fits_inode(offset, len) => None,
            // A few bytes into a large file are not worth a segment.
            LARGE_FILE_BYTES.. if len >= MAX_BLOB_BYTES / 4 || self.own_stream.get().is_some() => {
                let new = || Stream::own(self.fileset(), self.layout());
                Some(self.own_stream.get_or_init(new).clone())
            }
            _ => Some(committer.shared_stream(self.fileset(), self.layout())),
        };
        self.pending.push(
            committer.start_run(
                offset,
                tail.buffer,
                len,
                permit,
                stream,
                is_waiting && self.pending.run_count() == 0,
            ),
            end,
            bytes,
        );
        if self.pending.run_bytes() >= COMMIT_BYTES {
            self.commit_behind(false);
        }
    }

    /// Starts a commit that nobody waits for. Its failure is kept for the next call.
    fn commit_behind(self: &Rc<Self>, with_tail: bool) {
        if with_tail {
            self.dispatch();
        }
        if self.pending.run_count() > 0 && !self.commit_is_queued.replace(true) {
            let file = self.clone();
            self.data.commits.detach(async move { drop(file.commit_runs(None).await) });
        }
    }

    /// Commits all that has been written.
    pub async fn sync(self: &Rc<Self>) -> Result<()> {
        self.commit(None).await
    }

    /// Commits all that has been written. In the same step, `publish` gives an unpublished file its name.
    ///
    /// The commit goes on if its caller is cancelled, since it holds the only copy of the writes.
    pub async fn commit(self: &Rc<Self>, publish: Option<Location>) -> Result<()> {
        let settled = publish.map(|at| self.data.meta.settle_if_nested(at));
        let publish = OptionFuture::from(settled).await.transpose()?;
        self.dispatch_for(true);
        if !self.is_dirty() && publish.is_none() {
            return self.check();
        }
        let (file, (sender, outcome)) = (self.clone(), oneshot::channel());
        self.data.commits.detach(async move {
            let outcome = file.commit_runs(publish).await;
            drop(file);
            if let Err(Err(failure)) = sender.send(outcome) {
                tracing::error!("a commit has failed, after its caller stopped waiting: {failure}");
            }
        });
        outcome.await.map_err(|_| Code::Internal)?
    }

    async fn commit_runs(self: &Rc<Self>, mut publish: Option<Location>) -> Result<()> {
        let _turn = self.committing.acquire().await;
        self.commit_is_queued.set(false);
        if self.left_behind.get() > 0 {
            self.data.log.flush().await;
        }
        let mut runs = self.pending.take_runs(self.data.meta.handle().now());
        self.check()?;
        let (change, has_tail) = (self.next_change(), self.pending.has_tail());
        while !runs.is_empty() || publish.is_some() {
            let batch: Vec<_> = runs.drain(..runs.len().min(COMMIT_RUNS)).collect();
            let publish = publish.take_if(|_| runs.is_empty());
            let fits_log = batch.len() <= LOGGED_RUNS && publish.is_none();
            // A commit that leaves some writes for later has an earlier time than the next will.
            let written_ns =
                change.written_ns.map(|it| it - i64::from(has_tail || !runs.is_empty()));
            let draft = Draft::new(FileChange { publish, written_ns, ..change.clone() }, batch);
            let committed = Box::pin(self.commit_after_log(draft, fits_log)).await;
            if let Err(failure) = &committed {
                // The shard should hear of the loss before the caller does, who may go on to tell another
                // node to rename the file.
                OptionFuture::from(self.begin_failing(failure.clone()).1).await;
            }
            self.view.learn(committed.map_err(|failure| self.fail(failure))?);
        }
        self.pending.note_committed();
        Ok(())
    }

    /// The change that commits the writes so far, without their data.
    fn next_change(&self) -> FileChange {
        let written_ns = self.written_ns();
        FileChange {
            subject: Some(Subject::Inode(self.id())),
            append: self.write_buffer().appends(),
            locked_by: self.locked_by.get(),
            written_ns,
            modified_ns: written_ns.and_then(|it| self.time_set_after(it)),
            ..FileChange::default()
        }
    }

    /// Commits a draft after all that is in the log. If it `fits_log`, it shares the log's next commit.
    /// It is stored before it goes there, so that a drive which stalls holds up no other change.
    async fn commit_after_log(&self, draft: Draft, fits_log: bool) -> Result<Inode> {
        let (DataPath { committer, log, .. }, mut drafts) = (&*self.data, [draft]);
        let is_stored = fits_log
            && log.ends_in(self.fileset())
            && match committer.make_durable(&mut drafts).await {
                Err(it) if !matches!(it.code(), Code::LeaseLost | Code::Busy | Code::Moved) => {
                    return Err(it);
                }
                stored => stored.is_ok(),
            };
        let [mut draft] = drafts;
        if is_stored && draft.refusal().is_none() && log.ends_in(self.fileset()) {
            let (tell, told) = oneshot::channel();
            log.append(self.fileset(), Step::default(), draft, |fate| drop(tell.send(fate)));
            match told.await.map_err(|_| Code::Internal)? {
                // Only a commit of its own waits for quota to be freed, and fails for its own reasons alone.
                Fate { unused: Some(unused), .. } => draft = unused,
                Fate { outcome, .. } => return Ok(outcome?.ok_or(Code::Internal)?),
            }
        }
        log.flush().await;
        self.check()?;
        committer.commit_one(self.fileset(), draft).await
    }

    /// Makes the file keep this modification time, until it is written to again. A program sets the time
    /// when it has written all, so the data starts on its way. `will_wait` says whether `close` waits.
    pub(crate) fn set_time_of_writes(self: &Rc<Self>, time_ns: i64, will_wait: bool) {
        self.time_set.set(self.written_ns().map(|written_ns| (written_ns, time_ns)));
        self.dispatch_for(will_wait);
    }

    /// Whether a step that is appended to the log now comes after every commit that has begun.
    pub(crate) fn may_log(&self) -> bool {
        self.committing.try_acquire().is_some() && self.check().is_ok()
    }

    /// Starts to store all writes, and returns whether they have got their space.
    pub(crate) async fn place_writes(self: &Rc<Self>) -> bool {
        self.dispatch();
        join_all(self.pending.take_placements()).await.iter().all(|placed| placed.is_ok())
    }

    /// How many bytes [`OpenFile::log_writes`] would take, if it can take all that are left.
    pub(crate) fn loggable_bytes(&self) -> Option<u64> {
        let fits = self.pending.run_count() <= LOGGED_RUNS && !self.pending.has_tail();
        (fits && self.may_log() && self.locked_by().is_none()).then(|| self.pending.written_bytes())
    }

    /// Leaves the writes to the log, under the delegation of the file's directory.
    pub(crate) fn log_writes(
        self: &Rc<Self>,
        directory: InodeId,
        on_loss: impl FnOnce(Failure) + 'static,
    ) {
        let (file, change) = (self.clone(), self.next_change());
        let step = Step { action: None, shown_ns: change.written_ns, directory: Some(directory) };
        let draft = Draft::new(change, self.pending.take_runs(self.data.meta.handle().now()));
        self.left_behind.update(|count| count + 1);
        self.data.meters.count_early_operation();
        self.data.log.append(self.fileset(), step, draft, move |Fate { outcome, .. }| {
            file.left_behind.update(|count| count - 1);
            match outcome {
                Ok(inode) => inode.into_iter().for_each(|inode| file.view.learn(inode)),
                Err(failure) => return on_loss(file.fail(failure)),
            }
            if file.left_behind.get() == 0 {
                file.pending.note_committed();
            }
        });
    }

    /// Fails if a commit has failed.
    pub(crate) fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Makes every later write and sync fail. Returns the file's first failure.
    pub(crate) fn fail(&self, failure: Failure) -> Failure {
        self.begin_failing(failure).0
    }

    /// Makes every later write and sync fail. Returns the file's first failure, and, if this call has lost
    /// writes, a future that waits until the shard knows of that.
    fn begin_failing(
        &self,
        failure: Failure,
    ) -> (Failure, Option<impl Future<Output = ()> + use<>>) {
        let is_loss = self.is_dirty() && self.failure.get().is_none();
        let told = is_loss.then(|| self.data.losses.note(self.id(), &failure));
        // Without a tail, the very next write comes to the engine's thread, and learns of the failure.
        drop(self.pending.take_tail());
        (self.failure.get_or_init(|| failure).clone(), told)
    }

    /// Cuts or extends the file.
    pub async fn set_size(self: &Rc<Self>, size: u64) -> Result<()> {
        self.sync().await?;
        let _turn = self.committing.acquire().await;
        loop {
            let truncate = Truncate { inode: self.id(), size, locked_by: self.locked_by.get() };
            let inode = self.data.meta.change(truncate).await?;
            let is_done = inode.size == size;
            self.view.learn(inode);
            if is_done {
                if size == 0 {
                    self.data.losses.forget(self.id());
                }
                return Ok(());
            }
        }
    }

    /// Commits this handle's writes, and then learns what others have committed.
    pub async fn refresh(self: &Rc<Self>) -> Result<Inode> {
        self.sync().await?;
        self.look_again().await
    }

    /// Learns what others have committed.
    pub(crate) async fn look_again(&self) -> Result<Inode> {
        let _turn = self.committing.acquire().await;
        let inode = self.data.meta.inode(self.id().into(), false).await?;
        self.view.learn(inode.clone());
        Ok(inode)
    }

    fn layout(&self) -> Layout {
        self.view.inode().layout.clone()
    }

    fn track(self: &Rc<Self>) {
        if !self.is_tracked.replace(true) {
            self.data.written.borrow_mut().push(Rc::downgrade(self));
        }
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        if self.is_unpublished() {
            let DataPath { meta, losses, chores, .. } = &*self.data;
            losses.forget(self.id());
            let session = meta.session(meta.shard_of(self.fileset()));
            chores.start(&session, Discard { inode: self.id() }, ());
        }
    }
}
