//! Bringing up a controller, and the block commands that run on it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use flashweave_keys::Secret;
use flashweave_nvme::fabrics::{Connect, ConnectData, DYNAMIC_CONTROLLER, Property, property};
use flashweave_nvme::identify::{self, cns};
use flashweave_nvme::{
    Command, DatasetRange, Portal, Status, Transport, admin, auth, feature, io, padded,
};
use flashweave_reactor::{Region, Task};
use futures_util::future::join_all;
use zerocopy::{FromBytes, IntoBytes};

use super::link::Purpose;
use super::{Data, Host, Landing, QueuePair};
use crate::chap::{self, Names};
use crate::{Digests, Error};

const ADMIN_DEPTH: u16 = 32;
const IO_DEPTH: u16 = 128;
const MAX_TRANSFER_BYTES: usize = 1 << 20;
const KEEP_ALIVE: Duration = Duration::from_secs(30);
const READY_POLL: Duration = Duration::from_millis(2);

/// Whom to connect to, and as whom.
#[derive(Clone, Debug)]
pub struct Options {
    /// The target's ports, among which the host chooses.
    pub portals: Vec<Portal>,
    /// The subsystem there.
    pub subsystem_nqn: String,
    /// The name that the subsystem's allow-list must hold.
    pub host_nqn: String,
    /// The host's secret. If there is one, both ends must authenticate.
    pub secret: Option<Secret>,
    /// What reservations know the host by. Without one, each controller gets its own.
    pub host_id: Option<[u8; 16]>,
    /// Digests to insist on, over TCP.
    pub digests: Digests,
    /// How long the target may stay silent while it owes an answer.
    pub patience: Duration,
}

/// What a host must know of a namespace to use it.
#[derive(Clone, Copy, Debug)]
pub struct Namespace {
    nsid: u32,
    block_bytes: usize,
    /// Its size.
    pub bytes: u64,
}

/// An enabled controller with one I/O queue. Offsets and lengths are bytes, in whole blocks.
///
/// A call that needs several commands returns only when all of them have ended.
pub struct Controller {
    admin: Rc<QueuePair>,
    io: QueuePair,
    portal: Portal,
    fallback: Option<String>,
    max_transfer_bytes: usize,
    namespaces: RefCell<BTreeMap<u32, Namespace>>,
    excuses: Rc<Cell<u64>>,
    _keep_alive: Task<()>,
}

impl Controller {
    /// Connects, enables the controller, and connects its I/O queue.
    pub async fn connect(host: &Host, options: &Options) -> Result<Self, Error> {
        let connect = async |portal| Self::connect_at(host, options, portal).await;
        let route = host.routes.find(&host.handle, &options.portals, connect).await?;
        Ok(Self { fallback: route.fallback, ..route.connection })
    }

    async fn connect_at(host: &Host, options: &Options, portal: Portal) -> Result<Self, Error> {
        let mut identity = ConnectData {
            host_id: options.host_id.unwrap_or_else(|| host.handle.random_uuid()),
            controller_id: DYNAMIC_CONTROLLER.into(),
            subsystem_nqn: padded(&options.subsystem_nqn, 0),
            host_nqn: padded(&options.host_nqn, 0),
            ..ConnectData::default()
        };
        let purpose =
            Purpose { queue_id: 0, controller_id: 0, depth: ADMIN_DEPTH, excuses: Rc::default() };
        let (admin, controller_id) =
            connect_queue(host, options, portal, &identity, purpose).await?;
        identity.controller_id = controller_id.into();
        let capabilities = enable(host, &admin, options.patience).await?;
        let info = identify::<identify::Controller>(&admin, cns::CONTROLLER, 0).await?;
        let one_queue = Command {
            cdw10: u32::from(feature::NUMBER_OF_QUEUES).into(),
            ..Command::new(admin::SET_FEATURES, 0)
        };
        admin.execute(one_queue, Data::None).await?;

        let depth = (capabilities as u16).clamp(1, IO_DEPTH - 1) + 1;
        let excuses = Rc::<Cell<u64>>::default();
        let purpose = Purpose { queue_id: 1, controller_id, depth, excuses: excuses.clone() };
        let (io, _) = connect_queue(host, options, portal, &identity, purpose).await?;
        let capsule_bytes = info.ioccsz.get() as usize * 16;
        io.set_in_capsule_bytes(if info.icdoff == 0 {
            capsule_bytes.saturating_sub(size_of::<Command>())
        } else {
            0
        });
        // MDTS counts in the smallest page, which CAP gives, and zero means no limit.
        let page_shift = 12 + (capabilities >> 48 & 0xf) as u32;
        let shift = if info.mdts == 0 { u32::MAX } else { page_shift + u32::from(info.mdts) };
        let admin = Rc::new(admin);
        Ok(Self {
            _keep_alive: host.handle.spawn(keep_alive(host.clone(), admin.clone())),
            admin,
            io,
            portal,
            fallback: None,
            excuses,
            max_transfer_bytes: 1 << shift.min(MAX_TRANSFER_BYTES.ilog2()),
            namespaces: RefCell::default(),
        })
    }

