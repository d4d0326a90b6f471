//! Where a target is reached, and what its engine can enforce.

use flashweave_nvme::Portal;
use flashweave_nvme::fabrics::{MAX_NQN_BYTES, is_well_formed};

use crate::{Caps, Code, Counters, EngineKind, Failure, TargetInfo};

impl Caps {
    /// SPDK's caps come in these steps.
    pub const SPDK_STEP: Self = Self { iops: 1000, bytes_per_second: 1 << 20 };
    /// Far beyond any drive, and far below where SPDK's arithmetic would overflow.
    pub const HIGHEST: Self = Self { iops: 1_000_000_000, bytes_per_second: 1 << 40 };
}

impl TargetInfo {
    /// Its ports, TCP first.
    pub fn portals(&self) -> Vec<Portal> {
        let tcp = [&self.nvme_address].into_iter().chain(&self.more_tcp_addresses);
        let rdma = self.rdma_addresses.iter().flat_map(|text| text.parse().map(Portal::rdma));
        tcp.flat_map(|text| text.parse().map(Portal::tcp)).chain(rdma).collect()
    }

    /// Refuses caps that its engine cannot keep.
    pub fn check_caps(&self, caps: Caps) -> Result<(), Failure> {
        let in_steps = caps.iops.is_multiple_of(Caps::SPDK_STEP.iops)
            && caps.bytes_per_second.is_multiple_of(Caps::SPDK_STEP.bytes_per_second);
        let why = match self.engine() {
            EngineKind::Spdk if !in_steps => {
                "the spdk engine, whose caps are multiples of 1000 IOPS and of 1MiB/s"
            }
            _ if caps.iops > Caps::HIGHEST.iops
                || caps.bytes_per_second > Caps::HIGHEST.bytes_per_second =>
            {
                "an engine whose caps go up to 1000000000 IOPS and 1TiB/s"
            }
            _ => return Ok(()),
        };
        Err(Failure::new(Code::Invalid, format!("target {} runs {why}", self.name)))
    }

    /// Refuses a host NQN that its engine could not put on an allow-list.
    pub fn check_host(&self, host: &str) -> Result<(), Failure> {
        let why = if !host.starts_with("nqn.")
            || host.len() > MAX_NQN_BYTES
            || host.contains(char::is_control)
        {
            format!(
                "one starts with \"nqn.\" and has at most {MAX_NQN_BYTES} bytes, as in /etc/nvme/hostnqn"
            )
        } else if self.engine() == EngineKind::Spdk && !is_well_formed(host) {
            format!(
                "{} runs the spdk engine, which insists on the form nqn.2026-01.org.example:name",
                self.name
            )
        } else {
            return Ok(());
        };
        Err(Failure::new(Code::Invalid, format!("{host:.240?} is not a host NQN: {why}")))
    }
}

impl std::iter::Sum for Counters {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            reads: a.reads + b.reads,
            read_bytes: a.read_bytes + b.read_bytes,
            writes: a.writes + b.writes,
            written_bytes: a.written_bytes + b.written_bytes,
            errors: a.errors + b.errors,
        })
    }
}
