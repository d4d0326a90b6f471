//! What a drive is made of, and whether SPDK can keep data safe on it.
//!
//! Flush on a logical volume does nothing, so a device with a volatile write cache is refused.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE;
use flashweave_nvme::identify::{self, cns};
use flashweave_nvme::log::{self, Health};
use flashweave_nvme::{Command, Completion, admin, feature};
use flashweave_proto::limits::BLOCK_BYTES;
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, major, memfd_create, minor};
use serde::Deserialize;
use serde_json::json;
use zerocopy::{FromBytes, IntoBytes};

use super::process::keep_open_in_child;
use super::rpc::Rpc;
use crate::startup::Fallbacks;
use crate::{DriveConfig, DriveError, Error};

/// In dword 10 of Get Features: the value that a reset brings back.
const SELECT_SAVED: u32 = 2 << 8;
/// In Identify Controller's ONCS.
const HAS_DEALLOCATE: u16 = 1 << 2;
const HAS_SELECT: u16 = 1 << 4;

pub(super) enum Medium {
    /// A block device, a file or memory, which `nvmf_tgt` inherits from us.
    File(Arc<File>),
    /// An NVMe drive that is bound to VFIO, by its address.
    Pci(String),
}

impl Medium {
    pub(super) fn open(config: &DriveConfig, fallbacks: &mut Fallbacks) -> Result<Self, Error> {
        if let Some(address) = &config.pci {
            return Ok(Self::Pci(address.to_string()));
        }
        let file = match config.path {
            Some(_) => config.open_backing(fallbacks)?.file(),
            None => None,
        };
        let admit = || {
            let file = file.map_or_else(|| memory(config).map(Arc::new), Ok)?;
            let metadata = file.metadata()?;
            if metadata.file_type().is_block_device() && !writes_through(metadata.rdev())? {
                return Err(DriveError::WriteCache);
            }
            if metadata.is_file() && config.path.is_some() {
                fallbacks.add(format!(
                    "{} is a file, which SPDK never syncs: it does not survive a power cut",
                    config.name
                ));
            }
            keep_open_in_child(&file)?;
            Ok(Self::File(file))
        };
        admit().map_err(|reason| config.refuse(reason))
    }

    /// Makes it a bdev, and returns that one's name.
    pub(super) async fn attach(&self, rpc: &Rpc, name: &str) -> Result<String, DriveError> {
        let address = match self {
            Self::Pci(address) => address,
            Self::File(file) => {
                let filename = format!("/proc/self/fd/{}", file.as_raw_fd());
                // With `fallocate`, a cluster that is freed is punched out, and so reads as zeros.
                let params = json!({ "name": name, "filename": filename, "block_size": BLOCK_BYTES, "fallocate": true });
                rpc.order("bdev_aio_create", params).await?;
                if can_zero_ranges(file)? {
                    return Ok(name.to_owned());
                }
                // Write Zeroes would fail. A concatenation of one changes no address, and does without it.
                let whole = format!("{name}-whole");
                let params = json!({ "name": whole, "raid_level": "concat", "strip_size_kb": 1024, "base_bdevs": [name] });
                rpc.order("bdev_raid_create", params).await?;
                return Ok(whole);
            }
        };
        let params = json!({ "name": name, "trtype": "pcie", "traddr": address });
        let bdevs: Vec<String> =
            rpc.ask("bdev_nvme_attach_controller", params).await.map_err(|error| {
                io::Error::other(format!(
                    "{error}; is it an NVMe drive, bound to vfio-pci, and not in use?"
                ))
            })?;
        let [bdev] = &bdevs[..] else {
            return Err(io::Error::other(format!(
                "it has {} namespaces, and must have one",
                bdevs.len()
            ))
            .into());
        };
        let nsid = bdev.rsplit_once('n').and_then(|(_, nsid)| nsid.parse().ok()).unwrap_or(1);
        Nvme { rpc, name }.check(nsid).await?;
        Ok(bdev.clone())
    }

    /// The SMART page of a drive that is bound to VFIO.
    pub(super) async fn health(&self, rpc: &Rpc, name: &str) -> io::Result<Option<Health>> {
        if matches!(self, Self::File(_)) {
            return Ok(None);
        }
        let dwords = size_of::<Health>() as u32 / 4;
        let cdw10 = (u32::from(log::HEALTH) | (dwords - 1) << 16).into();
        let command =
            Command { cdw10, ..Command::new(admin::GET_LOG_PAGE, Command::ALL_NAMESPACES) };
        Ok(Some(Nvme { rpc, name }.admin(command).await?.1))
    }

