//! Removing a tree.

use flashweave_proto::{Code, FileKind, List, Location, Remove};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Engine, Result};

/// Removals in flight, which share Raft's syncs.
const DEPTH: usize = 256;

impl Engine {
    /// Removes a directory and all below it, by inode, so that a rename cannot lead it elsewhere.
    pub async fn remove_tree(&self, at: Location) -> Result<()> {
        // This refuses the root, "..", and whatever is not a directory, before anything is removed.
        let mut unfinished = vec![at];
        while let Some(at) = unfinished.pop() {
            match self.change(Remove { at: at.clone(), directory: true }).await {
                Err(failure) if failure.code() == Code::NotEmpty => {}
                Err(failure) if failure.code() != Code::NotFound || unfinished.is_empty() => {
                    return Err(failure);
                }
                _ => continue,
            }
            let base = self.inode(at.clone(), false).await?.id;
            let entries = self.query(List { at: base.into(), ..List::default() }).await?.entries;
            let (directories, files): (Vec<_>, Vec<_>) =
                entries.into_iter().partition(|entry| entry.inode.kind() == FileKind::Directory);
            let removals = files.into_iter().map(async |entry| {
                match self
                    .change(Remove { at: Location { base, path: entry.name }, directory: false })
                    .await
                {
                    Err(failure) if failure.code() != Code::NotFound => Err(failure),
                    _ => Ok(()),
                }
            });
            stream::iter(removals).buffer_unordered(DEPTH).try_collect::<()>().await?;
            unfinished.push(at);
            unfinished
                .extend(directories.into_iter().map(|entry| Location { base, path: entry.name }));
        }
        Ok(())
    }
}
