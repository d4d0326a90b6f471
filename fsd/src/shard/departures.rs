//! Showing the registry's leader a fileset that it moves.
//!
//! A frozen fileset's records no longer change, so any replica that has applied the freeze answers
//! as well as the leader would.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use async_lock::Mutex;
use flashweave_proto::{
    CheckRoom, Code, Departure, Done, Failure, FrozenPart, GetDeparture, ReadFrozen,
};
use flashweave_raft_meta::{Error, Group, View};
use flashweave_reactor::{Handle, Task};
use futures_channel::mpsc;
use futures_lite::{StreamExt, future};

use crate::failures::still_starting;
use crate::group::handles::GroupHandles;
use crate::group::metadata_room::MetadataRoom;

/// About how much of the records one part has. Each becomes an entry in the other shard's log.
const PART_BYTES: usize = if cfg!(debug_assertions) { 4 << 10 } else { 128 << 10 };
/// How long a call waits for this replica to apply the freeze. The caller must not give up first.
const CATCH_UP: Duration = Duration::from_secs(1);
/// A view keeps the store from using its old pages again, so one that is left is soon dropped.
const IDLE: Duration = Duration::from_secs(20);

type Parts = mpsc::Receiver<Result<FrozenPart, Error>>;

/// The reading of one fileset's records.
struct Transfer {
    id: u64,
    _reader: Task<()>,
    /// The parts to come, and the last one with its sequence number, which may be asked for again.
    parts: Mutex<(Parts, Option<(u64, FrozenPart)>)>,
}

/// Answers the calls about filesets that leave this shard, or may come to it.
pub(crate) struct Departures {
    handle: Handle,
    shard: Rc<Group>,
    room: Rc<MetadataRoom>,
    /// One fileset moves at a time. With it is the time that it was last used.
    transfer: RefCell<Option<(Rc<Transfer>, Instant)>>,
}

impl Departures {
    pub(crate) fn new(handles: &GroupHandles, room: &Rc<MetadataRoom>) -> Self {
        let (handle, shard) = (handles.process.handle.clone(), handles.group.clone());
        Self { handle, shard, room: room.clone(), transfer: RefCell::default() }
    }

    pub(crate) async fn check_room(&self, check: CheckRoom) -> Result<Done, Failure> {
        // Any replica may be asked, and only a leader watches the others by itself.
        self.room.watch_disks().await?;
        self.room.check_for_files(check.files).map(|()| Done {})
    }

    pub(crate) async fn describe(&self, get: GetDeparture) -> Result<Departure, Failure> {
        let view = self.view_after(get.serial.unwrap_or(0)).await?;
        let is_ready = get.serial.is_some() && view.is_fenced(get.fileset)?;
        let arrive = is_ready.then(|| view.departure(get.fileset, self.shard.applied().index));
        let files = view.fileset(get.fileset)?.map_or(0, |it| it.files);
        Ok(Departure { files, arrive: arrive.transpose()? })
    }

    pub(crate) async fn next_part(&self, read: ReadFrozen) -> Result<FrozenPart, Failure> {
        let lost = || Failure::new(Code::Stale, "the transfer of its records must start again");
        let known = self.transfer.borrow().clone().filter(|it| it.0.id == read.transfer);
        let transfer = match known {
            Some((transfer, _)) => transfer,
            None if read.sequence == 0 => self.begin(self.view_after(read.serial).await?, read),
            None => return Err(lost()),
        };
        self.transfer.replace(Some((transfer.clone(), self.handle.now())));
        let (parts, last) = &mut *transfer.parts.lock().await;
        if read.sequence == last.as_ref().map_or(0, |it| it.0 + 1) {
            *last = Some((read.sequence, parts.next().await.ok_or_else(lost)??));
        }
        last.as_ref().filter(|it| it.0 == read.sequence).map(|it| it.1.clone()).ok_or_else(lost)
    }

    /// Drops a transfer that nobody has gone on with.
    pub(crate) fn tidy(&self) {
        self.transfer.borrow_mut().take_if(|(_, used_at)| self.handle.now() - *used_at >= IDLE);
    }

    /// The records, once the replica has taken a step of the work with this serial.
    async fn view_after(&self, serial: u64) -> Result<View, Failure> {
        let last_step = || self.shard.view().and_then(|it| it.last_step());
        let applied = self.shard.wait_until(|| last_step().is_ok_and(|it| it.serial >= serial));
        self.handle.timeout(CATCH_UP, applied).await.ok_or_else(still_starting)?;
        Ok(self.shard.view()?)
    }

    fn begin(&self, view: View, read: ReadFrozen) -> Rc<Transfer> {
        let (mut sender, parts) = mpsc::channel(1);
        let reader = self.handle.spawn(async move {
            let mut send = async |part| {
                drop(future::poll_fn(|cx| sender.poll_ready(cx)).await);
                drop(sender.start_send(part));
            };
            let last = read_parts(&view, read, async |part| send(Ok(part)).await).await;
            send(last).await;
        });
        Rc::new(Transfer { id: read.transfer, _reader: reader, parts: Mutex::new((parts, None)) })
    }
}

/// Hands all parts but the last to `send`, and returns that one.
async fn read_parts(
    view: &View,
    read: ReadFrozen,
    mut send: impl AsyncFnMut(FrozenPart),
) -> Result<FrozenPart, Error> {
    let (mut part, mut bytes) = (FrozenPart::default(), 0);
    for records in view.records_of(read.fileset, read.leaving)? {
        let records = records?;
        bytes += records.iter().map(|it| it.key.len() + it.value.len()).sum::<usize>();
        part.records.extend(records);
        if bytes >= PART_BYTES {
            send(std::mem::take(&mut part)).await;
            bytes = 0;
            future::yield_now().await;
        }
    }
    Ok(FrozenPart { is_last: true, ..part })
}
