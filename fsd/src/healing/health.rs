//! What status says of the data.

use std::collections::BTreeSet;
use std::time::Duration;

use flashweave_proto::{Failure, Health};

use crate::condition::Condition;
use crate::node::Node;

const LISTED_FILES: usize = 1000;
/// Status waits this long for a search, and otherwise gives what the last one found.
const WAIT: Duration = Duration::from_millis(300);

impl Node {
    pub(crate) async fn health(&self, search_age: Duration) -> Result<Health, Failure> {
        let (survey, view) = (self.survey().await?, self.shard.view()?);
        let flaws = view.all_flaws()?;
        let mut health = Health {
            short_segments: view.short_segments()?.len() as u64,
            bad_copies: flaws.values().map(|flaws| flaws.bad.len() as u64).sum(),
            work: self.healing.meters.read(),
            scrub: view.scrub()?,
            rebalancing: view.is_rebalancing()?,
            ..Health::default()
        };
        let dead = survey.drives.values().filter(|it| {
            matches!(it.condition, Condition::Lost | Condition::Gone)
                && !it.answers
                && it.open.space.live() > 0
        });
        let (dead, losses) =
            (BTreeSet::from_iter(dead.map(|it| it.drive.id)), self.healing.losses.clone());
        if dead.is_empty() && flaws.values().all(|flaws| flaws.lost.is_empty()) {
            losses.found.take();
            losses.found_at.take();
            return Ok(health);
        }
        let ended = losses.ended.listen();
        let is_due = losses.found_at.get().is_none_or(|at| self.handle.now() - at >= search_age);
        if is_due && !losses.is_searching.replace(true) {
            let (handle, losses) = (self.handle.clone(), losses.clone());
            self.handle.detach(async move {
                losses.found.replace(
                    handle.blocking(move || view.lost_files(&dead, LISTED_FILES)).await.ok(),
                );
                losses.found_at.set(Some(handle.now()));
                losses.is_searching.set(false);
                losses.ended.notify(usize::MAX);
            });
        }
        if is_due {
            self.handle.timeout(WAIT, ended).await;
        }
        let is_certain = flaws.values().any(|flaws| !flaws.lost.is_empty());
        (health.lost_files, health.more_lost) =
            losses.found.borrow().clone().unwrap_or((Vec::new(), is_certain));
        for file in &mut health.lost_files {
            let nested = survey.map.cluster.fileset(file.inode.fileset());
            file.tenant =
                nested.and_then(|it| it.tenant).or(Some(file.inode.fileset().as_tenant()));
            if let Some((path, nested)) = file.path.as_mut().zip(nested) {
                path.splice(..0, [b"/", nested.path()].concat());
            }
        }
        Ok(health)
    }
}
