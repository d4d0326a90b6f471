//! The state machine alone, on a real store.

mod levels;
mod routes;
mod snapshots;
mod truncating;

use flashweave_proto::file_change::Subject;
use flashweave_proto::limits::{FEATURE_LEVEL, MAX_LINKS};
use flashweave_proto::piece::Content;
use flashweave_proto::*;

use crate::store::{Change, Records, Store, keys};
use crate::{GroupFiles, machine};

fn open(folder: &tempfile::TempDir) -> Store {
    Store::open(GroupFiles::open(folder.path(), "shard").unwrap().store, None, crate::CACHE_BYTES)
        .unwrap()
}

fn run(change: &mut Change<'_>, feature_level: u32, command: impl Into<Command>) -> Reply {
    let entry = LogEntry { feature_level, time_ns: 7, origin: None, command: Some(command.into()) };
    machine::apply(change, GroupId::ROOT_SHARD, change.index + 1, entry).unwrap()
}

fn write(path: &str, bytes: &[u8]) -> Commit {
    let (at, how) = (Location::from_root(path), CreateMode::Open.into());
    let subject = Some(Subject::Create(Create { at, how, ..Create::default() }));
    let pieces = vec![Piece { offset: 0, content: Some(Content::Inline(bytes.to_vec())) }];
    Commit { writer: None, files: vec![FileChange { subject, pieces, ..FileChange::default() }] }
}

/// Founds a shard with three drives, and leases one cluster of the first.
fn lease(change: &mut Change<'_>) -> (WriterId, Segment) {
    let mut run = |command: Command| run(change, FEATURE_LEVEL, command);
    run(InitShard { root_layout: Layout::standard(1), further: None }.into());
    let share = |n: u64| Share {
        drive: n.into(),
        target: n.into(),
        serial: 1,
        units: 8,
        addresses: 8,
        ..Share::default()
    };
    run(WantShares { shares: (1..=3).map(share).collect() }.into());
    run(Shares { shares: (1..=3).map(share).collect() }.into());
    let writer: WriterId = expect_reply(run(OpenWriter {}.into())).unwrap();
    let columns = vec![PlacedColumn { drives: vec![1.into()] }];
    let place = PlaceSegment {
        writer,
        chunk_bytes: 4096,
        strip_units: 1,
        columns,
        ..PlaceSegment::default()
    };
    (writer, expect_reply(run(place.into())).unwrap())
}

fn first_file() -> InodeId {
    InodeId::ROOT.sibling(2).unwrap()
}

/// pjdfstest cannot ask FUSE for this limit, and skips its own test of it.
#[test]
fn a_file_takes_names_up_to_its_limit() {
    let folder = tempfile::tempdir().unwrap();
    let store = open(&folder);
    let work = |change: &mut Change<'_>| {
        run(change, FEATURE_LEVEL, InitShard { root_layout: Layout::standard(1), further: None });
        run(change, FEATURE_LEVEL, write("0", b"x"));
        let mut link = |number: u32| {
            let link = Link { inode: first_file(), to: Location::from_root(number.to_string()) };
            expect_reply::<Inode>(run(change, FEATURE_LEVEL, link))
        };
        (1..MAX_LINKS).for_each(|number| assert_eq!(link(number).unwrap().links, number + 1));
        assert_eq!(link(MAX_LINKS).unwrap_err().code(), Code::TooManyLinks);
        Ok(())
    };
    store.apply(LogPosition::default(), work).unwrap();
    store.view().unwrap().check_invariants().unwrap();
}

#[test]
fn rule_4_a_swap_needs_its_claim_and_the_version_that_it_read() {
    let folder = tempfile::tempdir().unwrap();
    let store = open(&folder);
    let work = |change: &mut Change<'_>| {
        let (writer, Segment { id: segment, epoch, version, .. }) = lease(change);
        let mut run = |command: Command| run(change, FEATURE_LEVEL, command);
        let mut commit = Commit { writer: Some(writer), ..write("f", b"") };
        let place = BlobPlace { segment, length: 4096, ..BlobPlace::default() };
        commit.files[0].pieces[0].content = Some(Content::Blob(NewBlob { place, epoch }));
        run(commit.into());
        run(Seal { writer, segment, epoch, sent_bytes: 4096 }.into());

        let [claimed, unclaimed] =
            [2, 3].map(|n| Strip { drive: n.into(), first_unit: 0, units: 1, tenant: None });
        run(ClaimStrips { writer, strips: vec![claimed], allowance: 0 }.into());
        let mut swap = |version, new| {
            let swaps = vec![Swap { column: 0, old: None, new }];
            expect_reply::<Done>(run(SwapStrips { writer, segment, version, swaps }.into()))
                .map_err(|it| it.code())
        };
        assert_eq!(swap(version, claimed), Err(Code::Stale));
        assert_eq!(swap(version + 1, unclaimed), Err(Code::LeaseLost));
        assert_eq!(swap(version + 1, claimed), Ok(Done {}));
        Ok(())
    };
    store.apply(LogPosition::default(), work).unwrap();
    store.view().unwrap().check_invariants().unwrap();
}

#[test]
fn rule_6_garbage_is_not_handed_out_until_its_writer_is_fenced() {
    let folder = tempfile::tempdir().unwrap();
    let work = |change: &mut Change<'_>| {
        let (writer, _) = lease(change);
        let mut run = |command: Command| run(change, FEATURE_LEVEL, command);
        let (target, drives) = (1.into(), vec![1.into()]);
        let claim = Command::from(ClaimGarbage { target, drives });
        run(EndWriter { writer, confirmed: false }.into());
        assert_eq!(expect_reply::<Claim>(run(claim.clone())).unwrap().strips, []);
        run(Fenced { target, writers: vec![writer] }.into());
        assert_eq!(expect_reply::<Claim>(run(claim)).unwrap().strips.len(), 1);
        Ok(())
    };
    open(&folder).apply(LogPosition::default(), work).unwrap();
}
