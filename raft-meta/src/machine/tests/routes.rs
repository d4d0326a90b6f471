//! The registry's shard map, in the cluster's record and in records of its own.

use flashweave_proto::limits::{BASE_LEVEL, MAX_FILESETS, PLACEMENT_LEVEL};

use super::*;

fn in_registry(change: &mut Change<'_>, feature_level: u32, command: impl Into<Command>) -> Reply {
    let entry = LogEntry { feature_level, time_ns: 7, origin: None, command: Some(command.into()) };
    machine::apply(change, GroupId::REGISTRY, change.index + 1, entry).unwrap()
}

fn create(change: &mut Change<'_>, level: u32, path: &str) -> Result<FilesetWork, Failure> {
    let create = CreateFileset { path: path.into(), ..CreateFileset::default() };
    let work: FilesetWork = expect_reply(in_registry(change, level, create))?;
    let (from, to) = (work.stage, WorkStage::Ended.into());
    in_registry(change, level, AdvanceWork { serial: work.serial, from, to, failure: None });
    Ok(work)
}

#[test]
fn filesets_stay_in_the_clusters_record_until_a_command_of_level_6() {
    let folder = tempfile::tempdir().unwrap();
    let store = open(&folder);
    let old = |change: &mut Change<'_>| {
        in_registry(change, BASE_LEVEL, InitRegistry { cluster_id: 1 });
        Ok(["a", "a/b/c", "ab"].map(|path| create(change, BASE_LEVEL, path).unwrap()))
    };
    let [outer, inner, beside] = store.apply(LogPosition::default(), old).unwrap();
    assert_eq!((inner.at.base, &inner.at.path[..]), (outer.fileset.root, &b"b/c"[..]));
    assert_eq!(beside.at, Location::from_root("ab"));
    let view = store.view().unwrap();
    assert_eq!(view.cluster().unwrap().fileset(inner.fileset.root.fileset()), Some(&inner.fileset));
    assert_eq!(view.export(&[], usize::MAX).unwrap().len(), 1, "there is no other record");

    let new = |change: &mut Change<'_>| {
        for taken in ["a", "a/b"] {
            assert_eq!(create(change, PLACEMENT_LEVEL, taken).unwrap_err().code(), Code::Exists);
        }
        Ok(create(change, PLACEMENT_LEVEL, "a/b/c/d").unwrap())
    };
    assert_eq!(store.apply(LogPosition::default(), new).unwrap().at.base, inner.fileset.root);
    let view = store.view().unwrap();
    assert_eq!(view.cluster().unwrap().nested().count(), 0);
    assert_eq!(view.routes_of(TenantId::DEFAULT).unwrap().len(), 4);
}

/// It ends in seconds only because no step takes longer as the filesets grow.
#[test]
fn a_registry_takes_filesets_up_to_its_limit_and_its_map_stays_small() {
    let folder = tempfile::tempdir().unwrap();
    let store = open(&folder);
    let work = |change: &mut Change<'_>| {
        in_registry(change, PLACEMENT_LEVEL, InitRegistry { cluster_id: 1 });
        let mut create = |number| create(change, PLACEMENT_LEVEL, &format!("home/{number}"));
        (0..MAX_FILESETS).for_each(|number| drop(create(number).unwrap()));
        assert_eq!(create(MAX_FILESETS).unwrap_err().code(), Code::TooLarge);
        Ok(())
    };
    store.apply(LogPosition::default(), work).unwrap();
    let map = store.view().unwrap().cluster_map().unwrap().unwrap();
    assert_eq!(map.fileset_counts[0].total(), MAX_FILESETS);
    assert!(prost::Message::encoded_len(&map) < 1000);
}
