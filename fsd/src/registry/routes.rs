//! Telling clients where the filesets are: all with the map while they are few, and else on request.

use flashweave_proto::limits::FILESETS_PER_MESSAGE;
use flashweave_proto::{
    ClusterMap, Code, Failure, FilesetCounts, FindFilesets, FoundFilesets, GetClusterMap,
};
use flashweave_raft_meta::View;

use crate::caller::Caller;

/// The most filesets in the map of a client that can ask for others. Each process of a job fetches
/// the map, and seldom needs more than a few.
const FEW_FILESETS: usize = 512;

/// Adds the filesets to a map that has been censored for its caller, or says that it lacks them.
pub(super) fn list_filesets(
    map: &mut ClusterMap,
    view: &View,
    caller: Caller,
    get: GetClusterMap,
) -> Result<(), Failure> {
    let most = if get.finds_filesets() { FEW_FILESETS } else { FILESETS_PER_MESSAGE };
    let are_few =
        |counts: &[&FilesetCounts]| counts.iter().map(|it| it.total()).sum::<usize>() <= most;
    let mut listed = Vec::from_iter(&map.fileset_counts);
    if !are_few(&listed) {
        if get.finds_filesets() {
            map.lacks_filesets = Some(true);
            return Ok(());
        }
        // Such a client takes a fileset that is not listed to be gone, so it needs its tenant's.
        listed.retain(|it| it.tenant == caller.owner.tenant);
        if !are_few(&listed) {
            let why = format!(
                "this client is too old for a tenant with over {most} filesets; upgrade it"
            );
            return Err(Failure::new(Code::Incompatible, why));
        }
    }
    for counts in listed {
        map.cluster.filesets.extend(view.routes_of(counts.tenant)?);
    }
    map.cluster.filesets.sort_by_key(|it| it.root);
    Ok(())
}

pub(super) fn find(
    view: &View,
    caller: Caller,
    find: FindFilesets,
) -> Result<FoundFilesets, Failure> {
    if find.ids.len() > FILESETS_PER_MESSAGE {
        let why = format!("one call names at most {FILESETS_PER_MESSAGE} filesets");
        return Err(Failure::new(Code::TooLarge, why));
    }
    let mut found = FoundFilesets::default();
    if find.ids.is_empty() {
        found.filesets = view.routes(find.after, FILESETS_PER_MESSAGE)?;
        found.next_after = found.filesets.get(FILESETS_PER_MESSAGE - 1).map(|it| it.root.fileset());
    }
    for id in find.ids {
        found.filesets.extend(view.route(id)?);
    }
    found.filesets.retain(|it| it.tenant.is_some_and(|tenant| caller.sees(tenant)));
    Ok(found)
}
