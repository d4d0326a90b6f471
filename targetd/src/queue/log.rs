//! The Get Log Page command.

use flashweave_nvme::fabrics::{DYNAMIC_CONTROLLER, DiscoveryEntry, DiscoveryHeader};
use flashweave_nvme::{Command, Status, log_page, padded};
use zerocopy::IntoBytes;

use super::{FIRMWARE, MAX_DEPTH, Queue};
use crate::controller::Controller;

const ERROR_ENTRY_BYTES: usize = 64;
const PAGE_BYTES: usize = 512;
/// In the health log's Critical Warning.
const RELIABILITY_DEGRADED: u8 = 1 << 2;

pub(super) fn data_len(command: &Command) -> usize {
    let dwords = (command.cdw11.get() & 0xffff) << 16 | command.cdw10.get() >> 16;
    (dwords as usize + 1) * 4
}

impl Queue {
    pub(super) fn log_page(
        &self,
        controller: &Controller,
        command: &Command,
        data: &mut [u8],
    ) -> Result<(), Status> {
        let page = match (command.cdw10.get() as u8, controller.is_discovery()) {
            (log_page::DISCOVERY, true) => self.discovery_log(controller),
            (log_page::ERROR, false) => vec![0; ERROR_ENTRY_BYTES],
            (log_page::HEALTH, false) => self.health_log(controller),
            (log_page::FIRMWARE_SLOT, false) => firmware_log(),
            _ => return Err(Status::INVALID_LOG_PAGE),
        };
        let offset = u64::from(command.cdw13.get()) << 32 | u64::from(command.cdw12.get());
        let rest =
            page.get(offset as usize..).filter(|_| offset % 4 == 0).ok_or(Status::INVALID_FIELD)?;
        let len = rest.len().min(data.len());
        data[..len].copy_from_slice(&rest[..len]);
        data[len..].fill(0);
        Ok(())
    }

    fn discovery_log(&self, controller: &Controller) -> Vec<u8> {
        let (generation, subsystems) = self.lane.target.discover(&controller.host_nqn);
        let header = DiscoveryHeader {
            generation: generation.into(),
            records: (subsystems.len() as u64).into(),
            ..Default::default()
        };
        let ip = self.address.ip().to_canonical();
        let entry = |nqn: &String| DiscoveryEntry {
            transport_type: DiscoveryEntry::TRANSPORT_TCP,
            address_family: if ip.is_ipv4() {
                DiscoveryEntry::FAMILY_IPV4
            } else {
                DiscoveryEntry::FAMILY_IPV6
            },
            subsystem_type: DiscoveryEntry::NVM_SUBSYSTEM,
            requirements: DiscoveryEntry::PLAIN_WITH_OPTIONAL_FLOW_CONTROL,
            port_id: 1.into(),
            controller_id: DYNAMIC_CONTROLLER.into(),
            admin_queue_size: MAX_DEPTH.into(),
            service_id: padded(&self.address.port().to_string(), b' '),
            subsystem_nqn: padded(nqn, 0),
            address: padded(&ip.to_string(), b' '),
            ..Default::default()
        };
        [header.as_bytes(), subsystems.iter().map(entry).collect::<Vec<_>>().as_bytes()].concat()
    }

    /// It tells of a failed drive. Its counters are not kept, and read as zero.
    fn health_log(&self, controller: &Controller) -> Vec<u8> {
        let target = &self.lane.target;
        let failed = target
            .namespaces(&controller.subsystem_nqn)
            .values()
            .any(|(drive, _)| target.drives[*drive].has_failed());
        let mut page = vec![0; PAGE_BYTES];
        page[0] = if failed { RELIABILITY_DEGRADED } else { 0 };
        page[3] = 100; // Available Spare, in percent.
        page
    }
}

fn firmware_log() -> Vec<u8> {
    let mut page = vec![0; PAGE_BYTES];
    page[0] = 1; // The active slot.
    page[8..16].copy_from_slice(&padded::<8>(FIRMWARE, b' '));
    page
}
