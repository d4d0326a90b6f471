//! The registry's duty to a target: that it has the namespaces which the registry says it has.

use std::rc::Rc;

use flashweave_proto::{
    Access, ClusterMap, Code, Configure, Done, Failure, ForgetNamespaces, NamespaceSpec, Target,
    TargetId, TargetReport,
};

use super::ROUND;
use crate::node::{Node, propose};

impl Node {
    pub(super) async fn keep_configured(&self, id: TargetId) -> Result<(), Failure> {
        let map = self.map()?;
        let target = map.target(id).ok_or(Code::Internal)?;

        let Some(report) = self.report_of(target, ROUND / 2).await else { return Ok(()) };
        // A target that has come back with other drives announces itself, and is registered first.
        let behind =
            report.configured < target.version || deletions(&map, id, &report).next().is_some();
        if report.info == target.info
            && behind
            && map.drives_of(id).any(|drive| report.drive_works(drive))
        {
            self.configure(id).await?;
        }
        Ok(())
    }

    pub(crate) async fn configure(&self, id: TargetId) -> Result<Rc<TargetReport>, Failure> {
        let map = self.map()?;
        let target = map.target(id).ok_or(Code::Internal)?;
        let configure = configuration(&map, target);
        let report = self.watch(target)?.call(configure).await?;
        let uuids: Vec<_> = deletions(&map, id, &report).collect();
        if !uuids.is_empty() {
            propose::<Done>(&self.registry, ForgetNamespaces { uuids }).await?;
        }
        Ok(report)
    }
}

/// The namespaces that are to go from a target's working drives. A drive that is away may come back
/// with its namespaces, so their records stay until then.
fn deletions(
    map: &ClusterMap,
    target: TargetId,
    report: &TargetReport,
) -> impl Iterator<Item = Vec<u8>> {
    let deleting = map.namespaces.iter().filter(|namespace| namespace.deleting);
    deleting
        .filter(move |namespace| {
            map.drive(namespace.drive).is_some_and(|drive| {
                report.drive_works(drive) || drive.target == target && drive.is_gone_for_good()
            })
        })
        .map(|namespace| namespace.uuid.clone())
}

fn configuration(map: &ClusterMap, target: &Target) -> Configure {
    let cluster = &map.cluster;
    let mut configure = Configure {
        cluster_id: cluster.id,
        target: target.info.name.clone(),
        version: target.version,
        ..Configure::default()
    };
    for drive in map.drives_of(target.id) {
        let uuid = &drive.info.uuid;
        configure.namespaces.push(NamespaceSpec {
            uuid: uuid.clone(),
            drive: uuid.clone(),
            subsystem_nqn: cluster.files_nqn(target.id),
            nsid: drive.nsid,
            clusters: drive.address_clusters(),
            access: Access {
                readers: vec![cluster.reader_nqn()],
                admits_writers: true,
                ..Access::default()
            },
            ..NamespaceSpec::default()
        });
        for namespace in map.namespaces.iter().filter(|namespace| namespace.drive == drive.id) {
            if namespace.deleting {
                configure.deleted.push(namespace.uuid.clone());
                continue;
            }
            configure.namespaces.push(NamespaceSpec {
                uuid: namespace.uuid.clone(),
                drive: uuid.clone(),
                subsystem_nqn: cluster.block_nqn(namespace),
                nsid: 1,
                clusters: namespace.clusters,
                access: namespace.access.clone(),
                caps: namespace.caps,
            });
        }
    }
    configure
}
