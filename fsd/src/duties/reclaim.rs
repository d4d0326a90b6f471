//! The shard's duty to a target: its allow-list, its fences, and the garbage on its drives.

use flashweave_proto::{
    Claim, ClaimGarbage, ClusterMap, Code, Done, DriveId, EndWriter, Failure, Fenced, FreeGarbage,
    SealDrive, TargetId,
};
use flashweave_segment::Writer;

use super::ROUND;
use crate::node::{Node, propose};
use crate::watch::serves;

impl Node {
    pub(super) async fn look_after(&self, id: TargetId) -> Result<(), Failure> {
        let (map, shard) = (self.map()?, &self.shard);
        let watch = self.watch(map.target(id).ok_or(Code::Internal)?)?;
        let Some(report) = watch.report(ROUND / 2).await else { return Ok(()) };
        for lost in map.drives_of(id).filter(|drive| !report.drive_works(drive)) {
            if shard.view()?.has_open_segments(lost.id)? {
                propose::<Done>(shard, SealDrive { drive: lost.id }).await?;
            }
        }
        let drives: Vec<_> = map
            .drives_of(id)
            .filter(|drive| serves(Some(&report), drive))
            .map(|drive| drive.id)
            .collect();
        if drives.is_empty() {
            return Ok(());
        }
        loop {
            watch.admit(&map.cluster, shard, id).await?;
            if !shard.view()?.allow_list(id)?.revoked.is_empty() {
                let drained = watch.push_allow_list(&map.cluster, shard, id).await?.revoked;
                propose::<Done>(shard, Fenced { target: id, writers: drained }).await?;
            }
            if !shard.view()?.has_reclaimable(id, &drives)? {
                return Ok(());
            }
            self.reclaim(&map, id, &drives).await?;
        }
    }

    /// Frees garbage that nothing can still arrive at: Deallocate, Flush, and only then free.
    async fn reclaim(
        &self,
        map: &ClusterMap,
        target: TargetId,
        drives: &[DriveId],
    ) -> Result<(), Failure> {
        let claim: Claim =
            propose(&self.shard, ClaimGarbage { target, drives: drives.to_vec() }).await?;
        let deallocate = async {
            self.watch(map.target(target).ok_or(Code::Internal)?)?
                .admit(&map.cluster, &self.shard, target)
                .await?;
            let writer =
                Writer::new(&self.host, map.cluster.writer_nqn(self.shard.id(), claim.writer));
            writer
                .deallocate(map, &claim.strips)
                .await
                .map_err(|error| Failure::new(Code::Unavailable, error.to_string()))
        };
        if let Err(failure) = deallocate.await {
            propose::<Done>(&self.shard, EndWriter { writer: claim.writer, confirmed: false })
                .await?;
            return Err(failure);
        }
        propose::<Done>(&self.shard, FreeGarbage { claim }).await.map(drop)
    }
}
