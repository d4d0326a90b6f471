//! `scrub`.

use anyhow::{Result, ensure};
use flashweave_client::Client;
use flashweave_client::admin::{Status, WorkKind};
use flashweave_config::Size;
use serde_json::json;

use super::progress::{follow, show_lost_files};
use crate::output::{self, say};

/// Read and check every copy of all data, and mend what is wrong
#[derive(clap::Args)]
#[command(after_help = "Example:\n  flashweave scrub --wait")]
pub(crate) struct Scrub {
    /// Return only when it is done, and fail if something could not be mended
    #[arg(long)]
    wait: bool,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

impl Scrub {
    pub(crate) fn run(&self, client: &Client) -> Result<()> {
        let started = client.start_scrub()?;
        if !self.wait {
            return match self.json {
                true => output::json(&json!({ "scrub": started })),
                false => say("The scrub has started; `flashweave status` shows how far it is."),
            };
        }
        let is_over = |status: &Status| {
            status
                .scrub
                .as_ref()
                .is_some_and(|it| it.round >= started.round && it.finished_at.is_some())
        };
        let scrub =
            follow(client, "scrubbing", &[WorkKind::Scrub], is_over)?.scrub.unwrap_or(started);
        let status = follow(client, "mending", &[WorkKind::Repair], |it| it.bad_copies == 0)?;
        if scrub.skipped_copies > 0 {
            tracing::warn!(
                "{} copies were not read, since their drives do not answer",
                scrub.skipped_copies
            );
        }
        if self.json {
            output::json(
                &json!({ "scrub": scrub, "lost_files": status.lost_files, "more_lost_files": status.more_lost_files }),
            )?;
        } else {
            say(format!(
                "Checked {}. Bad copies found and mended: {}.",
                Size(scrub.checked_bytes),
                scrub.bad_copies
            ))?;
            show_lost_files(&status)?;
        }
        ensure!(
            status.lost_files.is_empty() && !status.more_lost_files,
            "some bytes could not be mended; `flashweave status` lists the files. Delete them, or write them again"
        );
        Ok(())
    }
}