    /// Whether both connections still stand.
    pub fn is_alive(&self) -> bool {
        self.admin.is_alive() && self.io.is_alive()
    }

    /// Returns when the target has answered a Keep Alive, however busy its drives are.
    pub async fn ping(&self) -> Result<(), Error> {
        self.admin.execute(Command::new(admin::KEEP_ALIVE, 0), Data::None).await.map(drop)
    }

    /// Asks a native Flashweave target whether it holds a command of ours back on purpose.
    pub async fn is_held_back(&self) -> Result<bool, Error> {
        let get = Command {
            cdw10: u32::from(feature::HELD_BACK).into(),
            ..Command::new(admin::GET_FEATURES, 0)
        };
        Ok(self.admin.execute(get, Data::None).await? & 1 != 0)
    }

    /// Restarts the I/O queue's stall time-out, because the target has given a reason for its
    /// silence.
    pub fn excuse(&self) {
        self.excuses.set(self.excuses.get() + 1);
    }

    /// Where it is connected.
    pub fn portal(&self) -> Portal {
        self.portal
    }

    /// Why the connection is over TCP, if the target offers RDMA and the host would have used it.
    pub fn fallback(&self) -> Option<&str> {
        self.fallback.as_deref()
    }

    /// The admin queue, for commands that have no method here.
    pub fn admin_queue(&self) -> &QueuePair {
        &self.admin
    }

    /// The I/O queue, for commands that have no method here.
    pub fn io_queue(&self) -> &QueuePair {
        &self.io
    }

    /// Identifies a namespace. The answer is remembered.
    pub async fn namespace(&self, nsid: u32) -> Result<Namespace, Error> {
        if let Some(&known) = self.namespaces.borrow().get(&nsid) {
            return Ok(known);
        }
        let info = identify::<identify::Namespace>(&self.admin, cns::NAMESPACE, nsid).await?;
        let format = info.format();
        if info.nsze == 0 {
            return Err(Error::Status(Status::INVALID_NAMESPACE));
        }
        if !(9..=12).contains(&format.block_shift) || format.metadata_bytes != 0 {
            return Err(Error::Unsupported("blocks must have 512 to 4096 bytes, and no metadata"));
        }
        let block_bytes = 1 << format.block_shift;
        let namespace = Namespace {
            nsid,
            block_bytes,
            bytes: info.nsze.get().saturating_mul(block_bytes as u64),
        };
        self.namespaces.borrow_mut().insert(nsid, namespace);
        Ok(namespace)
    }

