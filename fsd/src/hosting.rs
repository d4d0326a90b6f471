//! Running a node's replicas: the registry's, the first shard's, and one of each shard that is added.

use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use flashweave_proto::GroupId;
use flashweave_raft_meta::Group;
use futures_channel::oneshot;
use futures_lite::future;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use crate::front::Front;
use crate::node::{Node, Observers};
use crate::replica::Replica;
use crate::{Error, Files, duties};

type Endless = Result<Infallible, Error>;

/// Runs until a replica cannot go on.
///
/// Each runs as soon as it can. Another node may need its vote before this one can join the others.
pub(crate) async fn run(front: &Front, files: &Files) -> Endless {
    let ((for_first, first), (for_further, further)) = (oneshot::channel(), oneshot::channel());
    let registry = async {
        let group = front.registry.open(files.of(GroupId::REGISTRY)?, None).await?;
        drop((for_first.send(group.clone()), for_further.send(group.clone())));
        run_group(front, &front.registry, group).await
    };
    let first = run_shard(front, files, GroupId::ROOT_SHARD, None, opened(first));
    let further = async { run_further(front, files, opened(further).await).await };
    future::or(registry, future::or(first, further)).await
}

async fn opened(registry: oneshot::Receiver<Rc<Group>>) -> Rc<Group> {
    match registry.await {
        Ok(registry) => registry,
        Err(_) => future::pending().await,
    }
}

async fn run_further(front: &Front, files: &Files, registry: Rc<Group>) -> Endless {
    let (mut running, mut count) = (FuturesUnordered::new(), 1);
    let listed = || {
        let cluster = registry.view().and_then(|it| it.cluster()).unwrap_or_default();
        cluster.shards() + u32::from(cluster.founder.is_some())
    };
    loop {
        while count < listed() {
            count += 1;
            let (shard, own) = (GroupId::shard(count), future::ready(registry.clone()));
            running.push(run_shard(front, files, shard, Some(&registry), own));
        }
        let added = async {
            registry.wait_until(|| listed() > count).await;
            None
        };
        let ended = async {
            if running.is_empty() { future::pending().await } else { running.next().await }
        };
        future::or(ended, added).await.transpose()?;
    }
}

async fn run_shard(
    front: &Front,
    files: &Files,
    shard: GroupId,
    founding: Option<&Group>,
    registry: impl Future<Output = Rc<Group>>,
) -> Endless {
    let (shared, hosted, observers) = (&front.shared, front.host(shard), Observers::default());
    let group = hosted.replica.open(files.of(shard)?, founding).await?;
    observers.attach(&shared.handle, &group);
    shared.shards.borrow_mut().insert(shard, group.clone());
    let duties = async {
        let node = Rc::new(Node::new(shared, [registry.await, group.clone()], &observers));
        let node = hosted.node.get_or_init(|| node);
        let _registry =
            node.is_first().then(|| shared.handle.spawn(duties::of_registry(node.clone())));
        let _shard = shared.handle.spawn(duties::of_shard(node.clone()));
        loop {
            shared.handle.sleep(Duration::from_secs(10)).await;
            // It may have led when an export began, and no longer.
            node.exports.tidy(shared.handle.now());
            node.healing.rest();
            node.clients.tidy(shared.handle.now());
        }
    };
    future::or(run_group(front, &hosted.replica, group.clone()), duties).await
}

async fn run_group(front: &Front, replica: &Replica, group: Rc<Group>) -> Endless {
    let joining = async {
        replica.join().await;
        future::pending().await
    };
    Err(future::or(front.shared.handle.spawn(group.run()), joining).await.into())
}
