//! The Identify command.

use flashweave_nvme::identify::{self, Descriptor, cns};
use flashweave_nvme::{Command, Completion, Status, padded};
use flashweave_proto::limits::{BLOCK_BYTES, CLUSTER_BYTES, MAX_NSID};
use zerocopy::IntoBytes;

use super::{
    FIRMWARE, IN_CAPSULE_BYTES, KEEP_ALIVE_STEP_MS, MAX_DEPTH, MAX_EVENT_REQUESTS,
    MAX_TRANSFER_BYTES, Queue, VERSION,
};
use crate::controller::Controller;
use crate::drive::Volume;

const BLOCKS_PER_CLUSTER: u64 = CLUSTER_BYTES / BLOCK_BYTES as u64;

impl Queue {
    pub(super) fn identify(
        &self,
        controller: &Controller,
        command: &Command,
        data: &mut [u8],
    ) -> Result<(), Status> {
        let nsid = command.nsid.get();
        let namespaces = self.lane.target.namespaces(&controller.subsystem_nqn);
        let volume = || match nsid {
            1..=MAX_NSID => Ok(namespaces.get(&nsid).map(|(_, volume)| volume)),
            _ => Err(Status::INVALID_NAMESPACE),
        };
        let answer = match command.cdw10.get() as u8 {
            cns::CONTROLLER => describe_controller(controller).as_bytes().to_vec(),
            _ if controller.is_discovery() => return Err(Status::INVALID_FIELD),
            // An identifier that is valid but not in use is answered with zeros.
            cns::NAMESPACE => volume()?.map_or_else(Vec::new, |volume| {
                describe_namespace(controller, volume).as_bytes().to_vec()
            }),
            cns::ACTIVE_NAMESPACES if nsid >= Command::ALL_NAMESPACES - 1 => {
                return Err(Status::INVALID_NAMESPACE);
            }
            cns::ACTIVE_NAMESPACES => {
                namespaces.range(nsid + 1..).flat_map(|(nsid, _)| nsid.to_le_bytes()).collect()
            }
            cns::NAMESPACE_DESCRIPTORS => {
                let identifier = uuid(volume()?.ok_or(Status::INVALID_FIELD)?);
                [Descriptor::NGUID, Descriptor::UUID]
                    .map(|kind| Descriptor { kind, length: 16, identifier, reserved: [0; 2] })
                    .as_bytes()
                    .to_vec()
            }
            _ => return Err(Status::INVALID_FIELD),
        };
        data.fill(0);
        data[..answer.len()].copy_from_slice(&answer);
        Ok(())
    }
}

fn uuid(volume: &Volume) -> [u8; 16] {
    volume.spec.uuid.as_slice().try_into().unwrap_or_default()
}

fn describe_controller(controller: &Controller) -> identify::Controller {
    let serial = crc_fast::crc64_nvme(controller.subsystem_nqn.as_bytes());
    let common = identify::Controller {
        sn: padded(&format!("{serial:016X}"), b' '),
        mn: padded("Flashweave", b' '),
        fr: padded(FIRMWARE, b' '),
        mdts: (MAX_TRANSFER_BYTES / 4096).ilog2() as u8,
        cntlid: controller.id.into(),
        ver: VERSION.into(),
        cntrltype: 2, // Discovery.
        aerl: MAX_EVENT_REQUESTS - 1,
        lpa: 1 << 2, // Log pages take an offset.
        kas: ((KEEP_ALIVE_STEP_MS / 100) as u16).into(),
        maxcmd: MAX_DEPTH.into(),
        sgls: (1 | 1 << 18 | 1 << 20 | 1 << 21).into(), // Longer than the data; with offsets; of the transport.
        subnqn: padded(&controller.subsystem_nqn, 0),
        ..Default::default()
    };
    if controller.is_discovery() {
        return common;
    }
    identify::Controller {
        cntrltype: 1,     // I/O.
        cmic: 1 << 1,     // The subsystem may have other controllers.
        ctratt: 1.into(), // Host identifiers have 128 bits.
        frmw: 1 | 1 << 1, // One slot, read-only.
        sqes: 0x66,
        cqes: 0x44,
        nn: MAX_NSID.into(),
        oncs: (1 << 2 | 1 << 3).into(), // Dataset Management and Write Zeroes.
        vwc: 1 | 0b10 << 1,             // There is a cache, and Flush names one namespace.
        ioccsz: (((size_of::<Command>() + IN_CAPSULE_BYTES) / 16) as u32).into(),
        iorcsz: ((size_of::<Completion>() / 16) as u32).into(),
        msdbd: 1,
        ..common
    }
}

fn describe_namespace(controller: &Controller, volume: &Volume) -> identify::Namespace {
    let blocks = (volume.spec.clusters * BLOCKS_PER_CLUSTER).into();
    let mut namespace = identify::Namespace {
        nsze: blocks,
        ncap: blocks,
        nuse: (volume.mapped_clusters() * BLOCKS_PER_CLUSTER).into(),
        nsfeat: 1,          // Thin.
        nmic: 1,            // Shared among controllers.
        dlfeat: 1 | 1 << 3, // Deallocated blocks read as zeros, and Write Zeroes deallocates.
        nsattr: u8::from(!controller.may_write),
        nguid: uuid(volume),
        ..Default::default()
    };
    namespace.lbaf[0].block_shift = BLOCK_BYTES.ilog2() as u8;
    namespace
}
