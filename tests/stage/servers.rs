//! SeaweedFS; a gate in front of it; and a server that says whatever a test wants.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use crate::support::*;

const ACCESS_KEY: &str = "tester";
const SECRET_KEY: &str = "only-for-this-test";

/// Has a command reach this server and no other, with none of the caller's settings or proxies.
pub(super) fn aim(mut command: Command, lab: &Lab, server: SocketAddr) -> Command {
    let is_foreign = |name: &str| {
        name.starts_with("AWS_")
            || name.starts_with("RCLONE_")
            || name.to_lowercase().ends_with("_proxy")
    };
    for (name, _) in std::env::vars_os().filter(|(name, _)| is_foreign(&name.to_string_lossy())) {
        command.env_remove(name);
    }
    command.env("HOME", lab.path("")).env("AWS_ENDPOINT_URL", format!("http://{server}"));
    command.env("AWS_ACCESS_KEY_ID", ACCESS_KEY).env("AWS_SECRET_ACCESS_KEY", SECRET_KEY);
    command
}

/// A real server with the bucket `data`, on a loopback address of its own.
pub(super) struct Seaweed<'a> {
    lab: &'a Lab,
    pub(super) address: SocketAddr,
    process: Option<Running>,
}

impl<'a> Seaweed<'a> {
    /// Says that the test was skipped if it is not installed.
    pub(super) fn start(lab: &'a Lab) -> Option<Self> {
        has_programs(&["weed", "rclone"]).then_some(())?;
        let identity = serde_json::json!({"identities": [{
            "name": "tester",
            "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
            "actions": ["Admin", "Read", "Write", "List", "Tagging"],
        }]});
        lab.write("weed/s3.json", identity.to_string());
        let ip = Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255));
        // It also takes the next three, those 10,000 above, and Unix sockets that are named after them.
        let address = SocketAddr::from((ip, fastrand::u16(5000..5600) * 4));
        let mut server = Self { lab, address, process: None };
        server.restart();
        Some(server)
    }

    pub(super) fn kill(&mut self) {
        self.process = None;
    }

    /// Returns when it stores objects.
    pub(super) fn restart(&mut self) {
        let (ip, port) = (self.address.ip(), self.address.port());
        let options = format!(
            "server -dir=. -ip={ip} -ip.bind={ip} -s3 -s3.config=s3.json -s3.port={port} -s3.port.iceberg=0 \
             -filer.port={} -volume.port={} -master.port={} -master.peers=none -master.telemetry=false \
             -master.volumeSizeLimitMB=1024 -volume.max=40 -volume.minFreeSpace=0",
            port + 1,
            port + 2,
            port + 3
        );
        let mut command = aim(Command::new("weed"), self.lab, self.address);
        command.env_remove("AWS_ACCESS_KEY_ID").env_remove("AWS_SECRET_ACCESS_KEY");
        command.args(options.split_whitespace()).current_dir(self.lab.path("weed"));
        let log = std::fs::File::create(self.lab.path("weed/log")).unwrap();
        let process = self
            .process
            .insert(Running(command.stdout(Stdio::null()).stderr(log).spawn().unwrap()));
        self.lab.write("probe", "x");
        wait_until("SeaweedFS listens", || {
            assert!(process.0.try_wait().unwrap().is_none(), "{}", self.lab.text("weed/log"));
            TcpStream::connect(self.address).is_ok()
        });
        let mut probe = self.rclone("copyto --ignore-times probe :s3:data/probe");
        wait_until("SeaweedFS stores objects", || probe.output().unwrap().status.success());
    }

    /// Another client than ours. Its remote is `:s3:`.
    pub(super) fn rclone(&self, arguments: &str) -> Command {
        let mut command = aim(Command::new("rclone"), self.lab, self.address);
        command.args(arguments.split_whitespace()).current_dir(self.lab.path(""));
        command
            .args(["--s3-provider=SeaweedFS", &format!("--s3-endpoint=http://{}", self.address)]);
        command.args(["--s3-access-key-id", ACCESS_KEY, "--s3-secret-access-key", SECRET_KEY]);
        command
    }
}

/// Passes bytes on to a server and back, and holds all still 4 MiB after a marker has gone through.
pub(super) struct Gate {
    pub(super) address: SocketAddr,
    allowance: Arc<AtomicI64>,
}

impl Gate {
    const WAITING: i64 = 1 << 40;

    pub(super) fn new(server: SocketAddr, marker: &'static str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let gate = Self {
            address: listener.local_addr().unwrap(),
            allowance: Arc::new(Self::WAITING.into()),
        };
        let allowance = gate.allowance.clone();
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(server) else { continue };
                for (mut from, mut to) in
                    [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)]
                {
                    let (allowance, mut buffer) = (allowance.clone(), vec![0; 64 << 10]);
                    std::thread::spawn(move || {
                        while let Ok(len @ 1..) = from.read(&mut buffer) {
                            let head = String::from_utf8_lossy(&buffer[..len.min(256)]);
                            if allowance.fetch_sub(len as i64, SeqCst) <= Self::WAITING
                                && head.contains(marker)
                            {
                                allowance.fetch_min(4 << 20, SeqCst);
                            }
                            wait_until("the gate opens", || allowance.load(SeqCst) > 0);
                            if to.write_all(&buffer[..len]).is_err() {
                                break;
                            }
                        }
                        _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
                    });
                }
            }
        });
        gate
    }

    pub(super) fn wait_until_shut(&self) {
        wait_until("the gate is shut", || self.allowance.load(SeqCst) <= 0);
    }

    pub(super) fn open(&self) {
        self.allowance.store(i64::MAX, SeqCst);
    }
}

/// Answers each request's head, in lower case, with all that is to be sent. Then it hangs up.
pub(super) fn scripted(answer: impl Fn(&str) -> String + Send + 'static) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n");
            _ = stream.write_all(answer(&head.to_lowercase()).as_bytes());
        }
    });
    address
}
