//! Bytes that no correct peer sends. Each closes its own connection, and no other.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use flashweave_fabric::Digests;
use flashweave_nvme::fabrics::Connect;
use flashweave_nvme::tcp::{Fatal, kind};
use flashweave_nvme::{Command, Sgl, Status, io};
use zerocopy::IntoBytes;

use crate::support::raw::*;
use crate::support::*;
use crate::target::one_target;

fn with(mut bytes: Vec<u8>, at: usize, byte: u8) -> Vec<u8> {
    bytes[at] = byte;
    bytes
}

/// All that comes back until the peer closes. If `then_close` is not set, it must do so unprompted.
fn answer_to(address: impl std::net::ToSocketAddrs, bytes: &[u8], then_close: bool) -> Vec<u8> {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), Vec::new());
    stream.set_read_timeout(Some(Duration::from_secs(25))).unwrap();
    _ = stream.write_all(bytes);
    if then_close {
        _ = stream.shutdown(Shutdown::Write);
    }
    if let Err(error) = stream.read_to_end(&mut answer) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    answer
}

#[test]
fn a_malformed_pdu_gets_a_termination_request_with_the_right_status() {
    let (_lab, export) = one_target();
    let flush = || pdu(kind::COMMAND, Command::new(io::FLUSH, 1).as_bytes(), &[]);
    let after_setup = |bytes: Vec<u8>| [ic_request(), bytes].concat();
    let cases = [
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), Fatal::InvalidHeaderField),
        (flush(), Fatal::SequenceError),
        (with(ic_request(), 8, 1), Fatal::UnsupportedParameter),
        (with(ic_request(), 10, 32), Fatal::InvalidHeaderField),
        (after_setup(ic_request()), Fatal::SequenceError),
        (after_setup(with(flush(), 2, 71)), Fatal::InvalidHeaderField),
        (after_setup(with(flush(), 4, 8)), Fatal::InvalidHeaderField),
        (after_setup(with(with(flush(), 7, 0xff), 3, 72)), Fatal::DataLimitExceeded),
        (
            after_setup(pdu(kind::H2C_DATA, &with(vec![0; 16], 8, 4), &[0; 4])),
            Fatal::InvalidHeaderField,
        ),
        (after_setup(pdu(kind::R2T, &[0; 16], &[])), Fatal::InvalidHeaderField),
        (
            [with(ic_request(), 11, 1), with(with(flush(), 1, 1), 4, 76), vec![0; 4]].concat(),
            Fatal::HeaderDigestError,
        ),
    ];
    on_host(async move |host| {
        let (bystander, namespace) = export.connect(&host, Digests::BOTH).await.unwrap();
        for (number, (bytes, expected)) in cases.into_iter().enumerate() {
            let answer = answer_to(export.portal.address, &bytes, false);
            let termination = if answer[0] == kind::IC_RESPONSE { &answer[128..] } else { &answer };
            assert_eq!(
                (termination[0], termination[8]),
                (kind::C2H_TERMINATE, expected as u8),
                "case {number}"
            );
            assert_eq!(usize::from(termination[4]), termination.len());
            bystander.flush(namespace).await.unwrap();
        }
    });
}

#[test]
fn random_commands_and_mutated_sessions_do_not_stop_a_target() {
    let (lab, export) = one_target();
    let (pid, mut random) = (lab.pid("t1"), fastrand::Rng::with_seed(1));

    for _ in 0..1500 {
        let mut session = [ic_request(), connect(&export, 0), enable()].concat();
        for _ in 0..20 {
            let mut command = Command::new(
                [0x02, 0x06, 0x08, 0x09, 0x0a, 0x0c, 0x18, 0x7f, random.u8(..)][random.usize(0..9)],
                0,
            );
            command.sgl =
                Sgl { length: (1 << 20).into(), identifier: Sgl::TRANSPORT, ..Sgl::default() };
            for field in [
                &mut command.nsid,
                &mut command.cdw10,
                &mut command.cdw11,
                &mut command.cdw12,
                &mut command.cdw13,
            ] {
                *field = [0, u32::MAX, random.u32(0..16), random.u32(..) >> random.u32(0..32)]
                    [random.usize(0..4)]
                .into();
            }
            session.extend(pdu(kind::COMMAND, command.as_bytes(), &[]));
        }
        for _ in 0..random.u32(0..3) {
            let at = random.usize(0..session.len());
            session[at] = random.u8(..);
        }
        answer_to(export.portal.address, &session, true);
    }
    exercise(&export);
    assert_eq!(lab.node("t1").pid, Some(pid as u32));
}

