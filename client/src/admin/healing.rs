//! Repair, scrubbing and rebalancing: their settings, starting them, and how far they have come.

use std::path::PathBuf;
use std::time::Duration;

use flashweave_proto as wire;
use flashweave_proto::{CheckSegments, GroupId, SetRebalancing};
use serde::Serialize;

use crate::attributes::os_string;
use crate::{Client, Result};

/// How the cluster looks after its data.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Settings {
    /// How long a drive may be away before its data is copied again.
    pub repair_after_seconds: f64,
    /// For how much of the time data may be moved or scrubbed.
    pub share_percent: u32,
    /// A limit on the bandwidth of moving and scrubbing, which holds beside the share of time.
    pub max_bytes_per_second: Option<u64>,
    /// With too few failure domains up, writes go on with as few copies as this.
    pub min_copies: u32,
    /// How often all data is read and checked, if at all.
    pub scrub_every_seconds: Option<f64>,
}

/// What to change about the [`Settings`]. The default changes nothing.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SettingsChange {
    /// The grace time, from a second to a year.
    pub repair_after: Option<Duration>,
    /// The share of time for moving and scrubbing, from 1 to 100 percent.
    pub share_percent: Option<u32>,
    /// The limit on their bandwidth, of at least 1 MiB/s. Zero lifts the limit.
    pub max_bytes_per_second: Option<u64>,
    /// The fewest copies that a write makes, from 1 to 3.
    pub min_copies: Option<u32>,
    /// The period of scrubs, from a second to a year. Zero is never.
    pub scrub_every: Option<Duration>,
}

/// A kind of work that the cluster does on its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum WorkKind {
    /// Making the copies that are lost, bad or lacking.
    Repair,
    /// Moving data off drives that are being drained, and still serve.
    Drain,
    /// Evening the drives out.
    Rebalance,
    /// Reading and checking all data.
    Scrub,
    /// Freeing the space of what was deleted or overwritten.
    Compaction,
}

/// Work that is under way.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Work {
    /// What it is.
    pub kind: WorkKind,
    /// The bytes that are done since the present leader took the work up.
    pub done_bytes: u64,
    /// About how much is left.
    pub left_bytes: u64,
    /// The time that is left at the speed so far, once that is known.
    pub seconds_left: Option<u64>,
    /// Why it gets no further.
    pub obstacle: Option<String>,
}

/// The present or last pass over all data.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Scrub {
    /// The round's number. Each round has a higher one than the last.
    pub round: u64,
    /// When the round began, in seconds since 1970.
    pub started_at: i64,
    /// When the round ended, in seconds since 1970, unless it is under way.
    pub finished_at: Option<i64>,
    /// The bytes that it has read, counting every copy.
    pub checked_bytes: u64,
    /// The strips in which it has found wrong bytes.
    pub bad_copies: u64,
    /// The strips that it could not read, since their drives did not answer.
    pub skipped_copies: u64,
}

/// A file with bytes of which no good copy can be read.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LostFile {
    /// One of its names, if it has any.
    #[serde(serialize_with = "lossy")]
    pub path: Option<PathBuf>,
    /// Its number.
    pub inode: u64,
    /// Its number as a decimal string, for readers of JSON that round numbers beyond 2^53.
    pub inode_str: String,
    /// Whose it is, unless it is the caller's own tenant's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<String>,
    /// The bytes that are hit. Of more than 16 ranges, the last stands for all the rest.
    pub ranges: Vec<std::ops::Range<u64>>,
}

/// One step of checking the metadata against the drives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CheckStep {
    /// Where the next step starts, if there is one.
    pub next: Option<u128>,
    /// How many segments it has looked at.
    pub segments: u64,
    /// Copies on drives that did not answer.
    pub skipped_copies: u64,
    /// What is wrong.
    pub problems: Vec<String>,
}

impl Client {
    /// How the cluster looks after its data.
    pub fn settings(&self) -> Result<Settings> {
        self.runtime().run(async |inside| Ok(inside.engine.fresh_map().await?.settings.into()))
    }

