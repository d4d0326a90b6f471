//! The native engine, as its manager sees it.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use flashweave_proto::{
    Catalog, Confinement, DriveHealth, GroupId, QosAllocation, Served, ShardVersion,
    TargetActivity, TargetInfo,
};
use flashweave_reactor::Handle;

use futures_util::future::join_all;

use crate::drive::Volume;
use crate::{Amendment, Engine, Lane, LeaseList, Scope, Writers};

const FEEL_EVERY: Duration = Duration::from_secs(5);

/// The engine in which Flashweave's own reactors serve the I/O.
pub struct Native {
    lane: Rc<Lane>,
    /// Volumes that have left their drive's catalog, and still have allocation units.
    deleted: RefCell<Vec<(usize, Arc<Volume>)>>,
}

impl Native {
    /// The engine of this lane's target.
    pub fn new(lane: Rc<Lane>) -> Self {
        for drive in 0..lane.ports.len() {
            let (handle, lane) = (lane.handle.clone(), Rc::downgrade(&lane));
            handle.clone().detach(async move {
                loop {
                    handle.sleep(FEEL_EVERY).await;
                    let Some(lane) = lane.upgrade() else { return };
                    if lane.ports[drive].feel().await.is_err() {
                        return lane.target.announce_failed_drives();
                    }
                }
            });
        }
        Self { lane, deleted: RefCell::default() }
    }
}

impl Engine for Native {
    fn handle(&self) -> &Handle {
        &self.lane.handle
    }

    fn info(&self) -> &TargetInfo {
        &self.lane.target.info
    }

    fn catalog(&self, drive: usize) -> Catalog {
        self.lane.target.drives[drive].catalog()
    }

    fn has_failed(&self, drive: usize) -> bool {
        self.lane.target.drives[drive].has_failed()
    }

    async fn edit_catalog(&self, drive: usize, edit: impl Fn(&mut Catalog)) -> io::Result<()> {
        let edited = self.lane.ports[drive].edit_catalog(edit).await;
        let deleted = edited.inspect_err(|_| self.lane.target.announce_failed_drives())?;
        self.deleted.borrow_mut().extend(deleted.into_iter().map(|volume| (drive, volume)));
        Ok(())
    }

    async fn publish(&self) -> io::Result<()> {
        self.lane.target.publish_namespaces(self.lane.scheduler.now());
        Ok(())
    }

    async fn set_writers(
        &self,
        list: ShardVersion,
        writers: Writers,
        leases: Option<LeaseList>,
    ) -> io::Result<()> {
        self.lane.target.set_writers(list, writers, leases.as_ref());
        Ok(())
    }

    async fn amend_writers(&self, list: ShardVersion, amendment: Amendment) -> io::Result<()> {
        self.lane.target.amend_writers(list, &amendment);
        Ok(())
    }

    async fn add_writers(&self, shard: GroupId, writers: Writers) -> io::Result<()> {
        self.lane.target.add_writers(shard, writers);
        Ok(())
    }

    fn confine(&self, leases: &LeaseList) -> bool {
        self.lane.target.confine(leases)
    }

    fn confinement(&self) -> Option<Confinement> {
        Some(self.lane.target.confinement())
    }

    async fn allocate_qos(&self, allocations: &[QosAllocation]) -> io::Result<()> {
        self.lane.target.board.allocate_qos(self.lane.scheduler.now(), allocations);
        Ok(())
    }

    fn served(&self) -> Vec<Served> {
        self.lane.target.board.served()
    }

    async fn fence(&self, scope: Scope) -> io::Result<()> {
        self.lane
            .target
            .fence(|controller| scope == Scope::All || !controller.standing.is_block)
            .await;
        Ok(())
    }

    /// A unit that cannot be zeroed now is freed all the same, and is zeroed before its next use.
    async fn erase_deleted(&self) -> io::Result<()> {
        for (drive, volume) in self.deleted.take() {
            let port = &self.lane.ports[drive];
            if let Err(error) = port.erase(&volume).await {
                tracing::warn!(
                    "cannot zero a deleted namespace on drive {}: {error}",
                    port.drive.info.name
                );
            }
        }
        Ok(())
    }

    fn admitted(&self) -> Vec<ShardVersion> {
        self.lane.target.admitted()
    }

    async fn health(&self) -> io::Result<Vec<DriveHealth>> {
        Ok(self.lane.target.drives.iter().map(|drive| drive.health()).collect())
    }

    async fn activity(&self) -> io::Result<TargetActivity> {
        let target = &self.lane.target;
        Ok(target.meters.read(target.drives.len(), &target.queue_counts()))
    }

    async fn stop(&self) {
        self.lane.target.close().await;
        // The results are dropped, since a flush that fails logs the failure itself.
        join_all(self.lane.ports.iter().map(|port| port.flush())).await;
    }
}
