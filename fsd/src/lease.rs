//! Leasing a segment: place it, log it, and admit its writer on its targets.

use std::collections::BTreeSet;
use std::time::Duration;

use flashweave_proto::limits::CLUSTER_BYTES;
use flashweave_proto::{
    ClusterMap, Code, Drive, Failure, Layout, LeaseSegment, Origin, PlaceSegment, Segment,
    expect_reply,
};
use flashweave_raft_meta::OpenSpace;
use futures_util::future::{join_all, try_join_all};

use crate::node::Node;
use crate::placement::{Candidate, place};
use crate::watch::serves;

/// The shard's duties ask every target more often than this, so only a new leader has to.
const REPORT_AGE: Duration = Duration::from_secs(5);
/// One lease takes at most this fraction of what a drive has left, so that it starves no other writer.
const FAIR_DIVISOR: u64 = 4;

/// What is known of one drive of the pool.
struct Member<'a> {
    drive: &'a Drive,
    domain: &'a str,
    open: OpenSpace,
    serves: bool,
}

impl Member<'_> {
    /// What it could take once grants and reclaiming have caught up.
    fn potential(&self) -> u64 {
        let space = &self.open.space;
        space.quota - space.used + space.garbage + self.drive.spare_clusters()
    }
}

impl Node {
    pub(crate) async fn lease(
        &self,
        origin: Origin,
        request: LeaseSegment,
    ) -> Result<Segment, Failure> {
        let remembered = self.shard.view()?.remembered(origin)?;
        let reply = match remembered {
            Some(reply) => reply,
            None => self.shard.propose(Some(origin), self.plan(&request).await?.into()).await?,
        };
        let segment: Segment = expect_reply(reply)?;
        let map = self.map()?;
        let targets: BTreeSet<_> =
            segment.strips().filter_map(|strip| Some(map.drive(strip.drive)?.target)).collect();
        let admissions = targets.into_iter().filter_map(|id| map.target(id)).map(async |target| {
            self.watch(target)?.admit(&map.cluster, &self.shard, target.id).await
        });
        // The segment cannot simply be taken back: a retry of this call may have handed it out.
        try_join_all(admissions).await.map_err(|failure| {
            Failure::new(Code::LeaseLost, format!("a target did not admit the writer: {failure}"))
        })?;
        Ok(segment)
    }

    async fn plan(&self, request: &LeaseSegment) -> Result<PlaceSegment, Failure> {
        let layout = &request.layout;
        let map = self.map()?;
        check_layout(&map, layout)?;
        // If the registry is out of reach, what has been granted may still do.
        drop(self.handle.timeout(Duration::from_millis(250), self.balance_shares()).await);
        let reports = join_all(
            map.targets
                .iter()
                .map(async |target| self.watch(target).ok()?.report(REPORT_AGE).await),
        )
        .await;
        let (map, view) = (self.map()?, self.shard.view()?);
        let mut members = Vec::new();
        for (target, report) in map.targets.iter().zip(reports) {
            for drive in map
                .drives_of(target.id)
                .filter(|drive| drive.info.pool == layout.pool && !drive.missing)
            {
                members.push(Member {
                    drive,
                    domain: &target.info.failure_domain,
                    open: view.space(drive.id)?,
                    serves: serves(report.as_deref(), drive),
                });
            }
        }
        let try_with = |room: &dyn Fn(&Member<'_>) -> u64| {
            let candidate = |member: &Member<'_>| {
                // Emptier drives first, and by chance among those that are about as full.
                let fullness = (member.open.space.used + member.drive.block_clusters) * 256
                    / member.drive.info.clusters.max(1);
                (room(member), fullness << 32 | self.handle.random() >> 32)
            };
            let candidates = members.iter().map(|member| {
                let (room, rank) = candidate(member);
                Candidate { drive: member.drive.id, domain: member.domain, room, rank }
            });
            place(&candidates.collect::<Vec<_>>(), layout, request.wanted_bytes)
        };
        let room = |member: &Member<'_>| {
            u64::from(member.serves)
                * member.open.longest_strip.min(member.potential().div_ceil(FAIR_DIVISOR))
        };
        let placement =
            try_with(&|member| u64::from(!request.avoid.contains(&member.drive.id)) * room(member))
                .or_else(|| try_with(&room));
        if let Some(placement) = placement {
            return Ok(PlaceSegment {
                writer: request.writer,
                chunk_bytes: layout.chunk_bytes,
                strip_clusters: placement.strip_clusters,
                columns: placement.columns,
            });
        }
        let names = |wanted: &dyn Fn(&Member<'_>) -> bool| {
            let names: Vec<_> = members
                .iter()
                .filter(|member| wanted(member))
                .map(|member| map.drive_name(member.drive.id))
                .collect();
            names.join(", ")
        };
        let (copies, pool) = (layout.copies(), &layout.pool);
        Err(
            if view.needs_sweep()?
                // Lock files and the like come and go all the time, and free nothing.
                || view.orphan_bytes(pool, |id| !self.holders.is_open(id))? >= CLUSTER_BYTES
                || try_with(&|member| u64::from(member.serves) * member.potential()).is_some()
            {
                Failure::new(
                    Code::Busy,
                    format!("space in pool {pool} is still being granted or reclaimed"),
                )
            } else if try_with(&|member| member.potential()).is_some() {
                let down = names(&|member| !member.serves);
                Failure::new(
                    Code::Busy,
                    format!(
                        "too few failure domains of pool {pool} can take {copies} copies, with these drives down: {down}"
                    ),
                )
            } else {
                let full = names(&|member| member.potential() == 0);
                Failure::new(
                    Code::NoSpace,
                    format!(
                        "No space left on device: pool {pool} has no room for {copies} copies (full: {full}). Delete files, or add drives"
                    ),
                )
            },
        )
    }
}

/// Checks that the cluster could meet a layout, if all of it were up and empty.
pub(crate) fn check_layout(map: &ClusterMap, layout: &Layout) -> Result<(), Failure> {
    layout.check()?;
    let in_pool = map.drives.iter().filter(|drive| drive.info.pool == layout.pool);
    let domains: BTreeSet<_> =
        in_pool.filter_map(|drive| Some(&map.target(drive.target)?.info.failure_domain)).collect();
    let (copies, pool) = (layout.copies(), &layout.pool);
    let fault = match domains.len() {
        count if count >= copies as usize => return Ok(()),
        0 => {
            let pools: BTreeSet<_> = map.drives.iter().map(|drive| &drive.info.pool).collect();
            format!("no drive is in pool {pool:.64?}; the pools are {pools:?}")
        }
        count => format!(
            "{copies} copies need {copies} failure domains, and pool {pool} has {count}; ask for fewer copies, or add targets"
        ),
    };
    Err(Failure::new(Code::Invalid, format!("the cluster cannot meet this layout: {fault}")))
}
