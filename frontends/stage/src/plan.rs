//! Listing both sides, and finding what has to be copied.

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::entry::{Entry, Kind, since_1970};
use crate::lanes::Lanes;
use crate::origin::Origin;
use crate::select::Selection;
use crate::tally::Tally;
use crate::{Direction, Event, Job, Outside, draft};

/// One of the source's entries, with what the destination has.
pub(crate) struct Task {
    pub(crate) entry: Entry,
    /// Most have none.
    pub(crate) old: Option<Box<Entry>>,
    pub(crate) is_current: bool,
}

#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) tasks: Vec<Task>,
    /// Those of all the source's directories, whichever run makes them.
    pub(crate) modes: HashMap<PathBuf, u32>,
    /// Drafts and journals that no run will go on with.
    pub(crate) litter: Vec<PathBuf>,
}

pub(crate) struct Planner<'a> {
    pub(crate) job: &'a Job,
    pub(crate) from: &'a dyn Origin,
    pub(crate) to: &'a dyn Origin,
    pub(crate) selection: &'a Selection,
    pub(crate) lanes: &'a Lanes,
    pub(crate) tally: &'a Tally<'a>,
}

impl Planner<'_> {
    /// `single` is the source, if that is one file.
    pub(crate) fn plan(&self, single: Option<Entry>) -> io::Result<Plan> {
        let mut plan = Plan::default();
        let (entries, mut olds, drafts) = match single {
            Some(file) => {
                let olds = self.to.find(&file.key)?.map(|old| (old.key.clone(), old));
                let file = Some(file).filter(|it| self.selection.takes(it));
                (Vec::from_iter(file), HashMap::from_iter(olds), Vec::new())
            }
            None => {
                let entries = self.list_source(&mut plan.modes)?;
                let (olds, drafts) = self.list_destination(&entries)?;
                (entries, olds, drafts)
            }
        };
        let task = |entry: Entry| Task {
            old: olds.remove(&entry.key).map(Box::new),
            entry,
            is_current: false,
        };
        let tasks = Vec::from_iter(entries.into_iter().map(task));
        let verdicts = self.lanes.map(&tasks, |task| self.tally.note(self.is_current(task)));
        let judged =
            |(task, verdict): (Task, Option<bool>)| Some(Task { is_current: verdict?, ..task });
        plan.tasks = tasks.into_iter().zip(verdicts).filter_map(judged).collect();
        plan.litter = litter(drafts, &plan.tasks);
        self.tally.check().map(|()| plan)
    }

    fn list_source(&self, modes: &mut HashMap<PathBuf, u32>) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        self.from.walk(&|it| self.selection.enters(it), &mut |entry| {
            if let Some(entry) = self.tally.note(entry) {
                if entry.kind == Kind::Directory {
                    modes.insert(entry.key.clone(), entry.mode);
                }
                if self.selection.takes(&entry) && draft::family_of(&entry.key).is_none() {
                    entries.push(entry);
                }
            }
            self.tally.tell(Event::Listed(1))
        })?;
        Ok(entries)
    }

    /// What it has under these entries' keys, and the keys of its drafts and journals.
    fn list_destination(
        &self,
        entries: &[Entry],
    ) -> io::Result<(HashMap<PathBuf, Entry>, Vec<PathBuf>)> {
        let wanted: HashSet<&Path> = entries.iter().flat_map(|it| it.key.ancestors()).collect();
        let (mut olds, mut drafts) = (HashMap::new(), Vec::new());
        let listed = self.to.walk(&|it| wanted.contains(it), &mut |old| {
            match old? {
                old if matches!(old.kind, Kind::Refused(_)) => {}
                old if wanted.contains(&*old.key) => drop(olds.insert(old.key.clone(), old)),
                old if draft::family_of(&old.key).is_some() => drafts.push(old.key),
                _ => {}
            }
            self.tally.tell(Event::Listed(1))
        });
        match listed {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Ok((olds, drafts)),
        }
    }

    fn is_current(&self, Task { entry, old, .. }: &Task) -> io::Result<bool> {
        self.tally.check()?;
        let obstacle = match (&entry.kind, &self.job.outside) {
            (Kind::Refused(why), _) => Some(*why),
            (Kind::Symlink(_), Outside::Bucket { .. }) => Some("S3 has no symlinks"),
            _ => None,
        };
        if let Some(why) = obstacle {
            return Err(io::Error::other(format!(
                "{} is not staged: {why}. --exclude leaves it out",
                self.from.show(&entry.key)
            )));
        }
        let Some(old) = old else { return Ok(false) };
        let is_current = old.kind == entry.kind
            && (entry.kind != Kind::File
                || entry.size == old.size && self.has_same_time(entry, old)?);
        if !is_current && matches!(self.job.direction, Direction::Archive(_)) && !self.job.overwrite
        {
            return Err(io::Error::other(format!(
                "{} is kept: {} is another version, and may be the only copy of that. --overwrite replaces it",
                self.from.show(&entry.key),
                self.to.show(&entry.key)
            )));
        }
        Ok(is_current)
    }

    fn has_same_time(&self, entry: &Entry, old: &Entry) -> io::Result<bool> {
        // Some file systems, such as Lustre, keep only whole seconds.
        let is_to_folder =
            self.job.direction != Direction::In && matches!(self.job.outside, Outside::Folder(_));
        let second = entry.modified - Duration::new(0, since_1970(entry.modified).subsec_nanos());
        Ok(old.modified == entry.modified
            || is_to_folder && old.modified == second
            || self.to.recorded_time(old)? == Some(entry.modified)
            || self.from.recorded_time(entry)? == Some(old.modified))
    }
}

/// The drafts of these tasks' files, but for those that they will go on with.
fn litter(drafts: Vec<PathBuf>, tasks: &[Task]) -> Vec<PathBuf> {
    let mut families = HashMap::<_, Vec<_>>::new();
    drafts.into_iter().for_each(|it| families.entry(draft::family_of(&it)).or_default().push(it));
    let mut litter = Vec::new();
    for task in tasks {
        if families.is_empty() {
            break;
        }
        let drafts = families.remove(&Some(draft::family_for(&task.entry))).unwrap_or_default();
        litter.extend(drafts.into_iter().filter(|key| {
            task.is_current || key.with_extension("") != draft::key_for(&task.entry)
        }));
    }
    litter
}
