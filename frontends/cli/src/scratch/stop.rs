//! `scratch stop`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use flashweave_stage::Report;
use serde::Serialize;

use super::crew::Crew;
use super::launch::Launch;
use super::plan;
use super::talk::{Answer, Found, Request, Site};
use crate::interrupt;
use crate::output::{self, say, shell_word};

/// Stop a scratch file system, and delete all that is in it
///
/// It takes the --dir, --hosts and --name that start was given. What the plan lists is staged out
/// first; if that fails, nothing is deleted. It also removes what is left after a crash.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  flashweave scratch stop --dir /nvme --hosts nodes.txt")]
pub(crate) struct Stop {
    #[command(flatten)]
    launch: Launch,
    /// Stage nothing out
    #[arg(long)]
    discard: bool,
    /// Wait until Slurm's epilog has begun on each host, so that the job writes no more
    #[arg(long, hide = true)]
    after_epilog: bool,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Stopped {
    /// The hosts that it was removed from.
    stopped: Vec<String>,
    /// Those that may still have some of it.
    left: BTreeSet<String>,
    staged: Option<Report>,
}

impl Stop {
    pub(super) fn run(self) -> Result<()> {
        let (site, hosts) = (self.launch.site()?, self.launch.hosts()?);
        interrupt::catch()?;
        let mut crew = Crew::launch(&self.launch, hosts)?;
        let outcome = self.lead(&mut crew, &site);
        crew.dismiss();
        let stopped = outcome?;
        self.report(&site, &stopped)?;
        let left = Vec::from_iter(stopped.left).join(", ");
        let how = if stopped.staged.is_some() {
            ", with --discard, since the results are saved"
        } else {
            ""
        };
        ensure!(left.is_empty(), "it may be left on {left}; run this again for them{how}");
        Ok(())
    }

    /// A host that fails does not keep the others from being cleaned.
    fn lead(&self, crew: &mut Crew, site: &Site) -> Result<Stopped> {
        let (after_epilog, patience) = (self.after_epilog, self.launch.patience());
        let greeted = crew.greet(false)?;
        let open = |index| (index, Request::Open { site: site.clone(), after_epilog, patience });
        let opened = crew.ask("looking for it", crew.sift(greeted).into_keys().map(open), false)?;
        let (mut found, mut clean) = (BTreeMap::new(), Vec::new());
        for (index, answer) in crew.sift(opened) {
            match answer {
                Answer::Opened(Some(scratch)) => drop(found.insert(index, scratch)),
                _ => clean.push(crew.hosts[index].clone()),
            }
        }
        let staged = match found.values().find(|it| it.has_results && !self.discard) {
            Some(first) => Some(self.stage_out(crew, &found).with_context(|| kept(first))?),
            None => None,
        };
        let removed = crew.ask("removing", found.keys().map(|&it| (it, Request::Remove)), false)?;
        let stopped = Vec::from_iter(crew.sift(removed).keys().map(|&it| crew.hosts[it].clone()));
        // A host may go by another name than at the start, so only a shortfall counts.
        let started_on =
            found.values().map(|it| &it.hosts).filter(|it| it.len() > crew.hosts.len());
        let mut left = BTreeSet::from_iter(crew.hosts.iter().chain(started_on.flatten()).cloned());
        left.retain(|host| !stopped.contains(host) && !clean.contains(host));
        Ok(Stopped { stopped, left, staged })
    }

    /// The hosts that still work share all files among them.
    fn stage_out(&self, crew: &mut Crew, found: &BTreeMap<usize, Found>) -> Result<Report> {
        let revive = |&index| (index, Request::Revive { patience: self.launch.patience() });
        let revived = crew.ask("checking the daemons", found.keys().map(revive), false)?;
        let able =
            Vec::from_iter(crew.sift(revived).into_keys().filter(|it| found[it].has_results));
        ensure!(!able.is_empty(), "no host can reach its files");
        let requests = (able.iter().enumerate())
            .map(|(at, &index)| (index, Request::StageOut(self.launch.portion(at, able.len()))));
        let outcomes = crew.ask("staging out", requests, false)?;
        Ok(plan::total(crew.all_of(outcomes)?))
    }

    fn report(&self, site: &Site, stopped: &Stopped) -> Result<()> {
        if self.json {
            return output::json(stopped);
        }
        stopped.staged.iter().try_for_each(|report| say(plan::summary("out", report)))?;
        let (name, dirs) = (&site.name, site.dirs.iter().map(|dir| dir.to_string_lossy()));
        match stopped.stopped.len() {
            0 if !stopped.left.is_empty() => Ok(()),
            0 => say(format!(
                "No host has scratch {name} in {}. Each scratch has a folder in its --dir, named \
                 flashweave-scratch-UID-NAME.",
                Vec::from_iter(dirs).join(", ")
            )),
            1 => say(format!("Removed scratch {name} from {}.", stopped.stopped[0])),
            count => say(format!("Removed scratch {name} from {count} hosts.")),
        }
    }
}

fn kept(found: &Found) -> String {
    format!(
        "the results are not staged out, so the scratch is kept. Mend the cause and run this again; or \
         copy them on one of its hosts, with `flashweave --cluster {} stage out`, and then pass --discard.\nThe cause",
        shell_word(&found.cluster_file.to_string_lossy())
    )
}
