//! The shard map, and the places in the tree that a call names.

use std::collections::BTreeSet;

use crate::file_change::Subject;
use crate::fileset_step::Action;
use crate::fileset_work::Task;
use crate::{
    Call, Cluster, ClusterMap, Code, Failure, FileChange, FileKind, Fileset, FilesetCounts,
    FilesetId, FilesetWork, GroupId, Inode, InodeId, Location, Segment, Step, TenantId, WorkStage,
};

impl GroupId {
    /// The shard that people know by this number. The first is 1.
    pub fn shard(number: u32) -> Self {
        (Self::REGISTRY.value + u64::from(number)).into()
    }

    /// A shard's number for people.
    pub fn number(self) -> u64 {
        self.value.saturating_sub(Self::REGISTRY.value)
    }

    /// In the names of its files, and in metrics.
    pub fn name(self) -> String {
        match self {
            Self::REGISTRY => "registry".into(),
            Self::ROOT_SHARD => "shard".into(),
            further => format!("shard{}", further.number()),
        }
    }
}

impl From<TenantId> for FilesetId {
    /// The tenant's root.
    fn from(tenant: TenantId) -> Self {
        tenant.value.into()
    }
}

impl FilesetId {
    /// As a segment's record has it.
    pub fn stored(self, tenant: TenantId) -> Option<Self> {
        (self != tenant.into()).then_some(self)
    }

    /// The tenant whose root it is, if it is any's.
    pub fn as_tenant(self) -> TenantId {
        self.value.into()
    }
}

impl Segment {
    /// The fileset that all of its blobs belong to.
    pub fn owner(&self) -> FilesetId {
        self.fileset.unwrap_or_else(|| self.tenant().into())
    }
}

impl Inode {
    /// What one fileset knows of another's root.
    pub fn junction(root: InodeId) -> Self {
        Self { id: root, kind: FileKind::Directory.into(), links: 2, ..Self::default() }
    }
}

impl Cluster {
    /// The shards that serve.
    pub fn shard_ids(&self) -> impl Iterator<Item = GroupId> + use<> {
        (1..=self.shards()).map(GroupId::shard)
    }

    /// The filesets that are not tenants' roots.
    pub fn nested(&self) -> impl Iterator<Item = &Fileset> {
        self.filesets.iter().filter(|it| it.path.is_some())
    }

    /// One of those. They are listed in the order of their numbers.
    pub fn fileset(&self, id: FilesetId) -> Option<&Fileset> {
        let at = self.filesets.binary_search_by_key(&id.root(), |it| it.root).ok()?;
        Some(&self.filesets[at]).filter(|it| it.path.is_some())
    }

    /// The change to the filesets that is under way.
    pub fn pending_work(&self) -> Option<&FilesetWork> {
        self.work.as_ref().filter(|it| it.stage() != WorkStage::Ended)
    }

    /// Whether a fileset is known to have been between shards, at some time from `earlier` until now.
    /// What goes through the shards one by one may then have missed it.
    pub fn has_moves_since(&self, earlier: &Self) -> bool {
        let is_move = |work: &FilesetWork| matches!(work.task, Some(Task::MoveTo(_)));
        let is_new =
            |work: &&FilesetWork| Some(work.serial) > earlier.work.as_ref().map(|it| it.serial);
        let has_moved = |now: &Fileset| {
            earlier.fileset(now.root.fileset()).is_some_and(|then| then.shard != now.shard)
        };
        earlier.pending_work().is_some_and(is_move)
            || self.work.iter().filter(is_new).any(is_move)
            || self.nested().any(has_moved)
            || self.moves != earlier.moves
    }
}

impl ClusterMap {
    /// The shards in which a tenant has filesets below its root.
    pub fn shards_of(&self, tenant: TenantId) -> BTreeSet<GroupId> {
        let counts = self.fileset_counts.iter().filter(|it| it.tenant == tenant);
        let counted = counts.flat_map(|it| it.by_shard.iter().zip(1..)).filter(|it| *it.0 > 0);
        let listed = self.cluster.nested().filter(|it| it.tenant == Some(tenant));
        counted.map(|(_, number)| GroupId::shard(number)).chain(listed.map(|it| it.shard)).collect()
    }
}

impl FilesetCounts {
    /// Over all shards.
    pub fn total(&self) -> usize {
        self.by_shard.iter().map(|&count| count as usize).sum()
    }
}

