//! Network addresses.

use std::net::{SocketAddr, ToSocketAddrs};

use serde::{Deserialize, Serialize};

use crate::Invalid;

/// A `host:port`. A host name is looked up once, when the file is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "String")]
pub struct Address(pub SocketAddr);

impl TryFrom<String> for Address {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        let refuse = |why: &str| {
            Invalid(format!("{text:?} is not an address such as \"127.0.0.1:7420\": {why}"))
        };
        let found = text.trim().to_socket_addrs().map_err(|error| refuse(&error.to_string()))?;
        // Every node must choose alike among a name's addresses.
        match found.min() {
            Some(address) if address.port() == 0 => Err(refuse("the port is zero")),
            Some(address) if address.ip().is_unspecified() => {
                Err(refuse("others must be able to connect to it"))
            }
            Some(address) => Ok(Self(address)),
            None => Err(refuse("the host has no address")),
        }
    }
}

impl Address {
    /// Checks that a daemon may listen here. `key` names the setting, for the message.
    pub fn check_listen(self, key: &str, allow_remote: bool) -> Result<(), Invalid> {
        if allow_remote || self.0.ip().is_loopback() {
            return Ok(());
        }
        Err(Invalid(format!(
            "{key} is {}, which is not a loopback address. Connections are not authenticated, so whoever \
             reaches it can read and change all data. To accept that, set allow_remote = true",
            self.0
        )))
    }
}
