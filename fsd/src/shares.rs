//! Keeping the shard's share of each drive a little ahead of what it uses.
//!
//! Space is granted in bulk, so that a lease seldom needs the registry. What is far more than
//! enough goes back, so that block namespaces can have it.

use flashweave_proto::{
    Done, Drive, DriveSpace, Failure, GroupId, RequestShares, Share, Shares, WantShares,
};

use crate::node::{Node, propose};

impl Node {
    pub(crate) async fn balance_shares(&self) -> Result<(), Failure> {
        let attempt = async {
            let (map, view) = (self.map()?, self.shard.view()?);
            let mut shares = Vec::new();
            for drive in map.drives.iter().filter(|drive| !drive.is_removed()) {
                let wish = wish(drive, &view.space(drive.id)?.space);
                shares.extend(wish.map(|clusters| Share {
                    drive: drive.id,
                    target: drive.target,
                    clusters,
                    ..Share::default()
                }));
            }
            drop(view);
            if !shares.is_empty() {
                let Shares { shares } = propose(&self.shard, WantShares { shares }).await?;
                let granted = self
                    .quorum
                    .call(GroupId::REGISTRY, RequestShares { shard: self.shard.id(), shares })
                    .await?;
                propose::<Done>(&self.shard, granted).await?;
            }
            Ok(())
        };
        self.balancing.pass(attempt).await
    }
}

/// The share to ask for, if the present one will not do.
fn wish(drive: &Drive, space: &DriveSpace) -> Option<u64> {
    let step = (drive.info.clusters / 32).clamp(8, 16 << 10);
    let slack = space.quota.saturating_sub(space.used);
    let short = slack < step && drive.spare_clusters() > 0;
    (space.asking || space.reserve.is_none() || short || slack > 3 * step)
        .then_some(space.used + 2 * step)
}