#[test]
fn a_connect_that_another_overtakes_is_refused() {
    let (_lab, export) = one_target();
    let mut admin = TcpStream::connect(export.portal.address).unwrap();
    admin.write_all(&[ic_request(), connect(&export, 0), enable()].concat()).unwrap();
    let mut answers = [0; 128 + 2 * 24];
    admin.read_exact(&mut answers).unwrap();
    let mut for_io = with(connect(&export, 0), 8 + 42, 1);
    for_io[72 + 16..][..2].copy_from_slice(&answers[128 + 8..][..2]);
    let sgl = Sgl { length: 1024.into(), identifier: Sgl::TRANSPORT, ..Sgl::default() };
    let slow = pdu(kind::COMMAND, Command { sgl, ..Connect::command(1, 32, 0) }.as_bytes(), &[]);

    let mut io = TcpStream::connect(export.portal.address).unwrap();
    io.write_all(&[ic_request(), slow].concat()).unwrap();
    io.read_exact(&mut [0; 128 + 24]).unwrap();
    io.write_all(&[for_io, pdu(kind::H2C_DATA, &with(vec![0; 16], 9, 4), &[0; 1024])].concat())
        .unwrap();
    let mut answers = [0; 48];
    io.read_exact(&mut answers).unwrap();
    let statuses =
        [22, 46].map(|at| Status::from_wire(u16::from_le_bytes([answers[at], answers[at + 1]])));
    assert_eq!(statuses, [Status::SUCCESS, Status::SEQUENCE_ERROR]);
}

#[test]
fn a_host_that_sits_on_the_buffers_gives_way_to_one_that_needs_them() {
    let (lab, export) = one_target();
    lab.reconfigure("t1", "buffer_memory = '1MiB'");
    let sgl = Sgl { length: 1024.into(), identifier: Sgl::TRANSPORT, ..Sgl::default() };
    let mut silent = TcpStream::connect(export.portal.address).unwrap();
    silent
        .write_all(
            &[
                ic_request(),
                pdu(kind::COMMAND, Command { sgl, ..Connect::command(0, 32, 0) }.as_bytes(), &[]),
            ]
            .concat(),
        )
        .unwrap();
    silent.read_exact(&mut [0; 128 + 24]).unwrap();
    exercise(&export);
    assert!(lab.text("lab/t1/log").contains("no answer for 1s"));
}

#[test]
fn a_host_that_sends_no_keep_alive_is_disconnected() {
    let (_lab, export) = one_target();
    let answer =
        answer_to(export.portal.address, &[ic_request(), connect(&export, 500)].concat(), false);
    assert_eq!((answer.len(), answer[128], &answer[150..]), (152, kind::RESPONSE, &[0, 0][..]));
}

#[test]
fn a_malformed_or_oversized_message_closes_its_connection_alone() {
    let lab = Lab::small();
    let client = lab.client();
    client.write("/f", random_bytes(1, 5000)).unwrap();
    let frame = |len: u32, crc: u32, body: &[u8]| {
        [b"FWv1", &len.to_le_bytes(), &crc.to_le_bytes(), body].concat()
    };
    let manage = lab
        .text("lab/t1/targetd.toml")
        .lines()
        .find_map(|line| line.strip_prefix("manage = "))
        .unwrap()
        .replace('"', "");
    for address in [lab.node("fsd1").address, manage] {
        let undecodable = frame(3, crc_fast::crc32_iscsi(&[0xff; 3]), &[0xff; 3]);
        let endless_handshake =
            [&[22, 3, 1, 0x3f, 0xff, 1, 0, 0xff, 0xff][..], &[0; 16000]].concat();
        for bytes in [random_bytes(2, 1000), undecodable, endless_handshake] {
            // At most an alert of TLS.
            assert!(answer_to(&address, &bytes, false).len() <= 7);
        }
    }
    client.write("/g", client.read("/f").unwrap()).unwrap();
}

#[test]
fn a_crowd_that_never_authenticates_is_bounded_and_keeps_nobody_out() {
    const CROWD: usize = 1500;
    let mut limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    limit.current = limit.maximum;
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
    let lab = Lab::start("--targets 1 --meta 1 --drive-size 128MiB");
    let closed = Export::create(&lab, "a", &format!("--size 8MiB --allow-host {}", host_nqn(1)));
    for (node, first_words) in
        [("fsd1", vec![22, 3, 1, 2, 0]), ("t1", [ic_request(), connect(&closed, 0)].concat())]
    {
        let (address, process) = (lab.node(node).address, format!("/proc/{}", lab.pid(node)));
        let descriptors = || std::fs::read_dir(format!("{process}/fd")).unwrap().count();
        let kibibytes = || {
            let status = std::fs::read_to_string(format!("{process}/status")).unwrap();
            status
                .split("RssAnon:")
                .nth(1)
                .unwrap()
                .split_whitespace()
                .next()
                .unwrap()
                .parse::<usize>()
                .unwrap()
        };
        let (idle, lean) = (descriptors(), kibibytes());
        let knock = |_| {
            let mut stream = TcpStream::connect(&address).unwrap();
            _ = stream.write_all(&first_words);
            stream
        };
        let crowd: Vec<_> = (0..CROWD).map(knock).collect();
        let client = lab.client();
        client.write("/f", random_bytes(1, MIB)).unwrap();
        assert!(client.read("/f").unwrap() == random_bytes(1, MIB));
        assert!(descriptors() < idle + 1100 && kibibytes() < lean + (100 << 10), "{node}");
        wait_until("their time is up", || descriptors() < idle + 20);
        drop(crowd);
    }
}
