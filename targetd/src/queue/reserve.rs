//! The reservation commands, which only block namespaces have.

use std::sync::Arc;

use flashweave_nvme::reservation::EXTENDED;
use flashweave_nvme::{Command, Status, io};

use super::{Queue, Request, Step, fill};
use crate::controller::Controller;
use crate::reservation;

pub(super) fn data_len(command: &Command) -> usize {
    match command.opcode {
        io::RESERVATION_REPORT => (command.cdw10.get() as usize + 1) * 4,
        io::RESERVATION_RELEASE => 8,
        _ => 16,
    }
}

impl Queue {
    pub(super) fn start_reservation(
        &self,
        controller: &Arc<Controller>,
        tag: u32,
        request: &mut Request,
    ) -> Step {
        let (command, data) = (request.command, &mut *request.data());
        let (drive, volume) = &self.namespaces[&command.nsid.get()];
        if command.opcode == io::RESERVATION_REPORT {
            // The short form has no room for the 128-bit host identifiers of a fabric.
            if command.cdw11.get() & EXTENDED == 0 {
                return Err(Status::HOST_ID_INCONSISTENT).into();
            }
            fill(data, &reservation::report(&volume.reservations()));
            return Ok(0).into();
        }
        let key = |at: usize| data.as_chunks().0.get(at).copied().map_or(0, u64::from_le_bytes);
        let wish = reservation::Request {
            host_id: controller.host_id,
            opcode: command.opcode,
            cdw10: command.cdw10.get(),
            current_key: key(0),
            other_key: key(1),
        };
        let (lane, drive, volume, controller) =
            (self.lane.clone(), *drive, volume.clone(), controller.clone());
        self.defer(tag, request, async move |_| {
            let change =
                |state: &_| reservation::apply(state, wish).map(|it| (it.state, it.notices));
            for (host_id, notice) in
                lane.ports[drive].change_reservations(&volume, change).await??
            {
                let is_theirs = |it: &Controller| {
                    it.subsystem_nqn == controller.subsystem_nqn && it.host_id == *host_id
                };
                lane.target
                    .tell(is_theirs, |journal| journal.add_notice(command.nsid.get(), notice));
            }
            Ok(0)
        })
    }
}
