//! Against NVMe code that we did not write: Linux's host and target, in a guest, and SPDK's.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use flashweave_nvme::Portal;
use serde_json::json;

use crate::support::*;

/// Asks a process to end, when the test does.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        if self.0.try_wait().unwrap().is_none() {
            rustix::process::kill_process(
                rustix::process::Pid::from_child(&self.0),
                rustix::process::Signal::TERM,
            )
            .unwrap();
            self.0.wait().unwrap();
        }
    }
}

/// It is below the ports of labs and of outgoing connections, which could take it before it is used.
pub(crate) fn free_address() -> SocketAddr {
    let mut ports = std::iter::repeat_with(|| fastrand::u16(5000..10_000));
    ports
        .find_map(|port| TcpListener::bind(("127.0.0.1", port)).ok())
        .unwrap()
        .local_addr()
        .unwrap()
}

#[test]
fn linux_discovers_connects_and_verifies_ext4_with_and_without_digests() {
    let lab = Lab::start("--targets 1 --meta 1 --drive-size 512MiB");
    lab.reconfigure("t1", "reactors = 2");
    let export = Export::create(&lab, "disk", "--size 256MiB --allow-any-host");
    let port = export.portal.address.port().to_string();
    let Some(guest) = Guest::new(&lab, &["--to-host", &port], "host.sh") else { return };
    assert_eq!(
        guest.succeeds(&["tcp", "10.0.2.100", &port, &export.nqn]).matches("verified").count(),
        2
    );
    assert!(
        !lab.text("lab/t1/log").contains("closed a connection"),
        "the target found no fault with Linux"
    );
}

#[test]
fn our_host_works_against_nvmet() {
    let (lab, export) =
        (Lab::empty(), Export::new(Portal::tcp(free_address()), "nqn.2026-01.org.example:nvmet"));
    let Some(mut guest) = Guest::new(
        &lab,
        &["--from-host", &format!("{}:4420", export.portal.address.port())],
        "nvmet.sh",
    ) else {
        return;
    };
    let mut running =
        Running(guest.command.args(["tcp", "10.0.2.15", &export.nqn]).spawn().unwrap());
    wait_until("nvmet listens", || {
        lab.path("ready").exists() || running.0.try_wait().unwrap().is_some()
    });
    exercise(&export);
    lab.write("done", "");
    assert!(running.0.wait().unwrap().success());
}

#[test]
fn spdks_host_works_against_our_target() {
    if !is_on_path("spdk_nvme_perf") {
        return skip("spdk_nvme_perf is not on PATH");
    }
    let (_lab, export) = crate::target::one_target();
    let address =
        format!("trtype:tcp adrfam:IPv4 traddr:127.0.0.1 trsvcid:{}", export.portal.address.port());
    let identify = ["--no-huge", "-d", "256", "-r", &format!("{address} subnqn:{}", export.nqn)];
    let identified = succeeds(Command::new("spdk_nvme_identify").args(identify));
    for line in [
        "Model Number: Flashweave",
        "Compare Command: Supported",
        "Reservation: Supported",
        "Size (in LBAs): 16384",
    ] {
        assert!(
            identified.split_whitespace().collect::<Vec<_>>().join(" ").contains(line),
            "no {line:?} in {identified}"
        );
    }
    for (size, digests) in [("4096", &[][..]), ("262144", &["-H", "-I"])] {
        let work = [
            "--no-huge",
            "-s",
            "256",
            "-w",
            "randrw",
            "-M",
            "50",
            "-q",
            "32",
            "-t",
            "1",
            "-o",
            size,
            "-r",
            &address,
        ];
        assert!(
            succeeds(Command::new("spdk_nvme_perf").args(work).args(digests)).contains("Total"),
            "it found the namespace by discovery"
        );
    }
}

#[test]
fn our_host_works_against_spdks_target() {
    if !has_spdk() {
        return;
    }
    let (folder, export) = (
        tempfile::tempdir().unwrap(),
        Export::new(Portal::tcp(free_address()), "nqn.2016-06.io.spdk:peer"),
    );
    let call = |method, params| json!({ "method": method, "params": params });
    let address = json!({ "trtype": "tcp", "adrfam": "ipv4", "traddr": "127.0.0.1", "trsvcid": export.portal.address.port().to_string() });
    let bdev = [call(
        "bdev_malloc_create",
        json!({ "name": "d", "block_size": 512, "num_blocks": 131_072 }),
    )];
    let nvmf = [
        call("nvmf_create_transport", json!({ "trtype": "tcp" })),
        call("nvmf_create_subsystem", json!({ "nqn": export.nqn, "allow_any_host": true })),
        call(
            "nvmf_subsystem_add_ns",
            json!({ "nqn": export.nqn, "namespace": { "bdev_name": "d" } }),
        ),
        call(
            "nvmf_subsystem_add_listener",
            json!({ "nqn": export.nqn, "listen_address": address }),
        ),
    ];
    let config = json!({ "subsystems": [{ "subsystem": "bdev", "config": bdev }, { "subsystem": "nvmf", "config": nvmf }] });
    std::fs::write(folder.path().join("spdk.json"), config.to_string()).unwrap();
    let options = [
        "--no-huge",
        "-s",
        "1024",
        "--no-pci",
        "--disable-cpumask-locks",
        "-r",
        "./spdk.sock",
        "-c",
        "spdk.json",
    ];
    let _spdk = Running(
        Command::new("nvmf_tgt")
            .args(options)
            .current_dir(folder.path())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    );
    wait_until("SPDK listens", || TcpStream::connect(export.portal.address).is_ok());
    let own = export.clone();
    on_host(async move |host| {
        while own
            .connect(&host, Default::default())
            .await
            .is_err_and(|error| matches!(error, flashweave_fabric::Error::Status(_)))
        {}
    });
    exercise(&export);
}
