//! Writing many whole files: small ones are packed side by side, and created by one commit.

use std::collections::BTreeMap;
use std::rc::Rc;

use flashweave_proto::file_change::Subject;
use flashweave_proto::limits::MAX_BLOB_BYTES;
use flashweave_proto::{Code, Create, CreateMode, Failure, FileChange, Layout, Location};
use flashweave_reactor::Pool;
use futures_util::future::join_all;

use super::commit::{Draft, Run};
use super::{Engine, OpenFile, Result};

/// With the longest paths, this many files still fit one change.
const BATCH_FILES: usize = 512;
const BATCH_BYTES: usize = 16 << 20;

type WholeFile<'a> = (Create, &'a [u8]);

impl Engine {
    /// Creates files with these contents, in order. Each appears whole or not at all.
    pub async fn write_files(self: &Rc<Self>, files: Vec<WholeFile<'_>>) -> Vec<Result<()>> {
        let mut outcomes = Vec::with_capacity(files.len());
        while let Some(rest @ [first, ..]) = files.get(outcomes.len()..) {
            let mut bytes = 0;
            let small = rest.iter().take(BATCH_FILES).take_while(|(_, data)| {
                bytes += Pool::size_for(data.len());
                data.len() < MAX_BLOB_BYTES && bytes <= BATCH_BYTES
            });
            match small.count() {
                0 => outcomes.push(self.write_large(first).await),
                count => outcomes.extend(self.write_small(&rest[..count]).await),
            }
            // The rest would each wait as long, to find the same.
            if let Some(Err(failure)) = outcomes.last().cloned()
                && failure.code() == Code::Unavailable
            {
                outcomes.resize(files.len(), Err(failure));
            }
        }
        outcomes
    }

    async fn write_large(self: &Rc<Self>, (create, data): &WholeFile<'_>) -> Result<()> {
        let file = OpenFile::create(
            self,
            Create { how: CreateMode::Stage.into(), ..create.clone() },
            false,
        )
        .await?;
        file.write_at(0, data).await?;
        file.commit(Some(create.at.clone())).await
    }

    async fn write_small(self: &Rc<Self>, files: &[WholeFile<'_>]) -> Vec<Result<()>> {
        let layouts = self.layouts(files).await;
        // One permit for all, or callers who each held a part of what they need could wait for ever.
        let mut permit =
            self.write_permit(files.iter().map(|(_, data)| Pool::size_for(data.len())).sum()).await;
        let mut draft = |(create, data): &WholeFile<'_>| {
            let stream =
                layouts.get(&parent(&create.at).path).filter(|_| !Run::fits_inode(0, data.len()));
            let stream = stream.cloned().transpose()?.map(|layout| self.pack(layout));
            let runs = (!data.is_empty()).then(|| {
                let mut buffer = self.buffers.take(data.len());
                buffer[..data.len()].copy_from_slice(data);
                let permit = permit.split(buffer.len());
                Run::start(self, 0, buffer, data.len(), permit, stream)
            });
            let change = FileChange {
                subject: Some(Subject::Create(create.clone())),
                ..FileChange::default()
            };
            Ok(Draft::new(change, Vec::from_iter(runs)))
        };
        let drafts: Result<Vec<_>> = files
            .iter()
            .map(|file| {
                draft(file).or_else(|failure: Failure| match failure.code() {
                    Code::Unavailable => Err(failure),
                    _ => Ok(Draft::refused(failure)),
                })
            })
            .collect();
        match async { self.commit(drafts?).await }.await {
            Ok(outcomes) => outcomes.into_iter().map(|outcome| outcome.map(drop)).collect(),
            Err(failure) => vec![Err(failure); files.len()],
        }
    }

    /// By their paths, the layouts of the directories that get files with data to store.
    async fn layouts(&self, files: &[WholeFile<'_>]) -> BTreeMap<Vec<u8>, Result<Layout>> {
        let stored = files.iter().filter(|(_, data)| !Run::fits_inode(0, data.len()));
        let directories: BTreeMap<_, _> =
            stored.map(|(create, _)| parent(&create.at)).map(|at| (at.path.clone(), at)).collect();
        let lookups = directories
            .into_iter()
            .map(async |(path, at)| (path, self.inode(at, true).await.map(|inode| inode.layout)));
        join_all(lookups).await.into_iter().collect()
    }
}

/// The path up to and with its last slash.
fn parent(at: &Location) -> Location {
    let len = at.path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
    Location { base: at.base, path: at.path[..len].to_vec() }
}
