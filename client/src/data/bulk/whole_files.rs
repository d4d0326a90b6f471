//! Writing many whole files: small ones are packed side by side, and created by one commit.

use std::collections::BTreeMap;
use std::rc::Rc;

use flashweave_proto::file_change::Subject;
use flashweave_proto::limits::{MAX_BLOB_BYTES, MAX_PATH_BYTES};
use flashweave_proto::{
    Code, Create, CreateMode, Failure, FileChange, FilesetId, Inode, InodeId, Location,
};
use flashweave_reactor::Pool;
use futures_util::future::join_all;

use crate::data::file::DataPath;
use crate::data::write::{Draft, Run};
use crate::meta::{Journey, MetaClient, Result};

/// With the longest paths, this many files still fit one change.
const BATCH_FILES: usize = 512;
const BATCH_BYTES: usize = 16 << 20;

/// A file's creation, and its contents.
pub(crate) type WholeFile<'a> = (Create, &'a [u8]);

/// Creates files with these contents, in order. Each appears whole or not at all.
pub(crate) async fn write_files(
    data: &Rc<DataPath>,
    mut files: Vec<WholeFile<'_>>,
) -> Vec<Result<()>> {
    let mut outcomes = Vec::with_capacity(files.len());
    while let Some(rest @ [_, ..]) = files.get_mut(outcomes.len()..) {
        let shortened = data.meta().shorten(&mut rest[0].0.at).await;
        let (fileset, mut bytes) = (data.meta().aim(&mut rest[0].0.at), 0);
        let small = rest.iter_mut().take(BATCH_FILES).map(|(create, contents)| {
            bytes += Pool::size_for(contents.len());
            contents.len() < MAX_BLOB_BYTES
                && bytes <= BATCH_BYTES
                && create.at.path.len() <= MAX_PATH_BYTES
                && data.meta().aim(&mut create.at) == fileset
        });
        match small.take_while(|&fits| fits).count() {
            _ if shortened.is_err() => outcomes.push(shortened),
            0 => outcomes.push(write_large(data, &rest[0]).await),
            count => outcomes.extend(write_following(data, fileset, &mut rest[..count]).await),
        }
        // In an outage, each of the remaining files would wait as long only to fail too.
        if let Some(Err(failure)) = outcomes.last().cloned()
            && failure.code() == Code::Unavailable
        {
            outcomes.resize(files.len(), Err(failure));
        }
    }
    outcomes
}

async fn write_large(data: &Rc<DataPath>, (create, contents): &WholeFile<'_>) -> Result<()> {
    let file =
        data.create(Create { how: CreateMode::Stage.into(), ..create.clone() }, false).await?;
    file.write_at(0, contents).await?;
    file.commit(Some(create.at.clone())).await
}

/// Writes small files, and then those of them again whose paths have led out of the fileset.
async fn write_following(
    data: &Rc<DataPath>,
    fileset: FilesetId,
    files: &mut [WholeFile<'_>],
) -> Vec<Result<()>> {
    let mut outcomes = write_small(data, fileset, files).await;
    let mut strays: Vec<_> = (0..files.len())
        .filter(|&it| outcomes[it].is_err())
        .map(|it| (it, Journey::default()))
        .collect();
    while !strays.is_empty() {
        let mut by_fileset = BTreeMap::<_, Vec<_>>::new();
        for (number, mut journey) in std::mem::take(&mut strays) {
            let (at, Err(failure)) = (&mut files[number].0.at, outcomes[number].clone()) else {
                continue;
            };
            outcomes[number] = data.meta().redirect(at, failure, &mut journey).await;
            if outcomes[number].is_ok() {
                by_fileset.entry(data.meta().aim(at)).or_default().push(number);
                strays.push((number, journey));
            }
        }
        for (fileset, numbers) in by_fileset {
            let again = Vec::from_iter(numbers.iter().map(|&it| files[it].clone()));
            for (number, outcome) in
                numbers.into_iter().zip(write_small(data, fileset, &again).await)
            {
                outcomes[number] = outcome;
            }
        }
    }
    outcomes
}

async fn write_small(
    data: &Rc<DataPath>,
    fileset: FilesetId,
    files: &[WholeFile<'_>],
) -> Vec<Result<()>> {
    let directories = directories(data.meta(), files).await;
    // One permit for all, or callers who each held a part of what they need could wait for ever.
    let mut permit = data
        .write_permit(files.iter().map(|(_, contents)| Pool::size_for(contents.len())).sum())
        .await;
    let mut draft = |(create, contents): &WholeFile<'_>| {
        let (above, name) = split(&create.at);
        let directory = directories.get(&above).filter(|_| !Run::fits_inode(0, contents.len()));
        let stream = match directory {
            Some(Err(failure)) => return Err(failure.clone()),
            // The directory is in another fileset, and the file's data must lie in that one's segments.
            Some(Ok(it)) if it.id.fileset() != fileset => {
                return Err(Failure::elsewhere(Location { base: it.id, path: name.to_vec() }));
            }
            Some(Ok(it)) => Some(data.committer().shared_stream(fileset, it.layout.clone())),
            None => None,
        };
        let runs = (!contents.is_empty()).then(|| {
            let mut buffer = data.buffers().take(contents.len());
            buffer[..contents.len()].copy_from_slice(contents);
            let permit = permit.split(buffer.len());
            data.committer().start_run(0, buffer, contents.len(), permit, stream, false)
        });
        let change =
            FileChange { subject: Some(Subject::Create(create.clone())), ..FileChange::default() };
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
    match async { data.committer().commit(fileset, drafts?).await }.await {
        Ok(outcomes) => outcomes.into_iter().map(|outcome| outcome.map(drop)).collect(),
        Err(failure) => vec![Err(failure); files.len()],
    }
}

/// The directories that get files with data to store.
async fn directories<'a>(
    meta: &MetaClient,
    files: &'a [WholeFile<'_>],
) -> BTreeMap<(InodeId, &'a [u8]), Result<Inode>> {
    let stored = files.iter().filter(|(_, contents)| !Run::fits_inode(0, contents.len()));
    let directories =
        std::collections::BTreeSet::from_iter(stored.map(|(create, _)| split(&create.at).0));
    let lookups = directories.into_iter().map(async |(base, path)| {
        ((base, path), meta.inode(Location { base, path: path.to_vec() }, true).await)
    });
    join_all(lookups).await.into_iter().collect()
}

/// The path up to and with its last slash, and the rest.
fn split(at: &Location) -> ((InodeId, &[u8]), &[u8]) {
    let len = at.path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
    ((at.base, &at.path[..len]), &at.path[len..])
}
