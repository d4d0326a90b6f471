//! `top`.

mod panel;
mod screen;

use std::io::{self, IsTerminal};
use std::time::Duration;

use anyhow::{Result, ensure};
use flashweave_client::admin::Monitor;

use crate::connect::{Connection, parse_time};
use crate::output::{self, say};

/// An outage should show, rather than freeze the screen.
const TIMEOUT: Duration = Duration::from_secs(3);

/// Watch the targets, the tenants and the clients
///
/// Tab shows one table at a time, the arrows scroll, s sorts by name or by bandwidth, and q ends it.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  flashweave top --interval 5s")]
pub(crate) struct Top {
    /// How often to look
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse_time)]
    interval: Duration,
    /// Print one interval and end, as it does when its output is no terminal
    #[arg(long)]
    once: bool,
    /// The same, as JSON
    #[arg(long)]
    json: bool,
}

impl Top {
    pub(crate) fn run(&self, connection: &Connection) -> Result<()> {
        let intervals = Duration::from_millis(100)..=Duration::from_secs(3600);
        ensure!(intervals.contains(&self.interval), "--interval must be from 100ms to 1h");
        let is_live = !self.once && !self.json && io::stdout().is_terminal();
        let client = if is_live { connection.hasty_client(TIMEOUT) } else { connection.client() }?;
        let mut monitor = Monitor::default();
        let first = monitor.look(&client)?;
        if is_live {
            let (cluster, interval) = (connection.config()?.1.cluster().to_owned(), self.interval);
            return screen::run(cluster, first, move || {
                std::thread::sleep(interval);
                monitor.look(&client)
            });
        }
        std::thread::sleep(self.interval);
        let activity = monitor.look(&client)?;
        if self.json {
            return output::json(&activity);
        }
        say(panel::summary(&activity))?;
        for panel in panel::all(&activity, false) {
            say("")?;
            panel.lines(usize::MAX).iter().try_for_each(|line| say(line.trim_end()))?;
        }
        Ok(())
    }
}
