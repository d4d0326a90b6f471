use std::rc::Rc;
use std::time::Duration;

use flashweave_client::engine::{Engine, OpenFile};
use flashweave_fabric::host::{Controller, Host, Namespace, Options};
use flashweave_fabric::{Digests, Error};
use flashweave_proto::*;
use flashweave_reactor::Handle;
use flashweave_sim::{Cluster, Machine, Shape, World};

pub(crate) const MIB: usize = 1 << 20;
pub(crate) const ONE_TARGET: Shape =
    Shape { fsds: 1, targets: 1, drive_bytes: 32 << 20, buffer_bytes: 16 << 20 };
pub(crate) const TWO_TARGETS: Shape = Shape { fsds: 3, targets: 2, ..ONE_TARGET };

pub(crate) struct Sim {
    pub(crate) world: Rc<World>,
    pub(crate) handle: Handle,
    pub(crate) cluster: Rc<Cluster>,
    /// A client on the script's own machine.
    pub(crate) engine: Rc<Engine>,
    pub(crate) target: Machine,
}

/// Runs a script under so many seeds, since what a power cut loses is a matter of chance.
pub(crate) fn simulate(seeds: u64, shape: Shape, script: impl AsyncFn(&Sim) + Copy + 'static) {
    for seed in 0..seeds {
        World::run(seed, async move |world, handle| {
            let cluster = Cluster::start(&world, &handle, shape).await;
            script(&Sim {
                engine: cluster.client(&handle),
                target: cluster.targets()[0],
                world,
                handle,
                cluster,
            })
            .await;
        });
    }
}

pub(crate) fn at(path: &str) -> Location {
    Location::from_root(path)
}

pub(crate) fn creation(path: &str) -> Create {
    Create { at: at(path), how: CreateMode::Replace.into(), ..Create::default() }
}

pub(crate) fn code<T>(outcome: Result<T, Failure>) -> Option<Code> {
    outcome.err().map(|failure| failure.code())
}

impl Sim {
    pub(crate) async fn sleep(&self, seconds: f64) {
        self.handle.sleep(Duration::from_secs_f64(seconds)).await;
    }

    pub(crate) async fn leader(&self) -> Machine {
        let nodes = self.cluster.status().await.nodes;
        nodes.iter().find(|node| node.leader).unwrap().pid.unwrap() as Machine
    }

    pub(crate) async fn put(&self, path: &str, data: &[u8]) -> Result<(), Failure> {
        self.engine.write_files(vec![(creation(path), data)]).await.remove(0)
    }

    pub(crate) async fn get(&self, path: &str) -> Result<Vec<u8>, Failure> {
        OpenFile::open(&self.cluster.client(&self.handle), at(path), false).await?.read_all().await
    }

    pub(crate) async fn cycle_power(&self, nodes: &[Machine]) {
        nodes.iter().for_each(|&node| self.cluster.cut_power(node));
        self.cluster.restart_dead().await;
    }

    /// Clusters that the shard counts as used, and that the targets have mapped.
    pub(crate) async fn clusters(&self) -> (u64, u64) {
        let targets = self.cluster.status().await.targets;
        let used =
            targets.iter().flat_map(|target| &target.drives).map(|drive| drive.used_clusters).sum();
        (
            used,
            targets
                .iter()
                .flat_map(|target| &target.report)
                .flat_map(|report| &report.drives)
                .map(|drive| drive.mapped_clusters)
                .sum(),
        )
    }

    /// Creates a block namespace on the first target, and returns its NQN.
    pub(crate) async fn block_namespace(
        &self,
        name: &str,
        clusters: u64,
    ) -> Result<String, Failure> {
        let (name, target, uuid) =
            (name.into(), format!("t{}", self.target), self.handle.random_uuid().to_vec());
        let created = self
            .engine
            .change_registry(CreateNamespace {
                name,
                target,
                clusters,
                uuid,
                any_host: true,
                hosts: Vec::new(),
            })
            .await?;
        Ok(self.engine.fresh_map().await?.cluster.block_nqn(&created))
    }

    /// Connects to namespace 1 of a subsystem on the first target.
    pub(crate) async fn connect(
        &self,
        subsystem_nqn: &str,
        host_nqn: &str,
    ) -> Result<(Controller, Namespace), Error> {
        let options = Options {
            portals: vec![flashweave_nvme::Portal::tcp(
                (self.cluster.rpc_address(self.target).ip(), 4420).into(),
            )],
            host_id: None,
            subsystem_nqn: subsystem_nqn.into(),
            host_nqn: host_nqn.into(),
            digests: Digests::BOTH,
            patience: Duration::from_secs(100),
        };
        let controller = Controller::connect(&Host::new(&self.handle), &options).await?;
        let namespace = controller.namespace(1).await?;
        Ok((controller, namespace))
    }

    /// Connects to the files' subsystem on the first target, as a writer or else as the reader.
    pub(crate) async fn connect_as(
        &self,
        writer: Option<WriterId>,
    ) -> Result<(Controller, Namespace), Error> {
        let map = self.engine.fresh_map().await.unwrap();
        let host = writer.map_or(map.cluster.reader_nqn(), |writer| {
            map.cluster.writer_nqn(GroupId::ROOT_SHARD, writer)
        });
        let target = map
            .targets
            .iter()
            .find(|target| target.info.name == format!("t{}", self.target))
            .unwrap();
        self.connect(&map.cluster.files_nqn(target.id), &host).await
    }

    /// A new writer, which nobody renews, with a segment of 4 MiB on one drive.
    pub(crate) async fn lease(&self) -> (WriterId, Segment) {
        let writer = self.engine.change(OpenWriter {}).await.unwrap();
        let layout = Layout { stripe_count: 1, ..Layout::standard(1) };
        (
            writer,
            self.engine
                .change(LeaseSegment { writer, layout, wanted_bytes: 4 << 20, avoid: Vec::new() })
                .await
                .unwrap(),
        )
    }
}

/// A commit that appends the block at `offset` of a segment to a file, which it creates if need be.
pub(crate) fn append_block(path: &str, writer: WriterId, segment: &Segment, offset: u64) -> Commit {
    let blob = NewBlob {
        place: BlobPlace { segment: segment.id, offset, length: 4096, crc: 0, paged: false },
        epoch: segment.epoch,
    };
    let subject =
        file_change::Subject::Create(Create { how: CreateMode::Open.into(), ..creation(path) });
    let pieces = vec![Piece { offset: 0, content: Some(piece::Content::Blob(blob)) }];
    Commit {
        writer: Some(writer),
        files: vec![FileChange {
            subject: Some(subject),
            pieces,
            append: true,
            ..FileChange::default()
        }],
    }
}

pub(crate) async fn read(
    controller: &Controller,
    namespace: Namespace,
    offset: usize,
    len: usize,
) -> Vec<u8> {
    let mut data = vec![0xa5; len];
    controller.read(namespace, offset as u64, &mut data).await.unwrap();
    data
}

pub(crate) fn filled(byte: u8, len: usize) -> bytes::Bytes {
    vec![byte; len].into()
}