    /// Changes how the whole cluster looks after its data.
    pub fn change_settings(&self, change: SettingsChange) -> Result<Settings> {
        let millis =
            |time: Duration| time.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX);
        let change = wire::Settings {
            repair_after_ms: change.repair_after.map(millis),
            repair_percent: change.share_percent,
            repair_bytes_per_second: change.max_bytes_per_second,
            min_copies: change.min_copies,
            scrub_every_ms: change.scrub_every.map(millis),
        };
        self.runtime().run(async |inside| Ok(inside.engine.change_registry(change).await?.into()))
    }

    /// Starts to read and check all data, from the beginning. What it finds is then repaired.
    pub fn start_scrub(&self) -> Result<Scrub> {
        self.runtime().run(async |inside| Ok(inside.engine.start_scrub().await?.into()))
    }

    /// Runs `pass`, and tells too whether a fileset changed shards meanwhile. A scrub may then have
    /// missed it, since each shard reads only what it has.
    pub fn watching_moves<T>(&self, pass: impl FnOnce() -> T) -> Result<(T, bool)> {
        let shard_map = || {
            self.runtime().run(async |inside| Ok(inside.engine.fresh_map().await?.cluster.clone()))
        };
        let (earlier, output) = (shard_map()?, pass());
        Ok((output, shard_map()?.has_moves_since(&earlier)))
    }

    /// Starts to even out the drives of each pool, however little they differ.
    pub fn start_rebalancing(&self) -> Result<()> {
        self.runtime().run(async |inside| {
            for shard in inside.engine.fresh_map().await?.cluster.shard_ids() {
                inside.engine.change_in(shard, SetRebalancing { on: true }).await?;
            }
            Ok(())
        })
    }

    /// Checks some of the segments against the drives. The first step starts at zero.
    pub fn check_segments(&self, from: u128) -> Result<CheckStep> {
        /// Above a segment's number, a step says how many shards are done.
        const SEGMENT_BITS: u32 = u64::BITS;
        let (done, after) = (from >> SEGMENT_BITS, (from as u64).into());
        let (checked, shards) = self.runtime().run(async |inside| {
            let checked = inside
                .engine
                .call(GroupId::shard(done as u32 + 1), CheckSegments { after })
                .await?;
            Ok((checked, inside.engine.fresh_map().await?.cluster.shards()))
        })?;
        let wire::Checked { next_after, segments, problems, skipped_copies } = checked;
        let next_shard = || (done + 1 < shards.into()).then(|| (done + 1) << SEGMENT_BITS);
        Ok(CheckStep {
            next: next_after
                .map(|id| done << SEGMENT_BITS | u128::from(id.value))
                .or_else(next_shard),
            segments,
            skipped_copies,
            problems,
        })
    }
}

fn lossy<S: serde::Serializer>(
    path: &Option<PathBuf>,
    to: S,
) -> std::result::Result<S::Ok, S::Error> {
    path.as_ref().map(|path| path.to_string_lossy()).serialize(to)
}

impl From<wire::Settings> for Settings {
    fn from(settings: wire::Settings) -> Self {
        Self {
            repair_after_seconds: settings.repair_after().as_secs_f64(),
            share_percent: settings.repair_percent(),
            max_bytes_per_second: Some(settings.repair_bytes_per_second()).filter(|&cap| cap > 0),
            min_copies: settings.min_copies(),
            scrub_every_seconds: settings.scrub_every().map(|every| every.as_secs_f64()),
        }
    }
}

impl From<wire::Work> for Work {
    fn from(work: wire::Work) -> Self {
        let kind = match work.kind() {
            wire::WorkKind::Repair => WorkKind::Repair,
            wire::WorkKind::Drain => WorkKind::Drain,
            wire::WorkKind::Rebalance => WorkKind::Rebalance,
            wire::WorkKind::Scrub => WorkKind::Scrub,
            wire::WorkKind::Compaction => WorkKind::Compaction,
        };
        let wire::Work { done_bytes, left_bytes, elapsed_ms, obstacle, .. } = work;
        let millis =
            (u128::from(left_bytes) * u128::from(elapsed_ms)).checked_div(done_bytes.into());
        let seconds_left = millis.map(|millis| millis.div_ceil(1000) as u64);
        Self { kind, done_bytes, left_bytes, seconds_left, obstacle }
    }
}

impl From<wire::Scrub> for Scrub {
    fn from(scrub: wire::Scrub) -> Self {
        let wire::Scrub { round, checked_bytes, bad_copies, skipped_copies, .. } = scrub;
        let seconds = |nanos: i64| nanos / 1_000_000_000;
        let (started_at, finished_at) = (seconds(scrub.started_ns), scrub.finished_ns.map(seconds));
        Self { round, started_at, finished_at, checked_bytes, bad_copies, skipped_copies }
    }
}

impl From<wire::LostFile> for LostFile {
    fn from(file: wire::LostFile) -> Self {
        Self {
            path: file.path.map(|path| os_string(path).into()),
            inode: file.inode.value,
            inode_str: file.inode.to_string(),
            tenant: None,
            ranges: file.ranges.iter().map(|range| range.start..range.end).collect(),
        }
    }
}
