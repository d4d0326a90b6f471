//! A target's ports, as administrators see them.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use flashweave_proto::TargetInfo;
use serde::Serialize;

/// One port of a target: what `nvme connect` needs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Address {
    /// `tcp` or `rdma`.
    pub transport: String,
    /// Its IP address.
    pub host: IpAddr,
    /// Its port.
    pub port: u16,
}

impl Address {
    pub(super) fn all(target: &TargetInfo) -> Vec<Self> {
        let portals = target.portals().into_iter();
        portals
            .map(|it| Self {
                transport: it.transport.name().into(),
                host: it.address.ip(),
                port: it.address.port(),
            })
            .collect()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.transport, SocketAddr::new(self.host, self.port))
    }
}
