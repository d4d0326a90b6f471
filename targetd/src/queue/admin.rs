//! The admin queue: properties, features and keep-alive.

use std::time::Duration;

use flashweave_nvme::fabrics::{self, Property, property};
use flashweave_nvme::{Command, Status, admin, feature, identify};

use futures_util::future::join_all;

use super::{
    KEEP_ALIVE_STEP_MS, MAX_DEPTH, MAX_EVENT_REQUESTS, Queue, Request, Step, VERSION, log,
};
use crate::controller::Controller;

/// Queue size, contiguous queues, 7.5 s to become ready, and the NVM command set. Pages are 4 KiB.
const CAPABILITIES: u64 = (MAX_DEPTH as u64 - 1) | 1 << 16 | 15 << 24 | 1 << 37;
/// In dword 10 of Set Features.
const SAVE: u32 = 1 << 31;
/// In dword 10 of Get Features: asks for other than the current value.
const SELECT: u32 = 0b111 << 8;

pub(super) fn data_len(command: &Command) -> usize {
    match command.opcode {
        admin::IDENTIFY => identify::BYTES,
        admin::GET_LOG_PAGE => log::data_len(command),
        _ => 0,
    }
}

impl Queue {
    pub(super) fn start_admin(
        &mut self,
        controller: &Controller,
        tag: u32,
        request: &mut Request,
    ) -> Step {
        let command = request.command;
        let result = match command.opcode {
            fabrics::OPCODE => return self.access_property(controller, tag, &command),
            _ if controller.configuration() & property::CC_ENABLE == 0 => {
                Err(Status::SEQUENCE_ERROR)
            }
            admin::IDENTIFY => self.identify(controller, &command, request.data()).map(|()| 0),
            admin::GET_LOG_PAGE => self.log_page(controller, &command, request.data()).map(|()| 0),
            admin::SET_FEATURES => self.set_feature(controller, &command).map(u64::from),
            admin::GET_FEATURES if command.cdw10.get() & SELECT != 0 => Err(Status::INVALID_FIELD),
            admin::GET_FEATURES => {
                self.feature(controller, command.cdw10.get() as u8).map(u64::from)
            }
            admin::KEEP_ALIVE => {
                self.last_heard = self.lane.handle.now();
                Ok(0)
            }
            admin::ASYNC_EVENT_REQUEST if self.event_requests == MAX_EVENT_REQUESTS => {
                Err(Status::ASYNC_EVENT_LIMIT)
            }
            admin::ASYNC_EVENT_REQUEST => {
                self.event_requests += 1;
                return Step::Parked;
            }
            // Abort is best effort, and this result says that the command was not aborted.
            admin::ABORT if !controller.is_discovery() => Ok(1),
            _ => Err(Status::INVALID_OPCODE),
        };
        result.into()
    }

    pub(super) fn set_keep_alive(&mut self, milliseconds: u32) {
        self.keep_alive = Duration::from_millis(
            u64::from(milliseconds).next_multiple_of(KEEP_ALIVE_STEP_MS.into()),
        );
        self.last_heard = self.lane.handle.now();
    }

    fn access_property(&mut self, controller: &Controller, tag: u32, command: &Command) -> Step {
        let access: Property = zerocopy::transmute!(*command);
        let result = match (command.fabrics_type(), access.offset.get(), access.size & 0b111) {
            (Some(fabrics::PROPERTY_GET), property::CAP, 1) => Ok(CAPABILITIES),
            (Some(fabrics::PROPERTY_GET), property::VS, 0) => Ok(VERSION.into()),
            (Some(fabrics::PROPERTY_GET), property::CC, 0) => Ok(controller.configuration().into()),
            (Some(fabrics::PROPERTY_GET), property::CSTS, 0) => Ok(controller.status().into()),
            (Some(fabrics::PROPERTY_SET), property::CC, 0) => {
                return self.configure(controller, tag, access.value.get() as u32);
            }
            (Some(fabrics::PROPERTY_GET | fabrics::PROPERTY_SET), ..) => Err(Status::INVALID_FIELD),
            _ => Err(Status::INVALID_OPCODE),
        };
        result.into()
    }

    /// Writes CC. A shutdown is answered only when the drives' caches have been flushed.
    fn configure(&mut self, controller: &Controller, tag: u32, configuration: u32) -> Step {
        controller.configure(configuration);
        if configuration & property::CC_ENABLE == 0 {
            self.event_requests = 0;
        }
        if configuration & property::CC_SHUTDOWN == 0 || !controller.may_write {
            return Ok(0).into();
        }
        let namespaces = self.lane.target.namespaces(&controller.subsystem_nqn);
        let ports: Vec<_> =
            namespaces.values().map(|(drive, _)| self.lane.ports[*drive].clone()).collect();
        self.defer(tag, async move {
            join_all(ports.iter().map(|port| port.flush())).await.into_iter().collect()
        })
    }

    fn feature(&self, controller: &Controller, id: u8) -> Result<u32, Status> {
        match id {
            feature::KEEP_ALIVE_TIMER => {
                Ok(self.keep_alive.as_millis().try_into().unwrap_or(u32::MAX))
            }
            feature::ASYNC_EVENT_CONFIGURATION => Ok(self.event_configuration),
            _ if controller.is_discovery() => Err(Status::INVALID_FIELD),
            // Both halves count from zero.
            feature::NUMBER_OF_QUEUES => Ok(u32::from(controller.io_queues() - 1) * 0x0001_0001),
            feature::VOLATILE_WRITE_CACHE => Ok(1),
            // No limit on the arbitration burst.
            feature::ARBITRATION => Ok(0b111),
            feature::POWER_MANAGEMENT => Ok(0),
            _ => Err(Status::INVALID_FIELD),
        }
    }

    fn set_feature(&mut self, controller: &Controller, command: &Command) -> Result<u32, Status> {
        let (id, value) = (command.cdw10.get() as u8, command.cdw11.get());
        let current = self.feature(controller, id)?;
        match id {
            _ if command.cdw10.get() & SAVE != 0 => return Err(Status::FEATURE_NOT_SAVEABLE),
            feature::KEEP_ALIVE_TIMER => self.set_keep_alive(value),
            feature::ASYNC_EVENT_CONFIGURATION => self.event_configuration = value,
            feature::NUMBER_OF_QUEUES => {
                let count = |half: u32| (half as u16).checked_add(1).ok_or(Status::INVALID_FIELD);
                controller.set_io_queues(count(value)?.min(count(value >> 16)?))?;
                return self.feature(controller, id);
            }
            _ if value != current => return Err(Status::FEATURE_NOT_CHANGEABLE),
            _ => {}
        }
        Ok(0)
    }
}
