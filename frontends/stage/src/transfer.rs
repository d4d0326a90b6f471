//! A run, from its job to its report.

use std::io;
use std::path::Path;

use flashweave_client::Client;

use crate::archive::{self, Archiver};
use crate::entry::Kind;
use crate::lanes::Lanes;
use crate::origin::{Origin, PIECE_BYTES};
use crate::plan::{Plan, Planner, Task};
use crate::receive::Receiver;
use crate::s3::{Bucket, Uploader};
use crate::select::Selection;
use crate::tally::Tally;
use crate::tree::{Folder, Tree};
use crate::{Action, Direction, Event, Job, Outside, Report};

const BATCH_FILES: usize = 256;
const BATCH_BYTES: u64 = 8 << 20;

enum Side<'a> {
    Tree(Tree<'a>),
    Bucket(Box<Bucket>),
}

impl Side<'_> {
    fn origin(&self) -> &dyn Origin {
        match self {
            Self::Tree(tree) => tree,
            Self::Bucket(bucket) => &**bucket,
        }
    }

    fn tree(&self) -> Option<&Tree<'_>> {
        if let Self::Tree(tree) = self { Some(tree) } else { None }
    }
}

/// Carries out a job. A file that fails is counted, and the others go on; but a failure that all would
/// meet ends it, as does an error from `watch`.
pub fn run(
    client: &Client,
    job: &Job,
    watch: impl Fn(Event) -> io::Result<()> + Sync,
) -> io::Result<Report> {
    let tally = Tally::new(&watch);
    let outcome = stage(client, job, &tally);
    // If it was stopped, the tally has the reason.
    tally.finish().and_then(|report| outcome.map(|()| report))
}

fn stage(client: &Client, job: &Job, tally: &Tally<'_>) -> io::Result<()> {
    let (selection, lanes) = (&Selection::new(job)?, &Lanes::new(job.transfers));
    if matches!(job.direction, Direction::Archive(_)) {
        archive::check_removable(client, &job.inside)?;
    }
    let inside = Side::Tree(Tree { files: client, root: job.inside.clone() });
    let outside = match &job.outside {
        Outside::Folder(path) => Side::Tree(Tree { files: &Folder, root: path.clone() }),
        Outside::Bucket { name, prefix } => Side::Bucket(Box::new(Bucket::new(name, prefix, job)?)),
    };
    let (mut from, to) =
        if job.direction == Direction::In { (outside, inside) } else { (inside, outside) };
    let single = match &mut from {
        Side::Tree(tree) => tree.single_file()?,
        Side::Bucket(bucket) => bucket.single_file()?,
    };
    let plan = Planner { job, from: from.origin(), to: to.origin(), selection, lanes, tally }
        .plan(single)?;
    let archiver = from.tree().filter(|_| matches!(job.direction, Direction::Archive(_)));
    let archiver = archiver.map(|from| Archiver {
        client,
        from,
        to: to.origin(),
        folder: to.tree(),
        lanes,
        tally,
    });
    let run = Run { from: &from, archiver, plan, lanes, tally };
    let unchanged = run.plan.tasks.iter().filter(|it| it.is_current && is_counted(it)).count();
    tally.count(|report| report.unchanged_files = unchanged as u64);
    if job.dry_run {
        return run.rehearse();
    }
    run.copy_to(&to)?;
    if let Side::Bucket(bucket) = &from {
        tally.count(|report| report.unverified_files = bucket.unverified());
    }
    Ok(())
}

struct Run<'a> {
    from: &'a Side<'a>,
    archiver: Option<Archiver<'a>>,
    plan: Plan,
    lanes: &'a Lanes,
    tally: &'a Tally<'a>,
}