    /// Fills `buffer`, whose end need not be a block's.
    pub async fn read(
        &self,
        namespace: Namespace,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<(), Error> {
        // RDMA writes whole blocks, so a ragged end is read by itself, and only that is copied.
        let ragged = Some(buffer.len() % namespace.block_bytes).filter(|&len| {
            len > 0
                && self.portal.transport == Transport::Rdma
                && Region::containing(buffer).is_some()
        });
        let (body, end) = buffer.split_at_mut(buffer.len() - ragged.unwrap_or(0));
        let end = ragged.map(|_| (end, offset + body.len() as u64));
        let parts = body
            .chunks_mut(self.max_transfer_bytes)
            .zip((offset..).step_by(self.max_transfer_bytes))
            .chain(end);
        all(parts.map(async |(part, offset)| {
            let len = part.len().next_multiple_of(namespace.block_bytes);
            self.io
                .execute(namespace.command(io::READ, offset, len)?, Data::Receive(part, len))
                .await
        }))
        .await
    }

    /// Fills a range of a device's memory with whole blocks.
    pub async fn deliver(
        &self,
        namespace: Namespace,
        offset: u64,
        to: Landing<'_>,
    ) -> Result<(), Error> {
        all((0..to.len).step_by(self.max_transfer_bytes).map(async |start| {
            let part = to.part(start..to.len.min(start + self.max_transfer_bytes));
            let command = namespace.command(io::READ, offset + start as u64, part.len)?;
            self.io.execute(command, Data::Deliver(part)).await
        }))
        .await
    }

    /// Writes `data`, which is durable only after a [`Controller::flush`] on this controller.
    pub async fn write(
        &self,
        namespace: Namespace,
        offset: u64,
        data: &Bytes,
    ) -> Result<(), Error> {
        self.write_copy(namespace, offset, data, 1).await
    }

    /// Writes `data` as one of `copies` copies, which a target's QoS counts once together. It is
    /// durable only after a [`Controller::flush`] on this controller.
    pub async fn write_copy(
        &self,
        namespace: Namespace,
        offset: u64,
        data: &Bytes,
        copies: u32,
    ) -> Result<(), Error> {
        self.write_with(namespace, offset, data, |command| command.as_one_of(copies)).await
    }

    /// As [`Controller::write_copy`], with Force Unit Access: the data is durable when this returns.
    pub async fn write_copy_through(
        &self,
        namespace: Namespace,
        offset: u64,
        data: &Bytes,
        copies: u32,
    ) -> Result<(), Error> {
        self.write_with(namespace, offset, data, |command| command.as_one_of(copies).with_fua())
            .await
    }

    async fn write_with(
        &self,
        namespace: Namespace,
        offset: u64,
        data: &Bytes,
        mark: impl Fn(Command) -> Command,
    ) -> Result<(), Error> {
        all((0..data.len()).step_by(self.max_transfer_bytes).map(async |start| {
            let part = data.slice(start..data.len().min(start + self.max_transfer_bytes));
            let command = namespace.command(io::WRITE, offset + start as u64, part.len())?;
            self.io.execute(mark(command), Data::Send(part)).await
        }))
        .await
    }

    /// Makes durable every write to the namespace that has completed.
    pub async fn flush(&self, namespace: Namespace) -> Result<(), Error> {
        self.io.execute(Command::new(io::FLUSH, namespace.nsid), Data::None).await.map(drop)
    }

    /// Gives up the contents of these ranges.
    pub async fn deallocate(
        &self,
        namespace: Namespace,
        ranges: &[Range<u64>],
    ) -> Result<(), Error> {
        // A controller may skip what exceeds its limits, and still report success.
        let limits =
            match identify::<identify::Limits>(&self.admin, cns::COMMAND_SET_CONTROLLER, 0).await {
                Err(Error::Status(_)) => Box::default(),
                answer => answer?,
            };
        let blocks =
            |range: &Range<u64>| Ok(namespace.blocks(range.start)?..namespace.blocks(range.end)?);
        let ranges = ranges.iter().map(blocks).collect::<Result<Vec<_>, Error>>()?;
        for entries in batches(&ranges, &limits) {
            let command = Command {
                cdw10: (entries.len() as u32 - 1).into(),
                cdw11: io::DEALLOCATE.into(),
                ..Command::new(io::DATASET_MANAGEMENT, namespace.nsid)
            };
            self.io
                .execute(command, Data::Send(Bytes::copy_from_slice(entries.as_bytes())))
                .await?;
        }
        Ok(())
    }
}

impl Namespace {
    /// A Read, Write or Write Zeroes of these bytes, which must be 1 to 65,536 whole blocks.
    pub fn command(self, opcode: u8, offset: u64, len: usize) -> Result<Command, Error> {
        match self.blocks(len as u64)? {
            count @ 1..=65_536 => {
                Ok(Command::for_blocks(opcode, self.nsid, self.blocks(offset)?, count as u32))
            }
            _ => Err(Error::Unsupported("a command moves 1 to 65,536 blocks")),
        }
    }