impl Fileset {
    /// What is left of a path from the tenant's root, if it starts with this fileset's.
    pub fn rest_of<'a>(&self, path: &'a [u8]) -> Option<&'a [u8]> {
        match path.strip_prefix(self.path.as_deref()?)? {
            [] => Some(&[]),
            [b'/', rest @ ..] => Some(rest),
            _ => None,
        }
    }
}

impl Action {
    /// Its place among a work's steps.
    pub fn rank(&self) -> u32 {
        match self {
            Self::Graft(_) | Self::Dissolve(_) | Self::Freeze(_) => 1,
            Self::MakeRoot(_) | Self::Prune(_) | Self::Arrive(_) => 2,
            Self::Adopt(_) => 3,
            Self::Leave(_) => 4,
            Self::Release(_) => 5,
            Self::Settle(_) => 6,
        }
    }
}

impl Failure {
    /// Sends the caller on to another fileset.
    pub fn elsewhere(onward: Location) -> Self {
        Self { onward: Some(onward), ..Code::Elsewhere.into() }
    }
}

/// An inode or a path that a call names.
pub enum Place<'a> {
    /// An inode.
    Inode(&'a mut InodeId),
    /// A path.
    Path(&'a mut Location),
}

impl Place<'_> {
    /// The inode, or where the path starts.
    pub fn base(&mut self) -> &mut InodeId {
        match self {
            Self::Inode(inode) => inode,
            Self::Path(at) => &mut at.base,
        }
    }
}

impl FileChange {
    /// What it changes, and then the name that it gives.
    pub fn places(&mut self) -> impl Iterator<Item = Place<'_>> {
        let subject = self.subject.as_mut().map(|subject| match subject {
            Subject::Inode(id) => Place::Inode(id),
            Subject::Create(create) => Place::Path(&mut create.at),
        });
        subject.into_iter().chain(self.publish.as_mut().map(Place::Path))
    }
}

impl Call {
    /// All that it names in the tree. Clients route by these, and `fsd` confines callers by them.
    pub fn places(&mut self) -> Vec<Place<'_>> {
        use Place::{Inode, Path};
        match self {
            Self::Lookup(it) => vec![Path(&mut it.at)],
            Self::List(it) => vec![Path(&mut it.at)],
            Self::Describe(it) => vec![Inode(&mut it.inode)],
            Self::ReserveInodes(it) => vec![Inode(&mut it.beside)],
            Self::GetChanges(it) => vec![Inode(&mut it.root)],
            Self::GetXattrs(it) => vec![Inode(&mut it.inode)],
            Self::TestLock(it) => vec![Inode(&mut it.inode)],
            Self::SetLock(it) => vec![Inode(&mut it.inode)],
            Self::Commit(it) => it.files.iter_mut().flat_map(FileChange::places).collect(),
            Self::Delegate(it) => vec![Inode(&mut it.directory)],
            Self::Batch(it) => it.steps.iter_mut().flat_map(Step::places).collect(),
            Self::Truncate(it) => vec![Inode(&mut it.inode)],
            Self::Allocate(it) => vec![Inode(&mut it.inode)],
            Self::CloneRange(it) => vec![Inode(&mut it.from), Inode(&mut it.to)],
            Self::MarkTorn(it) => vec![Inode(&mut it.inode)],
            Self::Discard(it) => vec![Inode(&mut it.inode)],
            Self::Link(it) => vec![Inode(&mut it.inode), Path(&mut it.to)],
            Self::Remove(it) => vec![Path(&mut it.at)],
            Self::RemoveUnchanged(it) => vec![Path(&mut it.at), Inode(&mut it.inode)],
            Self::Rename(it) => vec![Path(&mut it.from), Path(&mut it.to)],
            Self::SetAttributes(it) => vec![Path(&mut it.at)],
            Self::SetLayout(it) => vec![Path(&mut it.at)],
            Self::SetXattr(it) => vec![Inode(&mut it.inode)],
            Self::Rewrite(it) => vec![Inode(&mut it.inode)],
            Self::CreateSnapshot(it) => vec![Path(&mut it.at)],
            Self::DeleteSnapshot(it) => vec![Path(&mut it.at)],
            Self::ScheduleSnapshots(it) => vec![Path(&mut it.at)],
            Self::ListSnapshots(it) => vec![Path(&mut it.at)],
            _ => Vec::new(),
        }
    }
}