    /// What the drive itself says is wrong with it, if that puts data at risk.
    pub(super) async fn warning(&self, rpc: &Rpc, name: &str) -> io::Result<Option<&'static str>> {
        let Some(health) = self.health(rpc, name).await? else { return Ok(None) };
        let warnings = [
            (Health::READ_ONLY, "it has become read-only"),
            (Health::BACKUP_FAILED, "its protection from power cuts has failed"),
            (Health::RELIABILITY_DEGRADED, "it reports that it is no longer reliable"),
        ];
        Ok(warnings
            .into_iter()
            .find(|(bit, _)| health.critical_warning & bit != 0)
            .map(|(_, words)| words))
    }
}

/// It takes memory only as it is written, and outlasts `nvmf_tgt`.
fn memory(config: &DriveConfig) -> io::Result<File> {
    let file = File::from(memfd_create(config.name.to_string(), MemfdFlags::CLOEXEC)?);
    file.set_len(config.size.map_or(0, |size| size.0))?;
    Ok(file)
}

/// Memory, tmpfs and NFS cannot. It is tried beyond the end, where a device says that it is out of range.
fn can_zero_ranges(file: &File) -> io::Result<bool> {
    let end = (&*file).seek(SeekFrom::End(0))?.next_multiple_of(BLOCK_BYTES as u64);
    let attempt = |mode| fallocate(file, mode | FallocateFlags::KEEP_SIZE, end, BLOCK_BYTES as u64);
    let outcome = attempt(FallocateFlags::ZERO_RANGE);
    _ = attempt(FallocateFlags::PUNCH_HOLE);
    Ok(outcome != Err(rustix::io::Errno::OPNOTSUPP))
}

fn writes_through(device: u64) -> io::Result<bool> {
    // A partition has no queue of its own.
    let read = |queue| {
        std::fs::read_to_string(format!(
            "/sys/dev/block/{}:{}/{queue}/write_cache",
            major(device),
            minor(device)
        ))
    };
    Ok(read("queue").or_else(|_| read("../queue"))?.trim() == "write through")
}

/// A controller that `nvmf_tgt` has attached.
struct Nvme<'a> {
    rpc: &'a Rpc,
    name: &'a str,
}

impl Nvme<'_> {
    async fn check(&self, nsid: u32) -> Result<(), DriveError> {
        let identify = |cns: u8, nsid| Command {
            cdw10: u32::from(cns).into(),
            ..Command::new(admin::IDENTIFY, nsid)
        };
        let (_, controller) =
            self.admin::<identify::Controller>(identify(cns::CONTROLLER, 0)).await?;
        if controller.vwc & 1 != 0 {
            if controller.oncs.get() & HAS_SELECT == 0 {
                return Err(DriveError::WriteCache);
            }
            // A cache that is off now, and would be on after a reset, will not do.
            for select in [0, SELECT_SAVED] {
                let cdw10 = (u32::from(feature::VOLATILE_WRITE_CACHE) | select).into();
                let (enabled, _) = self
                    .admin::<[u8; 4]>(Command { cdw10, ..Command::new(admin::GET_FEATURES, 0) })
                    .await?;
                if enabled & 1 != 0 {
                    return Err(DriveError::WriteCache);
                }
            }
        }
        let (_, namespace) =
            self.admin::<identify::Namespace>(identify(cns::NAMESPACE, nsid)).await?;
        let reads_zeros = namespace.dlfeat & 0b111 == 1;
        if controller.oncs.get() & HAS_DEALLOCATE != 0 && reads_zeros {
            Ok(())
        } else {
            Err(DriveError::KeepsOldData)
        }
    }

    /// Runs an admin command, and returns its result and its data.
    async fn admin<T: FromBytes>(&self, command: Command) -> io::Result<(u64, T)> {
        #[derive(Deserialize)]
        struct Answer {
            cpl: String,
            data: String,
        }
        fn decode<T: FromBytes>(text: &str) -> io::Result<T> {
            let bytes = URL_SAFE.decode(text).map_err(io::Error::other)?;
            T::read_from_bytes(&bytes)
                .map_err(|_| io::Error::other("an admin command's answer has the wrong length"))
        }
        let params = json!({
            "name": self.name,
            "cmd_type": "admin",
            "data_direction": "c2h",
            "cmdbuf": URL_SAFE.encode(Command { flags: 0, ..command }.as_bytes()),
            "data_len": size_of::<T>(),
        });
        let answer: Answer = self.rpc.ask("bdev_nvme_send_cmd", params).await?;
        let outcome = decode::<Completion>(&answer.cpl)?.outcome();
        let result = outcome.map_err(|status| {
            io::Error::other(format!("admin command {:#04x}: {status}", command.opcode))
        })?;
        Ok((result, decode(&answer.data)?))
    }
}
