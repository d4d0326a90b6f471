//! Saving and loading a checkpoint, with the sizes and ranks of MLPerf Storage v2's four models.

use anyhow::Result;
use serde::Serialize;

use super::run::{Plan, Run, share_out};
use super::tally::Tally;
use super::work::Stream;

#[derive(Clone, Copy, clap::ValueEnum, Serialize)]
pub(super) enum Model {
    /// 105 GB, from 8 ranks
    #[value(name = "8b")]
    #[serde(rename = "8b")]
    Small,
    /// 912 GB, from 64
    #[value(name = "70b")]
    #[serde(rename = "70b")]
    Medium,
    /// 5.29 TB, from 512
    #[value(name = "405b")]
    #[serde(rename = "405b")]
    Large,
    /// 18 TB, from 1,024
    #[value(name = "1t")]
    #[serde(rename = "1t")]
    Largest,
}

impl Model {
    pub(super) fn bytes_and_ranks(self) -> (f64, usize) {
        match self {
            Self::Small => (105e9, 8),
            Self::Medium => (912e9, 64),
            Self::Large => (5.29e12, 512),
            Self::Largest => (18e12, 1024),
        }
    }
}

/// The ranks are dealt out to the hosts. Each host loads what the next has saved, which no cache of its own can have.
pub(super) fn measure(run: &mut Run) -> Result<()> {
    let (side, settings, own) = (run.side, run.settings, run.team.number());
    let ((bytes, ranks), hosts) = (settings.model.bytes_and_ranks(), usize::from(settings.hosts));
    let rank_bytes = (bytes * settings.scale / ranks as f64).round().max(1.0) as u64;
    run.directory("checkpoint")?;
    let [saved, loaded] = [own, (own + 1) % hosts].map(|host| {
        let (directory, pattern) =
            (run.team.directory_of(host).join("checkpoint"), run.team.pattern_of(host));
        let file = |rank| {
            Stream::holding(pattern.part(rank), directory.join(format!("rank-{rank}")), rank_bytes)
        };
        Vec::from_iter((host..ranks).step_by(hosts).map(file))
    });
    let plan = |name, reads, files: &[Stream]| Plan {
        name,
        timed: "a rank's file",
        reads,
        bytes: Some(rank_bytes * files.len() as u64),
    };
    run.time(plan("checkpoint-save", false, &saved), |tally| {
        share_out(settings.threads, saved.len(), |at| {
            tally.time(|| saved[at].write(side, &tally.progress))
        })
    })?;
    run.evict(saved.iter().map(|it| &it.path))?;
    run.time(plan("checkpoint-load", true, &loaded), |tally| {
        let read = |at: usize| loaded[at].read_pieces(side, &tally.progress, |_| Ok(()));
        share_out(settings.threads, loaded.len(), |at| tally.time(|| read(at)))
    })?;
    run.clear("checkpoint")
}