    fn blocks(self, bytes: u64) -> Result<u64, Error> {
        let block_bytes = self.block_bytes as u64;
        bytes
            .is_multiple_of(block_bytes)
            .then(|| bytes / block_bytes)
            .ok_or(Error::Unsupported("not a whole number of blocks"))
    }
}

/// Cuts ranges of blocks into the lists of as many Dataset Management commands as the limits need.
fn batches(ranges: &[Range<u64>], limits: &identify::Limits) -> Vec<Vec<DatasetRange>> {
    let or_most = |limit: u64, most: u64| if limit == 0 { most } else { limit };
    let max_ranges = or_most(limits.dmrl.into(), io::MAX_RANGES as u64) as usize;
    let max_blocks = or_most(limits.dmsl.get(), u64::MAX);
    let step = or_most(limits.dmrsl.get().into(), 1 << 31).min(max_blocks);
    let (mut batches, mut room) = (Vec::<Vec<_>>::new(), 0);
    for Range { start, end } in ranges {
        for first in (*start..*end).step_by(step as usize) {
            let blocks = step.min(end - first);
            let entry = DatasetRange {
                blocks: (blocks as u32).into(),
                first_block: first.into(),
                ..Default::default()
            };
            match batches.last_mut().filter(|batch| batch.len() < max_ranges && blocks <= room) {
                Some(batch) => batch.push(entry),
                None => {
                    batches.push(vec![entry]);
                    room = max_blocks;
                }
            }
            room -= blocks;
        }
    }
    batches
}

/// Waits for every command, even after one has failed. The usual single command needs no allocation.
async fn all(
    mut commands: impl Iterator<Item = impl Future<Output = Result<u64, Error>>>,
) -> Result<(), Error> {
    if commands.size_hint().1 == Some(1)
        && let Some(only) = commands.next()
    {
        return only.await.map(drop);
    }
    join_all(commands).await.into_iter().try_for_each(|result| result.map(drop))
}

async fn connect_queue(
    host: &Host,
    options: &Options,
    portal: Portal,
    identity: &ConnectData,
    purpose: Purpose,
) -> Result<(QueuePair, u16), Error> {
    let Purpose { queue_id, depth, .. } = purpose;
    let queue = QueuePair::open(host, portal, options, purpose).await?;
    let keep_alive_ms = if queue_id == 0 { KEEP_ALIVE.as_millis() as u32 } else { 0 };
    let data = Data::Send(Bytes::copy_from_slice(identity.as_bytes()));
    let result = queue.execute(Connect::command(queue_id, depth, keep_alive_ms), data).await?;
    let exchange = async |message: Vec<u8>, answer: &mut [u8]| {
        queue.execute(auth::command(auth::SEND, message.len()), Data::Send(message.into())).await?;
        if let len @ 1.. = answer.len() {
            answer.fill(0);
            queue.execute(auth::command(auth::RECEIVE, len), Data::Receive(answer, len)).await?;
        }
        Ok(())
    };
    let names = Names { host: &options.host_nqn, subsystem: &options.subsystem_nqn };
    match (&options.secret, result & auth::REQUIRED != 0) {
        (Some(secret), true) => chap::prove(&host.handle, secret, names, exchange).await?,
        (None, true) => return Err(Error::Authentication("the target wants a secret")),
        (Some(_), false) => {
            return Err(Error::Authentication("the target asks for no secret, and proves none"));
        }
        (None, false) => {}
    }
    Ok((queue, result as u16))
}

/// Enables the controller, and returns its capabilities.
async fn enable(host: &Host, admin: &QueuePair, patience: Duration) -> Result<u64, Error> {
    let access = |offset, value| admin.execute(Property::command(offset, value), Data::None);
    let capabilities = access(property::CAP, None).await?;
    access(property::CC, Some(property::CC_ENABLE | property::CC_ENTRY_SIZES)).await?;
    let deadline = host.handle.now() + patience;
    while access(property::CSTS, None).await? as u32 & property::CSTS_READY == 0 {
        if host.handle.now() > deadline {
            return Err(Error::Stalled(patience));
        }
        host.handle.sleep(READY_POLL).await;
    }
    Ok(capabilities)
}

async fn identify<T: FromBytes + IntoBytes>(
    admin: &QueuePair,
    cns: u8,
    nsid: u32,
) -> Result<Box<T>, Error> {
    let mut info = Box::new(T::new_zeroed());
    let command = Command { cdw10: u32::from(cns).into(), ..Command::new(admin::IDENTIFY, nsid) };
    admin.execute(command, Data::Receive(info.as_mut_bytes(), identify::BYTES)).await?;
    Ok(info)
}

async fn keep_alive(host: Host, admin: Rc<QueuePair>) {
    while admin.is_alive() {
        host.handle.sleep(KEEP_ALIVE / 3).await;
        // A failure that matters closes the connection, where `is_alive` sees it.
        drop(admin.execute(Command::new(admin::KEEP_ALIVE, 0), Data::None).await);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deallocation_keeps_within_each_limit_and_leaves_nothing_out() {
        let cut = |dmrl, dmrsl: u32, dmsl: u64| {
            let limits = identify::Limits {
                dmrl,
                dmrsl: dmrsl.into(),
                dmsl: dmsl.into(),
                ..Default::default()
            };
            let pairs = |batch: Vec<DatasetRange>| {
                batch.iter().map(|it| (it.first_block.get(), it.blocks.get())).collect()
            };
            batches(&[0..10, 20..20, 30..33], &limits)
                .into_iter()
                .map(pairs)
                .collect::<Vec<Vec<_>>>()
        };
        assert_eq!(cut(0, 0, 0), [[(0, 10), (30, 3)]]);
        assert_eq!(cut(1, 8, 8), [[(0, 8)], [(8, 2)], [(30, 3)]]);
        assert_eq!(cut(3, 4, 9), [[(0, 4), (4, 4)], [(8, 2), (30, 3)]]);
    }
}
