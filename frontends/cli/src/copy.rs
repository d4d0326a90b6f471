//! `cp`.

use std::io::ErrorKind;
use std::mem;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use flashweave_client::Client;
use indicatif::ProgressBar;

use crate::connect::Connection;
use crate::interrupt;
use crate::output::{self, Failures};
use crate::place::{Destination, Place};
use crate::side::{Info, Kind, Local, Side, Whole};

/// Files below this size go in batches, which share their round trips and their commit.
const SMALL_BYTES: u64 = 4 << 20;
const BATCH_BYTES: u64 = 16 << 20;
const BATCH_FILES: usize = 512;
/// A run of zeros of this length becomes a hole.
const HOLE_BYTES: usize = 1 << 20;

/// Copy files into, out of, or within the cluster
///
/// A file appears whole or not at all, and in the cluster it is durable when the command ends.
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  flashweave cp -r ./imagenet fw:/datasets/\n  flashweave cp fw:/runs/7/latest.pt ."
)]
pub(crate) struct Cp {
    /// Copy directories with all that is in them, and symlinks as symlinks
    #[arg(short, short_alias = 'R', long)]
    recursive: bool,
    /// Keep the permission bits and modification times of files and directories, but not owners
    #[arg(short, long)]
    preserve: bool,
    /// The same as -r -p
    #[arg(short, long)]
    archive: bool,
    /// Share the data instead of copying it. The source is in DEST's fileset, or in one of its snapshots
    #[arg(long, visible_alias = "clone")]
    reflink: bool,
    /// Accepted for habit's sake
    #[arg(short, hide = true)]
    force: bool,
    /// Take DEST as the new name, even if it is a directory's
    #[arg(short = 'T', long)]
    no_target_directory: bool,
    /// Local paths, or fw:/path
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<Place>,
    /// The copy's name, or a directory to put it in
    dest: Place,
}

impl Cp {
    pub(crate) fn run(&self, connection: &Connection) -> Result<()> {
        let Self { sources, dest, .. } = self;
        ensure!(
            dest.in_cluster || sources.iter().all(|source| source.in_cluster),
            "neither side is in the cluster, whose paths are written fw:/path"
        );
        ensure!(
            !self.reflink || sources.iter().chain([dest]).all(|it| it.in_cluster),
            "--reflink needs both sides in the cluster, whose paths are written fw:/path"
        );
        let client = connection.client()?;
        let side = |place: &Place| -> &dyn Side {
            if place.in_cluster { &client } else { &Local { sync: false } }
        };
        let umask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
        rustix::process::umask(umask);
        interrupt::catch()?;
        let to = side(dest);
        let into = !self.no_target_directory
            && existing(to, &dest.path)?.is_some_and(|info| info.kind == Kind::Directory);
        let mut destination =
            Destination::new(&dest.path, &to.show(&dest.path), into, sources.len())?;
        let mut copier = Copier {
            cloner: self.reflink.then_some(&client),
            from: to,
            to,
            recursive: self.recursive || self.archive,
            preserve: self.preserve || self.archive,
            umask: umask.as_raw_mode(),
            batch: Vec::new(),
            batch_bytes: 0,
            directories: Vec::new(),
            failures: Failures::default(),
            progress: output::progress(None),
        };
        for group in sources.chunk_by(|a, b| a.in_cluster == b.in_cluster) {
            copier.from = side(&group[0]);
            for source in group {
                let copied = copier.copy_argument(
                    &source.path,
                    &mut destination,
                    source.in_cluster == dest.in_cluster,
                );
                copier.note(copied)?;
            }
            copier.finish()?;
        }
        copier.failures.finish()
    }
}

/// What a path leads to, if anything.
fn existing(side: &dyn Side, path: &Path) -> Result<Option<Info>> {
    match side.info(path, true) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        found => Ok(Some(found?)),
    }
}

struct Job {
    source: PathBuf,
    dest: PathBuf,
    info: Info,
}

