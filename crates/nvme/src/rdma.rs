//! The private data that the RDMA transport's two ends exchange as they connect.

use zerocopy::FromBytes;
use zerocopy::little_endian::U16;

use crate::wire_struct;

wire_struct! {
    /// RDMA_CM_REQUEST Private Data Format.
    pub struct Request: 32 {
        pub record_format: U16,
        pub queue_id: U16,
        /// The responses that the host can receive.
        pub receive_queue_size: U16,
        /// One less than the capsules that it will send.
        pub send_queue_size: U16,
        pub controller_id: U16,
        pub reserved: [u8; 22],
    }
}

wire_struct! {
    /// RDMA_CM_ACCEPT Private Data Format.
    pub struct Accept: 32 {
        pub record_format: U16,
        /// The capsules that the controller can receive.
        pub receive_queue_size: U16,
        pub reserved: [u8; 28],
    }
}

/// RDMA Transport Errors: why a request is rejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Rejection {
    InvalidLength = 1,
    InvalidRecordFormat = 2,
    InvalidSendQueueSize = 4,
    InvalidReceiveQueueSize = 5,
    InvalidReadDepth = 7,
}

impl Rejection {
    /// RDMA_CM_REJECT Private Data Format.
    pub fn private_data(self) -> [u8; 4] {
        [0, 0, self as u8, 0]
    }
}

impl Request {
    /// Reads a request for a queue of at most `max_depth` entries.
    pub fn parse(private_data: &[u8], max_depth: u16) -> Result<Self, Rejection> {
        let (request, _) =
            Self::read_from_prefix(private_data).map_err(|_| Rejection::InvalidLength)?;
        if request.record_format != 0 {
            Err(Rejection::InvalidRecordFormat)
        } else if !(1..max_depth).contains(&request.send_queue_size.get()) {
            Err(Rejection::InvalidSendQueueSize)
        } else if request.receive_queue_size == 0 {
            Err(Rejection::InvalidReceiveQueueSize)
        } else {
            Ok(request)
        }
    }
}