impl Run<'_> {
    fn rehearse(&self) -> io::Result<()> {
        for task in self.plan.tasks.iter().filter(|task| is_counted(task)) {
            let would = |action| Event::Would(action, self.from.origin().show(&task.entry.key));
            if !task.is_current {
                self.tally.tell(would(Action::Copy))?;
                self.count_copy(task);
            }
            if self.archiver.is_some() {
                self.tally.tell(would(Action::Delete))?;
                self.tally.count(|report| report.deleted_files += 1);
            }
        }
        Ok(())
    }

    fn copy_to(&self, to: &Side<'_>) -> io::Result<()> {
        let &Self { lanes, tally, .. } = self;
        match (self.from, to) {
            (from, Side::Tree(to)) => {
                let (from, modes, directories) = (from.origin(), &self.plan.modes, <_>::default());
                let receiver = Receiver { from, to, modes, lanes, tally, directories };
                receiver.make_root(&to.root)?;
                lanes.map(&self.plan.litter, |key| tally.note(receiver.remove(key)));
                self.copy(|tasks| match tasks {
                    [task] if !is_small(task) => vec![receiver.receive(task)],
                    small => receiver.receive_many(small),
                })
            }
            (Side::Tree(from), Side::Bucket(to)) => {
                let uploader = Uploader { from, to, lanes, tally };
                self.copy(|tasks| match tasks {
                    [task] if !is_small(task) => vec![uploader.upload(&task.entry)],
                    small => {
                        uploader.upload_many(&Vec::from_iter(small.iter().map(|it| &it.entry)))
                    }
                })
            }
            (Side::Bucket(_), Side::Bucket(to)) => {
                Err(io::Error::other(format!("{} is not in the cluster", to.show(Path::new("")))))
            }
        }
    }

    /// `copy` gets small files, or one task of another kind, and has an outcome for each.
    fn copy(&self, copy: impl Fn(&[&Task]) -> Vec<io::Result<()>> + Sync) -> io::Result<()> {
        let passes = |task: &Task| u64::from(!task.is_current) + u64::from(self.archiver.is_some());
        let tasks = self.plan.tasks.iter().filter(|task| passes(task) > 0);
        self.tally.tell(Event::Planned(tasks.clone().map(|it| passes(it) * bytes(it)).sum()))?;
        self.lanes.map(&batches(tasks), |batch| {
            if self.tally.check().is_err() {
                return;
            }
            let (mut done, due): (Vec<&Task>, Vec<_>) = batch.iter().partition(|it| it.is_current);
            for (task, outcome) in due.iter().zip(copy(&due)) {
                if self.tally.note(outcome).is_some() {
                    self.count_copy(task);
                    done.push(task);
                }
            }
            if let Some(archiver) = &self.archiver {
                let archived =
                    self.lanes.map(&done, |it| self.tally.note(archiver.archive(&it.entry)));
                self.tally.count(|it| it.deleted_files += archived.iter().flatten().count() as u64);
            }
        });
        self.tally.check()
    }

    fn count_copy(&self, task: &Task) {
        self.tally.count(|report| {
            report.copied_files += u64::from(is_counted(task));
            report.copied_bytes += bytes(task);
        });
    }
}

fn is_counted(task: &Task) -> bool {
    task.entry.kind != Kind::Directory
}

fn is_small(task: &Task) -> bool {
    task.entry.kind == Kind::File && task.entry.size < PIECE_BYTES as u64
}

fn bytes(task: &Task) -> u64 {
    if task.entry.kind == Kind::File { task.entry.size } else { 0 }
}

/// Small files together, and each other task alone.
fn batches<'a>(tasks: impl Iterator<Item = &'a Task>) -> Vec<Vec<&'a Task>> {
    let (mut batches, mut small, mut small_bytes) = (Vec::new(), Vec::new(), 0);
    for task in tasks {
        if !is_small(task) {
            batches.push(vec![task]);
            continue;
        }
        small.push(task);
        small_bytes += task.entry.size;
        if small.len() == BATCH_FILES || small_bytes >= BATCH_BYTES {
            batches.push(std::mem::take(&mut small));
            small_bytes = 0;
        }
    }
    batches.extend(Some(small).filter(|it| !it.is_empty()));
    batches
}
