//! Copying into a directory, from any side. Nothing is written through a symlink below it.

use std::collections::{HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::RwLock;

use crate::draft::{self, Draft};
use crate::entry::{Kind, Version};
use crate::lanes::Lanes;
use crate::origin::Origin;
use crate::plan::Task;
use crate::tally::Tally;
use crate::tree::{Arrival, Handle, Tree};

const DIRECTORY_MODE: u32 = 0o755;
/// A copy has another owner, so it never keeps the set-user-id and set-group-id bits.
const MODE_BITS: u32 = 0o777;

pub(crate) struct Receiver<'a> {
    pub(crate) from: &'a dyn Origin,
    pub(crate) to: &'a Tree<'a>,
    pub(crate) modes: &'a HashMap<PathBuf, u32>,
    pub(crate) lanes: &'a Lanes,
    pub(crate) tally: &'a Tally<'a>,
    /// The keys that are known to be directories, and so no symlinks.
    pub(crate) directories: RwLock<HashSet<PathBuf>>,
}

impl Receiver<'_> {
    /// Makes the root and those above it, as far as they are missing.
    pub(crate) fn make_root(&self, path: &Path) -> io::Result<()> {
        let files = self.to.files;
        if files.describe(path, true).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            path.parent().into_iter().try_for_each(|above| self.make_root(above))?;
            unless(ErrorKind::AlreadyExists, files.create_dir(path, DIRECTORY_MODE))?;
        }
        match files.describe(path, true)?.kind {
            Kind::Directory => Ok(()),
            _ => Err(io::Error::other(format!("{} is not a directory", files.show(path)))),
        }
    }

    pub(crate) fn remove(&self, key: &Path) -> io::Result<()> {
        unless(ErrorKind::NotFound, self.to.files.remove(&self.to.path(key)))
    }

    /// Copies small files.
    pub(crate) fn receive_many(&self, tasks: &[&Task]) -> Vec<io::Result<()>> {
        let entries = Vec::from_iter(tasks.iter().map(|task| &task.entry));
        let (mut outcomes, mut files) = (Vec::new(), Vec::new());
        for (task, data) in tasks.iter().zip(self.from.fetch_many(&entries, self.lanes)) {
            let file = data.and_then(|data| Ok((self.prepare(task)?, data)));
            outcomes.push(file.map(|file| files.push(file)));
        }
        let written = self.to.files.write_many(&files, self.lanes);
        outcomes.iter_mut().filter(|it| it.is_ok()).zip(written).for_each(|(it, new)| *it = new);
        _ = self.tally.moved(entries.iter().map(|entry| entry.size).sum());
        outcomes
    }

    /// Copies anything else.
    pub(crate) fn receive(&self, task: &Task) -> io::Result<()> {
        match &task.entry.kind {
            Kind::Directory => self.make_directory(&task.entry.key),
            Kind::Symlink(target) => {
                let Arrival { path, .. } = self.prepare(task)?;
                task.old.iter().try_for_each(|old| self.remove(&old.key))?;
                self.to.files.symlink(target, &path)
            }
            _ => self.receive_large(task),
        }
    }

    fn receive_large(&self, task: &Task) -> io::Result<()> {
        let (parts, arrival) = (self.from.open(&task.entry)?, self.prepare(task)?);
        let (key, files) = (draft::key_for(&task.entry), self.to.files);
        let journal = draft::journal_of(&key);
        let open = |key: &Path| {
            // The cluster would follow it.
            if self.to.find(key)?.is_some_and(|found| found.kind != Kind::File) {
                self.remove(key)?;
            }
            files.open_draft(&self.to.path(key))
        };
        let draft = Draft {
            file: open(&key)?,
            journal: (parts.count() > 1).then(|| open(&journal)).transpose()?,
        };
        let shown = self.from.show(&task.entry.key);
        let filled = parts.gather(&shown, task.entry.size, self.lanes, |index| {
            self.tally.check()?;
            let Some(part) = draft.kept(&*parts, index)? else {
                return draft.fill(&*parts, index, |bytes| self.tally.moved(bytes));
            };
            let bytes = part.range.end - part.range.start;
            self.tally.count(|report| report.resumed_bytes += bytes);
            self.tally.moved(bytes).map(|()| part)
        });
        let Draft { file, journal: open_journal } = draft;
        drop(open_journal);
        if let Err(error) = filled.and_then(|()| file.sync()) {
            drop(file);
            if error.kind() == ErrorKind::InvalidData {
                _ = (self.remove(&journal), self.remove(&key));
            }
            return Err(error);
        }
        if parts.count() > 1 {
            self.remove(&journal)?;
        }
        self.publish(&key, &*file, arrival)
    }

    /// Another run may share the draft, have published it, or have begun a new one under its name.
    /// So it is first taken to a name that is ours alone, and must then be the file that we have filled.
    fn publish(&self, key: &Path, filled: &dyn Handle, arrival: Arrival) -> io::Result<()> {
        let (files, own) = (self.to.files, filled.describe()?);
        let is_own = |path| files.describe(path, false).is_ok_and(|it| it.is_same_inode(&own));
        if !is_own(&arrival.path) {
            unless(ErrorKind::NotFound, files.rename(&self.to.path(key), &arrival.draft))?;
        }
        let found = [&arrival.draft, &arrival.path].into_iter().find(|path| is_own(path)).cloned();
        match found {
            Some(draft) => files.publish(&Arrival { draft, ..arrival }),
            None => {
                unless(ErrorKind::NotFound, files.remove(&arrival.draft))?;
                let shown = files.show(&arrival.path);
                Err(io::Error::other(format!("another run is staging {shown} too")))
            }
        }
    }

    /// Makes way for a file.
    fn prepare(&self, Task { entry, old, .. }: &Task) -> io::Result<Arrival> {
        self.make_directory(entry.key.parent().unwrap_or(&entry.key))?;
        let old_mode = match old.as_ref().map(|old| (&old.kind, old.mode)) {
            Some((Kind::Symlink(_), _)) => self.remove(&entry.key).map(|()| None)?,
            Some((Kind::Directory, _)) => {
                let (from, to) = (self.from.show(&entry.key), self.to.show(&entry.key));
                return Err(io::Error::other(format!("{from} cannot replace the directory {to}")));
            }
            old => old.map(|(_, mode)| mode & MODE_BITS),
        };
        // An object has no mode of its own.
        let is_object = matches!(entry.version, Version::ETag(_));
        let mode = old_mode.filter(|_| is_object).unwrap_or(entry.mode & MODE_BITS);
        Ok(Arrival {
            draft: self.to.path(&draft::private_key_for(entry)),
            path: self.to.path(&entry.key),
            mode,
            changes_mode: old_mode.is_some_and(|old| old != mode),
            modified: entry.modified,
        })
    }

    fn make_directory(&self, key: &Path) -> io::Result<()> {
        const SOUND: &str = "no thread panics while it holds the set";
        let Some(above) = key.parent() else { return Ok(()) };
        if self.directories.read().expect(SOUND).contains(key) {
            return Ok(());
        }
        self.make_directory(above)?;
        let mode = self.modes.get(key).map_or(DIRECTORY_MODE, |mode| mode & MODE_BITS | 0o700);
        match self.to.files.create_dir(&self.to.path(key), mode) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                if self.to.find(key)?.is_none_or(|found| found.kind != Kind::Directory) {
                    return Err(io::Error::other(format!(
                        "{} is a file or a symlink, so nothing is staged below it",
                        self.to.show(key)
                    )));
                }
            }
            made => made?,
        }
        self.directories.write().expect(SOUND).insert(key.to_owned());
        Ok(())
    }
}

fn unless(harmless: ErrorKind, outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == harmless { Ok(()) } else { Err(error) })
}
