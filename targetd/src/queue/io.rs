//! The NVM command set. A read or write of mapped allocation units takes no lock and allocates nothing,
//! unless the namespace is reserved, or it is its queue's first in a new lease.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use flashweave_nvme::io::{
    COMPARE, DATASET_MANAGEMENT, DEALLOCATE, FLUSH, FUA, READ, WRITE, WRITE_ZEROES,
};
use flashweave_nvme::{Command, DatasetRange, Status};
use flashweave_proto::limits::{ALLOCATION_UNIT_BYTES, BLOCK_BYTES, MAX_COPIES};
use flashweave_reactor::{DiskOp, DiskRequest};
use zerocopy::FromBytes;

use super::{Fault, Phase, Queue, Request, Step, opcodes, reserve};
use crate::controller::Controller;
use crate::drive::Volume;
use crate::scheduler::{Line, Ticket};

/// A write with FUA of up to this size is taken to be one of many.
const SMALL_WRITE_BYTES: usize = 64 << 10;

impl Queue {
    pub(super) fn io_data_len(&mut self, command: &Command) -> Result<usize, Status> {
        let controller = self.controller.as_ref().ok_or(Status::SEQUENCE_ERROR)?;
        if !opcodes(controller).contains(&command.opcode) {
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
            WRITE | WRITE_ZEROES | DATASET_MANAGEMENT if !controller.standing.permit.may_write => {
                Err(Status::WRITE_PROTECTED)
            }
            DATASET_MANAGEMENT => {
                Ok((usize::from(command.cdw10.get() as u8) + 1) * size_of::<DatasetRange>())
            }
            WRITE_ZEROES => byte_range(volume, first, count).map(|_| 0),
            READ | WRITE | COMPARE => {
                byte_range(volume, first, count).map(|_| count as usize * BLOCK_BYTES)
            }
            _ => Ok(reserve::data_len(command)),
        }
    }

    /// Describes a command to the scheduler, or returns `None` if it is not scheduled. Flushes are
    /// not: those that wait together share one sync, and they hold no buffer.
    pub(crate) fn ticket(&self, request: &Request) -> Option<(&Rc<Line>, Ticket)> {
        let (line, command) = (self.line.as_ref()?, &request.command);
        let (bytes, is_write) = match command.opcode {
            READ | COMPARE => (request.len as u32, false),
            WRITE => (request.len as u32, true),
            WRITE_ZEROES | DATASET_MANAGEMENT => (0, true),
            _ => return None,
        };
        let (drive, volume) = self.namespaces.get(&command.nsid.get())?;
        let claimed = command.copies().min(MAX_COPIES);
        let copies = match &self.leases {
            _ if command.opcode != WRITE || volume.is_block => 1,
            Some(leases) => leases.copies(command.nsid.get(), &bytes_of(request), claimed),
            None => claimed,
        };
        Some((line, Ticket { drive: *drive, bytes, is_write, copies }))
    }

    /// Refuses a change to bytes that are not leased to the host, if it needs a lease.
    fn check_lease(&self, command: &Command, bytes: &Range<u64>) -> Result<(), Status> {
        match self.leases.as_ref().is_none_or(|it| it.claim(command.nsid.get(), bytes)) {
            true => Ok(()),
            false => Err(Status::ACCESS_DENIED),
        }
    }

