//! The cluster file.

use std::path::Path;
use std::time::Duration;

use flashweave_config::{Address, Name, Version};
use serde::{Deserialize, Deserializer, de};

use crate::{Error, ErrorKind, Result, Transport};

/// How to reach a cluster: the contents of a `cluster.toml`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(default, rename = "version")]
    _version: Version,
    pub(crate) cluster: Name,
    pub(crate) metadata: Vec<Address>,
    #[serde(default = "default_timeout", deserialize_with = "duration")]
    pub(crate) timeout: Duration,
    #[serde(default)]
    pub(crate) transport: Transport,
    pub(crate) rdma_traffic_class: Option<u8>,
}

impl Config {
    /// The environment variable that names the cluster file.
    pub const ENV: &str = "FLASHWEAVE_CLUSTER";
    const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

    /// Reads a cluster file; or, given a folder, the `cluster.toml` in it.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let path = if path.is_dir() { &path.join("cluster.toml") } else { path };
        let config: Self = flashweave_config::load(path)
            .map_err(|error| Error::new(ErrorKind::InvalidInput, error.to_string()))?;
        if config.metadata.is_empty() {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format!("{}: metadata must list at least one fsd node", path.display()),
            ));
        }
        let timeout = config.timeout;
        Ok(config.with_timeout(timeout))
    }

    /// Reads the cluster file that [`Config::ENV`] names.
    pub fn from_env() -> Result<Self> {
        let path = std::env::var_os(Self::ENV).filter(|path| !path.is_empty());
        Self::load(path.ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidInput,
                format!("{} is not set to a cluster file", Self::ENV),
            )
        })?)
    }

    /// Sets how long a call keeps trying while there is no quorum, or no target with its data. At most a year.
    #[must_use]
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(Self::MAX_TIMEOUT), ..self }
    }

    /// Sets how the targets are reached.
    #[must_use]
    pub fn with_transport(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    /// Sets the traffic class of RDMA connections. On RoCE that is four times the DSCP, plus the ECN bits.
    #[must_use]
    pub fn with_rdma_traffic_class(self, class: u8) -> Self {
        Self { rdma_traffic_class: Some(class), ..self }
    }
}

fn default_timeout() -> Duration {
    Duration::from_secs(15)
}

fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Duration, D::Error> {
    let text = String::deserialize(deserializer)?;
    humantime::parse_duration(text.trim())
        .map_err(|_| de::Error::custom(format!("{text:?} is not a time such as \"15s\"")))
}
