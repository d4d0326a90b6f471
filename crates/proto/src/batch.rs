//! The steps of a mount's log, and amounts of quota.

use crate::file_change::Subject;
use crate::piece::Content;
use crate::step::Action;
use crate::{Amount, Batch, FileChange, InodeId, Place, Step};

impl Batch {
    /// Its creations and writes.
    pub fn file_changes(&self) -> impl Iterator<Item = &FileChange> {
        self.steps.iter().filter_map(|step| match &step.action {
            Some(Action::File(file)) => Some(file),
            _ => None,
        })
    }
}

impl Step {
    pub(crate) fn places(&mut self) -> Vec<Place<'_>> {
        let mut places = match &mut self.action {
            Some(Action::File(file)) => file.places().collect(),
            Some(Action::Remove(it)) => vec![Place::Path(&mut it.at)],
            Some(Action::Rename(it)) => vec![Place::Path(&mut it.from), Place::Path(&mut it.to)],
            Some(Action::SetAttributes(it)) => vec![Place::Path(&mut it.at)],
            Some(Action::MarkTorn(it)) => vec![Place::Inode(&mut it.inode)],
            None => Vec::new(),
        };
        places.extend(self.directory.as_mut().map(Place::Inode));
        places
    }

    /// The file that it writes, if that has been closed without waiting for the write.
    pub fn written_behind(&self) -> Option<InodeId> {
        match self.shown_ns.and(self.action.as_ref())? {
            Action::File(FileChange { subject: Some(Subject::Inode(id)), .. }) => Some(*id),
            Action::MarkTorn(it) => Some(it.inode),
            _ => None,
        }
    }

    /// An inode of the fileset that it changes.
    pub fn base(&self) -> Option<InodeId> {
        match self.action.as_ref()? {
            Action::File(file) => file.base(),
            Action::Remove(it) => Some(it.at.base),
            Action::Rename(it) => Some(it.from.base),
            Action::SetAttributes(it) => Some(it.at.base),
            Action::MarkTorn(it) => Some(it.inode),
        }
    }
}

impl FileChange {
    /// The file that it writes, or the directory that the path of its new file starts at.
    pub fn base(&self) -> Option<InodeId> {
        self.subject.as_ref().map(|subject| match subject {
            Subject::Inode(id) => *id,
            Subject::Create(create) => create.at.base,
        })
    }

    /// How many bytes it writes.
    pub fn bytes(&self) -> u64 {
        let lengths = self.pieces.iter().flat_map(|it| &it.content).map(|content| match content {
            Content::Inline(bytes) => bytes.len() as u64,
            Content::Blob(blob) => blob.place.length.into(),
        });
        lengths.sum()
    }
}

impl Amount {
    /// Combines the files of two amounts, and their bytes.
    #[must_use]
    pub fn zip(self, other: Self, how: impl Fn(u64, u64) -> u64) -> Self {
        Self { files: how(self.files, other.files), bytes: how(self.bytes, other.bytes) }
    }

    /// Changes its files and its bytes alike.
    #[must_use]
    pub fn map(self, how: impl Fn(u64) -> u64) -> Self {
        self.zip(self, |it, _| how(it))
    }

    /// The sum of two amounts.
    #[must_use]
    pub fn plus(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }

    /// What is left of it without another amount.
    #[must_use]
    pub fn minus(self, other: Self) -> Self {
        self.zip(other, u64::saturating_sub)
    }

    /// Whether it has at least the files and the bytes of another amount.
    pub fn covers(self, other: Self) -> bool {
        other.minus(self) == Self::default()
    }
}
