//! The error that crosses the wire.

use std::fmt;

use crate::limits::MAX_NAME_BYTES;
use crate::{Code, Failure};

impl Failure {
    /// A failure with a message of its own.
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code: code.into(), message: message.into(), leader: None, onward: None }
    }
}

impl From<Code> for Failure {
    /// A failure that its code explains, in the words of `strerror`.
    fn from(code: Code) -> Self {
        let message = match code {
            Code::NotFound => "No such file or directory",
            Code::Exists => "File exists",
            Code::NotDirectory => "Not a directory",
            Code::IsDirectory => "Is a directory",
            Code::NotEmpty => "Directory not empty",
            Code::TooLarge => "File too large",
            Code::NotLeader => "it is not the leader",
            Code::LeaseLost => "the lease on a segment has ended",
            Code::SessionExpired => "the client was silent for too long, and its session has ended",
            Code::WouldBlock => "another process has the lock",
            Code::Elsewhere | Code::CrossFileset => {
                "Invalid cross-device link: the names lie in different filesets"
            }
            Code::Moved => "the fileset is being created, moved or removed",
            Code::Delegated => "another client has yet to commit its changes to the directory",
            Code::NoAttribute => "No such attribute",
            Code::CacheClientExpired => {
                "the client was silent for too long, and has lost its locks"
            }
            Code::ReadOnly => "Read-only file system: the cluster file has a read-only key",
            Code::NameTooLong => {
                return Self::new(
                    code,
                    format!("File name too long: a name has at most {MAX_NAME_BYTES} bytes"),
                );
            }
            other => other.as_str_name(),
        };
        Self::new(code, message)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}
