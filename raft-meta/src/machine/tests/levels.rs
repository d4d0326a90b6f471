//! Replicas replay their logs from different places, so an upgrade must not change what an entry did.

use flashweave_proto::limits::{BASE_LEVEL, OLDEST_LEVEL, PIN_LEVEL};

use super::*;
use crate::Error;

fn found(change: &mut Change<'_>, level: u32) {
    run(change, level, InitShard { root_layout: Layout::standard(1), further: None });
    run(change, level, write("f", b"abc"));
}

#[test]
fn only_an_entry_of_level_6_keeps_a_deleted_file_and_takes_its_writers_time() {
    for level in OLDEST_LEVEL..=FEATURE_LEVEL {
        let (folder, is_new) = (tempfile::tempdir().unwrap(), level >= PIN_LEVEL);
        let work = |change: &mut Change<'_>| {
            found(change, level);
            let mut commit = write("f", b"abcd");
            commit.files[0].written_ns = Some(5);
            run(change, level, commit);
            let inode = change.require(&keys::inode(first_file()))?;
            assert_eq!((inode.modified_ns, inode.changed_ns), (if is_new { 5 } else { 7 }, 7));
            run(change, level, Remove { at: Location::from_root("f"), directory: false });
            assert_eq!(change.get(&keys::inode(first_file()))?.is_some(), is_new);
            Ok(())
        };
        open(&folder).apply(LogPosition::default(), work).unwrap();
    }
}

#[test]
fn a_replica_stops_at_an_entry_of_a_level_that_it_does_not_know() {
    let folder = tempfile::tempdir().unwrap();
    let apply = |feature_level| {
        let entry =
            LogEntry { feature_level, command: Some(Sweep {}.into()), ..LogEntry::default() };
        let work = |change: &mut Change<'_>| machine::apply(change, GroupId::ROOT_SHARD, 1, entry);
        open(&folder).apply(LogPosition::default(), work)
    };
    assert!(matches!(apply(FEATURE_LEVEL + 1), Err(Error::Newer(_))));
    assert!(matches!(apply(OLDEST_LEVEL - 1), Err(Error::Older(_))));
}

#[test]
fn a_store_keeps_the_released_version_until_its_level_rises() {
    let folder = tempfile::tempdir().unwrap();
    let (store, identity) = (open(&folder), StoreIdentity { node: 3, ..StoreIdentity::default() });
    let labelled = |format_version| Some(StoreIdentity { format_version, ..identity.clone() });
    store.claim(&identity).unwrap();
    store
        .apply(LogPosition::default(), |it| {
            found(it, BASE_LEVEL);
            Ok(())
        })
        .unwrap();
    assert_eq!(store.identity().unwrap(), labelled(BASE_LEVEL));
    for level in [PIN_LEVEL, BASE_LEVEL] {
        store
            .apply(LogPosition::default(), |it| Ok(run(it, PIN_LEVEL, RaiseLevel { level })))
            .unwrap();
        store.write_back().unwrap();
        assert_eq!((store.identity().unwrap(), store.level()), (labelled(PIN_LEVEL), PIN_LEVEL));
    }

    // So does a replica that is sent the records.
    let other = tempfile::tempdir().unwrap();
    let follower = open(&other);
    follower.claim(&identity).unwrap();
    follower.stage(true, &store.view().unwrap().export(&[], usize::MAX).unwrap()).unwrap();
    follower.install(LogPosition::default()).unwrap();
    assert_eq!(follower.identity().unwrap(), labelled(PIN_LEVEL));
}

#[test]
fn a_rename_over_one_inode_needs_level_6_and_that_inode() {
    let [from, to] = ["g", "f"].map(Location::from_root);
    let over = |inode| Rename {
        from: from.clone(),
        to: to.clone(),
        replaces: Some(inode),
        ..Rename::default()
    };
    let refusal = Command::from(over(first_file())).level_in(BASE_LEVEL).unwrap_err();
    assert!(refusal.message.contains("upgrade all metadata nodes"), "{refusal}");
    let work = |change: &mut Change<'_>| {
        found(change, PIN_LEVEL);
        run(change, PIN_LEVEL, write("g", b"x"));
        let mut rename = |inode| expect_reply::<Done>(run(change, PIN_LEVEL, over(inode)));
        assert_eq!(rename(InodeId::ROOT).unwrap_err().code(), Code::Stale);
        assert_eq!(rename(first_file()), Ok(Done {}));
        Ok(())
    };
    open(&tempfile::tempdir().unwrap()).apply(LogPosition::default(), work).unwrap();
}