    pub(super) fn start_io(
        &self,
        controller: &Arc<Controller>,
        tag: u32,
        request: &mut Request,
    ) -> Step {
        let (command, host_id) = (request.command, controller.host_id);
        let (drive, volume) = &self.namespaces[&command.nsid.get()];
        let port = &self.lane.ports[*drive];
        let (first, count) = command.blocks();
        let ranges = match command.opcode {
            _ if port.drive.has_failed() => return Err(Status::INTERNAL_ERROR).into(),
            READ | WRITE => return self.transfer(tag, request),
            COMPARE => return self.compare(host_id, tag, request),
            FLUSH => Ok(Vec::new()),
            WRITE_ZEROES => {
                byte_range(volume, first, count).map(|range| Vec::from_iter(Some(range)))
            }
            // The other attributes are only hints.
            DATASET_MANAGEMENT if command.cdw11.get() & DEALLOCATE == 0 => Ok(Vec::new()),
            DATASET_MANAGEMENT => {
                let ranges =
                    <[DatasetRange]>::ref_from_bytes(request.data()).unwrap_or_default().iter();
                ranges
                    .map(|range| byte_range(volume, range.first_block.get(), range.blocks.get()))
                    .collect()
            }
            _ => return self.start_reservation(controller, tag, request),
        };
        let ranges = ranges.and_then(|ranges| {
            ranges.iter().try_for_each(|range| self.check_lease(&command, range)).map(|()| ranges)
        });
        let flush = command.opcode == FLUSH || command.opcode == WRITE_ZEROES && has_fua(&command);
        let (port, volume) = (port.clone(), volume.clone());
        self.defer(tag, request, async move |_| {
            let _admitted = volume.admit(&host_id, true).await?;
            port.zero(&volume, ranges?).await?;
            if flush {
                port.flush().await?;
            }
            Ok(0)
        })
    }

    /// Starts the next part of a read or write. Neighbouring allocation units need not be neighbours on the drive.
    pub(super) fn transfer(&self, tag: u32, request: &mut Request) -> Step {
        let (drive, volume) = &self.namespaces[&request.command.nsid.get()];
        let port = &self.lane.ports[*drive];
        let writing = request.command.opcode == WRITE;
        while request.moved < request.len {
            // The lease is checked for each part, since it may have ended while the command waited.
            if writing && let Err(status) = self.check_lease(&request.command, &bytes_of(request)) {
                return Err(status).into();
            }
            let offset = request.command.blocks().0 * BLOCK_BYTES as u64 + request.moved as u64;
            let part = request.moved
                ..request.len.min(
                    request.moved
                        + (ALLOCATION_UNIT_BYTES - offset % ALLOCATION_UNIT_BYTES) as usize,
                );
            let place = port.locate(volume, offset);
            // This comes after the pin, so whoever changes the reservation can wait for what it let through.
            if !volume.permits(&self.host_id, writing) {
                place.into_iter().for_each(|(_, pin)| port.unpin(pin));
                return Err(if request.moved == 0 {
                    Status::RESERVATION_CONFLICT
                } else {
                    Status::PREEMPTED
                })
                .into();
            }
            match place {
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
                    let (port, volume) = (port.clone(), volume.clone());
                    let is_small_sync =
                        has_fua(&request.command) && request.len <= SMALL_WRITE_BYTES;
                    let allocation = async move {
                        match is_small_sync {
                            true => port.allocate_filled(&volume, offset).await,
                            false => port.allocate(&volume, offset).await,
                        }
                    };
                    return self.wait(tag, request, Phase::Allocation, allocation);
                }
                None => {
                    request.moved = part.end;
                    request.data()[part].fill(0);
                }
            }
        }
        volume.tally.add(self.lane.number, writing, request.len);
        if writing && (has_fua(&request.command) || volume.is_settling()) {
            let port = port.clone();
            return self.defer(tag, request, async move |_| Ok(port.flush().await.map(|()| 0)?));
        }
        Ok(0).into()
    }

    fn compare(&self, host_id: [u8; 16], tag: u32, request: &mut Request) -> Step {
        let (drive, volume) = &self.namespaces[&request.command.nsid.get()];
        let (lane, drive, volume) = (self.lane.clone(), *drive, volume.clone());
        let offset = request.command.blocks().0 * BLOCK_BYTES as u64;
        self.defer(tag, request, async move |expected| {
            let _admitted = volume.admit(&host_id, false).await?;
            let is_same = lane.ports[drive].holds(&volume, offset, expected).await?;
            volume.tally.add(lane.number, false, expected.len());
            if is_same { Ok(0) } else { Err(Fault::Refused(Status::COMPARE_FAILURE)) }
        })
    }
}

/// The bytes that a read or write moves. One that has failed its checks moves nothing, and may name
/// any block.
fn bytes_of(request: &Request) -> Range<u64> {
    let start = request.command.blocks().0.saturating_mul(BLOCK_BYTES as u64);
    start..start.saturating_add(request.len as u64)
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
