//! The NVM command set. A read or write of mapped clusters takes no lock and allocates nothing.

use std::io;
use std::ops::Range;

use flashweave_nvme::io::{DATASET_MANAGEMENT, DEALLOCATE, FLUSH, FUA, READ, WRITE, WRITE_ZEROES};
use flashweave_nvme::{Command, DatasetRange, Status};
use flashweave_proto::limits::{BLOCK_BYTES, CLUSTER_BYTES};
use flashweave_reactor::{Completion, DiskOp, DiskRequest};
use zerocopy::FromBytes;

use super::{Queue, Request, Step};
use crate::drive::{Pin, Volume};

/// What a waiting command waits for.
pub(super) enum Phase {
    /// The drive moves so many bytes, all within one cluster.
    Transfer(Pin, usize),
    /// The next cluster of a write is being mapped.
    Allocation,
    /// The last thing that the command has to do.
    Last,
}

impl Queue {
    pub(super) fn io_data_len(&mut self, command: &Command) -> Result<usize, Status> {
        let controller = self.controller.as_ref().ok_or(Status::SEQUENCE_ERROR)?;
        if ![READ, WRITE, FLUSH, WRITE_ZEROES, DATASET_MANAGEMENT].contains(&command.opcode) {
            return Err(Status::INVALID_OPCODE);
        }
        if !self.namespaces.contains_key(&command.nsid.get()) {
            // Volumes that earlier commands are using must stay, so this only adds.
            for (nsid, namespace) in self.lane.target.namespaces(&controller.subsystem_nqn) {
                self.namespaces.entry(nsid).or_insert(namespace);
            }
        }
        let (_, volume) =
            self.namespaces.get(&command.nsid.get()).ok_or(Status::INVALID_NAMESPACE)?;
        let (first, count) = command.blocks();
        match command.opcode {
            FLUSH => Ok(0),
            WRITE | WRITE_ZEROES | DATASET_MANAGEMENT if !controller.may_write => {
                Err(Status::WRITE_PROTECTED)
            }
            DATASET_MANAGEMENT => {
                Ok((usize::from(command.cdw10.get() as u8) + 1) * size_of::<DatasetRange>())
            }
            WRITE_ZEROES => byte_range(volume, first, count).map(|_| 0),
            _ => byte_range(volume, first, count).map(|_| count as usize * BLOCK_BYTES),
        }
    }

    pub(super) fn start_io(&mut self, tag: u32, request: &mut Request) -> Step {
        let command = request.command;
        let (drive, volume) = &self.namespaces[&command.nsid.get()];
        let port = &self.lane.ports[*drive];
        let (ranges, flush) = match command.opcode {
            _ if port.drive.has_failed() => return Err(Status::INTERNAL_ERROR).into(),
            READ | WRITE => return self.transfer(tag, request),
            FLUSH => (Ok(Vec::new()), true),
            WRITE_ZEROES => (
                byte_range(volume, command.blocks().0, command.blocks().1)
                    .map(|range| Vec::from_iter(Some(range))),
                has_fua(&command),
            ),
            // The other attributes are only hints.
            DATASET_MANAGEMENT if command.cdw11.get() & DEALLOCATE == 0 => return Ok(0).into(),
            DATASET_MANAGEMENT => {
                let ranges =
                    <[DatasetRange]>::ref_from_bytes(request.data()).unwrap_or_default().iter();
                (
                    ranges
                        .map(|range| {
                            byte_range(volume, range.first_block.get(), range.blocks.get())
                        })
                        .collect(),
                    false,
                )
            }
            _ => return Err(Status::INVALID_OPCODE).into(),
        };
        let (port, volume) = (port.clone(), volume.clone());
        match ranges {
            Err(status) => Err(status).into(),
            Ok(ranges) => self.defer(tag, async move {
                port.zero(&volume, ranges).await?;
                if flush { port.flush().await } else { Ok(()) }
            }),
        }
    }

    /// Goes on with a command whose completion has come.
    pub(crate) fn resume(&mut self, request: &mut Request, completion: Completion) -> Step {
        request.buffer = request.buffer.take().or(completion.buffer);
        let finished = match std::mem::replace(&mut request.phase, Phase::Last) {
            Phase::Transfer(pin, len) => {
                self.lane.ports[self.namespaces[&request.command.nsid.get()].0].unpin(pin);
                request.moved += len;
                false
            }
            Phase::Allocation => false,
            Phase::Last => true,
        };
        match completion.result {
            Err(error) => Err(status_for(&request.command, &error)).into(),
            Ok(()) if finished => Ok(0).into(),
            Ok(()) => self.transfer(completion.tag, request),
        }
    }

    /// Starts the next part of a read or write. Neighbouring clusters need not be neighbours on the drive.
    fn transfer(&self, tag: u32, request: &mut Request) -> Step {
        let (drive, volume) = &self.namespaces[&request.command.nsid.get()];
        let port = &self.lane.ports[*drive];
        let writing = request.command.opcode == WRITE;
        while request.moved < request.len {
            let offset = request.command.blocks().0 * BLOCK_BYTES as u64 + request.moved as u64;
            let part = request.moved
                ..request
                    .len
                    .min(request.moved + (CLUSTER_BYTES - offset % CLUSTER_BYTES) as usize);
            match port.locate(volume, offset) {
                Some((offset, pin)) => {
                    request.phase = Phase::Transfer(pin, part.len());
                    let buffer = request.buffer.take().expect("a command with data has a buffer");
                    let op = if writing {
                        DiskOp::Write(buffer, part)
                    } else {
                        DiskOp::Read(buffer, part)
                    };
                    port.disk.submit(DiskRequest { tag, offset, op }, &self.done);
                    return Step::Waiting;
                }
                None if writing => {
                    request.phase = Phase::Allocation;
                    let (port, volume) = (port.clone(), volume.clone());
                    return self.defer(tag, async move { port.allocate(&volume, offset).await });
                }
                None => {
                    request.moved = part.end;
                    request.data()[part].fill(0);
                }
            }
        }
        if writing && (has_fua(&request.command) || volume.is_settling()) {
            let port = port.clone();
            return self.defer(tag, async move { port.flush().await });
        }
        Ok(0).into()
    }

    /// Runs slow work as a task of its own, which ends in a completion like a drive's.
    pub(super) fn defer(
        &self,
        tag: u32,
        work: impl Future<Output = io::Result<()>> + 'static,
    ) -> Step {
        let done = self.done.clone();
        self.lane
            .handle
            .detach(async move { done.push(Completion { tag, result: work.await, buffer: None }) });
        Step::Waiting
    }
}

fn has_fua(command: &Command) -> bool {
    command.cdw12.get() & FUA != 0
}

fn byte_range(volume: &Volume, first_block: u64, blocks: u32) -> Result<Range<u64>, Status> {
    let block_bytes = BLOCK_BYTES as u64;
    match first_block.checked_add(blocks.into()) {
        Some(end) if end <= volume.bytes() / block_bytes => {
            Ok(first_block * block_bytes..end * block_bytes)
        }
        _ => Err(Status::LBA_OUT_OF_RANGE),
    }
}

#[cold]
fn status_for(command: &Command, error: &io::Error) -> Status {
    tracing::warn!("command {:#04x} on namespace {} failed: {error}", command.opcode, command.nsid);
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Status::CAPACITY_EXCEEDED,
        _ if command.opcode == READ => Status::UNRECOVERED_READ_ERROR,
        _ => Status::WRITE_FAULT,
    }
}