struct Copier<'a> {
    cloner: Option<&'a Client>,
    from: &'a dyn Side,
    to: &'a dyn Side,
    recursive: bool,
    preserve: bool,
    umask: u32,
    batch: Vec<Job>,
    batch_bytes: u64,
    /// Those that get their mode or time only when their files are in.
    directories: Vec<Job>,
    failures: Failures,
    progress: ProgressBar,
}

impl Copier<'_> {
    fn copy_argument(
        &mut self,
        source: &Path,
        destination: &mut Destination<'_>,
        same_side: bool,
    ) -> Result<()> {
        let mut info = self.from.info(source, !self.recursive)?;
        ensure!(
            self.recursive || info.kind != Kind::Directory,
            "{} is a directory; -r copies it with all that is in it",
            self.from.show(source)
        );
        let dest = destination.claim(source)?;
        match info.kind {
            Kind::Directory => destination.share(&dest),
            Kind::Symlink(_) => {}
            _ => {
                let is_link = self
                    .to
                    .info(&dest, false)
                    .is_ok_and(|old| matches!(old.kind, Kind::Symlink(_)));
                ensure!(
                    !is_link || existing(self.to, &dest)?.is_some(),
                    "{} is a dangling symlink, and is not written through",
                    self.to.show(&dest)
                );
            }
        }
        if same_side {
            self.check_apart(source, &info, &dest)?;
        }
        // Alone on the command line, a pipe or a device is something to read.
        if info.kind == Kind::Special && !self.recursive {
            (info.kind, info.size) = (Kind::File, u64::MAX);
        } else if info.kind == Kind::File
            && self.progress.position() == 0
            && info.size >= SMALL_BYTES
        {
            self.progress = output::progress(Some(info.size));
        }
        self.copy(Job { source: source.to_owned(), dest, info })
    }

    /// Refuses to copy a file onto itself, or a directory into itself.
    fn check_apart(&self, source: &Path, info: &Info, dest: &Path) -> Result<()> {
        let mut at = existing(self.to, dest)?;
        let mut path = dest.to_owned();
        if info.kind == Kind::Directory && at.is_none() {
            path.pop();
            at = existing(self.to, &path)?;
        }
        while let Some(here) = at {
            ensure!(
                here.inode != info.inode,
                "cannot copy {} onto or into itself, as {}",
                self.from.show(source),
                self.to.show(dest)
            );
            path.push("..");
            let goes_on = info.kind == Kind::Directory && here.kind == Kind::Directory;
            at = if goes_on {
                existing(self.to, &path)?.filter(|above| above.inode != here.inode)
            } else {
                None
            };
        }
        Ok(())
    }

    fn copy(&mut self, job: Job) -> Result<()> {
        interrupt::check()?;
        match &job.info.kind {
            Kind::Directory => self.copy_directory(job),
            Kind::Symlink(target) => match self.to.symlink(target, &job.dest) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(self
                    .to
                    .remove_file(&job.dest)
                    .and_then(|()| self.to.symlink(target, &job.dest))?),
                made => Ok(made?),
            },
            Kind::Special => bail!(
                "{} is a device, a pipe or a socket, which cp does not copy",
                self.from.show(&job.source)
            ),
            Kind::File if job.info.size >= SMALL_BYTES && self.cloner.is_none() => {
                self.copy_large(&job)
            }
            Kind::File => {
                self.batch_bytes = self.batch_bytes.saturating_add(job.info.size);
                self.batch.push(job);
                if self.batch.len() == BATCH_FILES || self.batch_bytes >= BATCH_BYTES {
                    self.copy_batch()
                } else {
                    Ok(())
                }
            }
        }
    }

    fn copy_directory(&mut self, mut job: Job) -> Result<()> {
        let mode = self.mode(&job.info);
        let created = match self.to.create_dir(&job.dest, mode | 0o700) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                let is_directory =
                    existing(self.to, &job.dest)?.is_some_and(|info| info.kind == Kind::Directory);
                ensure!(
                    is_directory,
                    "{} is not a directory, so a directory cannot be copied over it",
                    self.to.show(&job.dest)
                );
                false
            }
            made => made.map(|()| true)?,
        };
        for (name, info) in self.from.list(&job.source)? {
            let copied =
                self.copy(Job { source: job.source.join(&name), dest: job.dest.join(name), info });
            self.note(copied)?;
        }
        if self.preserve || created && mode & 0o700 != 0o700 {
            job.info.mode = mode;
            self.directories.push(job);
        }
        Ok(())
    }

    fn copy_large(&mut self, job: &Job) -> Result<()> {
        let mut reader = self.from.open(&job.source)?;
        let mut writer = self.to.create(&job.dest, self.mode(&job.info))?;
        let mut position = reader.skip_hole(0)?;
        self.progress.inc(position);
        while let data @ [_, ..] = reader.fill_buf()? {
            interrupt::check()?;
            let len = data.len();
            for (part, offset) in data.chunks(HOLE_BYTES).zip((position..).step_by(HOLE_BYTES)) {
                if part.len() < HOLE_BYTES || part.chunks(4096).any(|block| *block != [0; 4096]) {
                    writer.write_at(part, offset)?;
                }
            }
            reader.consume(len);
            let next = reader.skip_hole(position + len as u64)?;
            self.progress.inc(next - mem::replace(&mut position, next));
        }
        interrupt::check()?;
        writer.finish(position)?;
        self.keep_attributes(job)
    }

    fn copy_batch(&mut self) -> Result<()> {
        let jobs = mem::take(&mut self.batch);
        self.progress.inc(mem::take(&mut self.batch_bytes));
        if let Some(client) = self.cloner {
            let pairs = Vec::from_iter(jobs.iter().map(|job| (&job.source, &job.dest)));
            return self.finish_files(jobs.iter().zip(client.clone_files(&pairs)));
        }
        let contents =
            self.from.read_many(&jobs.iter().map(|job| job.source.as_path()).collect::<Vec<_>>());
        let mut read = Vec::new();
        for (job, content) in jobs.iter().zip(contents) {
            read.extend(self.note(content.map_err(Into::into))?.map(|data| (job, data)));
        }
        let files: Vec<_> = read
            .iter()
            .map(|(job, data)| Whole { path: &job.dest, data, mode: self.mode(&job.info) })
            .collect();
        self.finish_files(read.iter().map(|(job, _)| *job).zip(self.to.write_many(&files)))
    }

    fn finish_files<'j>(
        &mut self,
        outcomes: impl Iterator<Item = (&'j Job, Result<(), impl Into<anyhow::Error>>)>,
    ) -> Result<()> {
        for (job, written) in outcomes {
            let finished = written.map_err(Into::into).and_then(|()| self.keep_attributes(job));
            self.note(finished)?;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.copy_batch()?;
        for job in mem::take(&mut self.directories) {
            let kept = if self.preserve {
                self.keep_attributes(&job)
            } else {
                self.to.set_mode(&job.dest, job.info.mode).map_err(Into::into)
            };
            self.note(kept)?;
        }
        Ok(())
    }

    fn keep_attributes(&self, job: &Job) -> Result<()> {
        if self.preserve {
            self.to.set_modified(&job.dest, job.info.modified)?;
            self.to.set_mode(&job.dest, self.mode(&job.info))?;
        }
        Ok(())
    }

    /// The copy has another owner, so it never keeps the set-user-id and set-group-id bits.
    fn mode(&self, info: &Info) -> u32 {
        if self.preserve { info.mode & 0o1777 } else { info.mode & 0o777 & !self.umask }
    }

    fn note<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Ok(output) => Ok(Some(output)),
            Err(error) => self.progress.suspend(|| self.failures.note(Err(error))),
        }
    }
}
