//! Where a subsystem is reached.

use std::fmt;
use std::net::SocketAddr;

/// What carries capsules and data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Transport {
    Tcp,
    /// InfiniBand or RoCE.
    Rdma,
}

impl Transport {
    /// Its Transport Type, in log pages.
    pub fn code(self) -> u8 {
        match self {
            Self::Tcp => 3,
            Self::Rdma => 1,
        }
    }

    /// As `nvme connect` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Rdma => "rdma",
        }
    }
}

/// One port of a target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Portal {
    pub transport: Transport,
    pub address: SocketAddr,
}

impl Portal {
    pub fn tcp(address: SocketAddr) -> Self {
        Self { transport: Transport::Tcp, address }
    }

    pub fn rdma(address: SocketAddr) -> Self {
        Self { transport: Transport::Rdma, address }
    }
}

impl fmt::Display for Portal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.transport.name(), self.address)
    }
}
