//! NVMe/TCP by hand, for what our host would never do.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use flashweave_nvme::fabrics::{
    Connect, ConnectData, DISCOVERY_NQN, DYNAMIC_CONTROLLER, Property, property,
};
use flashweave_nvme::tcp::{flag, kind};
use flashweave_nvme::{Command, Completion, Portal, Sgl, Status, admin, log, padded};
use zerocopy::{FromBytes, IntoBytes};

use super::{Export, command, host_nqn, subsystems_in};

pub(crate) fn pdu(kind: u8, header: &[u8], data: &[u8]) -> Vec<u8> {
    let header_len = 8 + header.len() as u8;
    let start = [kind, 0, header_len, if data.is_empty() { 0 } else { header_len }];
    [&start, &(u32::from(header_len) + data.len() as u32).to_le_bytes(), header, data].concat()
}

pub(crate) fn ic_request() -> Vec<u8> {
    pdu(kind::IC_REQUEST, &[0; 120], &[])
}

pub(crate) fn enable() -> Vec<u8> {
    pdu(kind::COMMAND, set_cc(property::CC_ENABLE | property::CC_ENTRY_SIZES).as_bytes(), &[])
}

pub(crate) fn set_cc(value: u32) -> Command {
    Property::command(property::CC, Some(value))
}

pub(crate) fn connect(export: &Export, keep_alive_ms: u32) -> Vec<u8> {
    connect_queue(export, &host_nqn(1), 0, DYNAMIC_CONTROLLER, keep_alive_ms)
}

/// What discovery tells a host that gives this name, and proves nothing.
pub(crate) fn discover(portal: Portal, host: &str) -> Result<Vec<(Portal, String)>, Status> {
    let export = Export::new(portal, DISCOVERY_NQN);
    let mut queue = Queue::open(&export, connect_queue(&export, host, 0, DYNAMIC_CONTROLLER, 0));
    queue.stream.write_all(&enable()).unwrap();
    queue.response().outcome()?;
    queue
        .run(command(admin::GET_LOG_PAGE, 0, u32::from(log::DISCOVERY) | 2047 << 16, 0), 8192)
        .outcome()?;
    Ok(subsystems_in(&queue.data))
}

fn connect_queue(
    export: &Export,
    host: &str,
    queue_id: u16,
    controller_id: u16,
    keep_alive_ms: u32,
) -> Vec<u8> {
    let data = ConnectData {
        controller_id: controller_id.into(),
        subsystem_nqn: padded(&export.nqn, 0),
        host_nqn: padded(host, 0),
        ..Default::default()
    };
    let connect = Connect {
        attributes: 0,
        ..zerocopy::transmute!(Connect::command(queue_id, 32, keep_alive_ms))
    };
    pdu(
        kind::COMMAND,
        Connect { sgl: Sgl::in_capsule(1024), ..connect }.as_bytes(),
        data.as_bytes(),
    )
}

/// One queue, with flow control.
pub(crate) struct Queue {
    stream: TcpStream,
    pub(crate) controller_id: u16,
    /// What the last command brought.
    pub(crate) data: Vec<u8>,
}

impl Queue {
    /// The admin queue of a controller that is enabled.
    pub(crate) fn admin(export: &Export, keep_alive_ms: u32) -> Self {
        let mut queue = Self::open(export, connect(export, keep_alive_ms));
        queue.stream.write_all(&enable()).unwrap();
        queue.response().outcome().unwrap();
        queue
    }

    pub(crate) fn io(&self, export: &Export) -> Self {
        Self::open(export, connect_queue(export, &host_nqn(1), 1, self.controller_id, 0))
    }

    fn open(export: &Export, connect: Vec<u8>) -> Self {
        let stream = TcpStream::connect(export.portal.address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let mut queue = Self { stream, controller_id: 0, data: Vec::new() };
        queue.stream.write_all(&ic_request()).unwrap();
        assert_eq!(queue.next_pdu().unwrap()[0], kind::IC_RESPONSE);
        queue.stream.write_all(&connect).unwrap();
        Self { controller_id: queue.response().outcome().unwrap() as u16, ..queue }
    }

    /// Sends a command that moves `len` bytes, none of them in its capsule.
    pub(crate) fn send(&mut self, cid: u16, command: Command, len: usize) {
        let sgl = Sgl { length: (len as u32).into(), identifier: Sgl::TRANSPORT, ..Sgl::default() };
        self.stream
            .write_all(&pdu(
                kind::COMMAND,
                Command { cid: cid.into(), sgl, ..command }.as_bytes(),
                &[],
            ))
            .unwrap();
    }

    pub(crate) fn run(&mut self, command: Command, len: usize) -> Completion {
        self.send(999, command, len);
        let response = self.response();
        assert_eq!(response.cid, 999);
        response
    }

    pub(crate) fn response(&mut self) -> Completion {
        self.data.clear();
        loop {
            let pdu = self.next_pdu().expect("the connection was closed");
            match pdu[0] {
                kind::RESPONSE => return Completion::read_from_bytes(&pdu[8..]).unwrap(),
                // SPDK does this in spite of flow control.
                kind::C2H_DATA if pdu[1] & flag::SUCCESS != 0 => {
                    self.data.extend(&pdu[pdu[3].into()..]);
                    return Completion { cid: [pdu[8], pdu[9]].into(), ..Completion::default() };
                }
                kind::C2H_DATA => self.data.extend(&pdu[pdu[3].into()..]),
                other => panic!("a PDU of type {other}"),
            }
        }
    }

    /// `None` if the target has closed the connection.
    pub(crate) fn next_pdu(&mut self) -> Option<Vec<u8>> {
        let mut pdu = vec![0; 8];
        if let Err(error) = self.stream.read_exact(&mut pdu) {
            assert_ne!(error.kind(), std::io::ErrorKind::WouldBlock, "nothing came");
            return None;
        }
        pdu.resize(u32::from_le_bytes(pdu[4..].try_into().unwrap()) as usize, 0);
        self.stream.read_exact(&mut pdu[8..]).unwrap();
        Some(pdu)
    }
}
