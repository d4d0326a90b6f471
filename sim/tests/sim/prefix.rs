//! Whatever befalls a mount, what survives is a prefix of its changes, with all that it has waited for.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::rc::Rc;

use flashweave_client::FileType;
use flashweave_client::vfs::{AttributeChange, NewNode, ROOT, RenameMode, Vfs};
use flashweave_proto::{FileKind, List, Policy};
use flashweave_sim::{Machine, World};

use crate::harness::*;

const MACHINE: Machine = 100;
const MODE: u32 = 0o700;

/// Each path's mode, and its contents unless it is a directory.
type Tree = BTreeMap<String, (u32, Option<Vec<u8>>)>;

/// The tree after each of a mount's changes, the one in progress included.
struct History {
    trees: RefCell<Vec<Tree>>,
    /// The last tree whose call has returned, and the last that is promised to be durable.
    returned: Cell<usize>,
    durable: Cell<usize>,
}

struct Mount {
    world: Rc<World>,
    vfs: Rc<Vfs>,
    history: Rc<History>,
    writes_behind: bool,
}

impl History {
    fn last(&self) -> Tree {
        self.trees.borrow().last().unwrap().clone()
    }

    fn begin(&self, change: impl FnOnce(&mut Tree)) {
        let mut tree = self.last();
        change(&mut tree);
        self.trees.borrow_mut().push(tree);
    }

    fn end(&self, is_durable: bool) {
        self.returned.set(self.trees.borrow().len() - 1);
        is_durable.then(|| self.durable.set(self.returned.get()));
    }

    /// Whether the mount has had a tree that `matches`, no earlier than `since`.
    fn has_had(&self, since: usize, matches: impl Fn(&Tree) -> bool) -> bool {
        self.trees.borrow()[since..].iter().any(matches)
    }
}

impl Mount {
    async fn inode(&self, path: &str) -> u64 {
        let mut inode = ROOT;
        for name in path.split('/').skip(1) {
            inode = self.vfs.lookup(inode, name.as_ref()).await.unwrap().unwrap().inode;
        }
        inode
    }

    async fn slot<'a>(&self, path: &'a str) -> (u64, &'a OsStr) {
        let (directory, name) = path.rsplit_once('/').unwrap();
        (self.inode(directory).await, name.as_ref())
    }

    /// A name, which may be taken, in one of the directories.
    fn any_path(&self, tree: &Tree) -> String {
        let directories = tree.iter().filter(|it| it.1.1.is_none()).map(|it| it.0.as_str());
        let directories = Vec::from_iter(directories.chain([""]));
        let directory = directories[self.world.pick(0..directories.len() as u64) as usize];
        format!("{directory}/{}", self.world.pick(0..3))
    }

    async fn change(&self) {
        let (Self { vfs, history, world, .. }, tree) = (self, self.history.last());
        let (path, other) = (self.any_path(&tree), self.any_path(&tree));
        let (directory, name) = self.slot(&path).await;
        let is_directory = |path: &str| tree.get(path).map(|it| it.1.is_none());
        assert_eq!(self.names(directory).await, names_in(&tree, path.rsplit_once('/').unwrap().0));
        match (is_directory(&path), world.pick(0..4)) {
            (None, choice) => {
                let file_type = if choice == 0 { FileType::Directory } else { FileType::File };
                history
                    .begin(|it| _ = it.insert(path.clone(), (MODE, (choice > 0).then(Vec::new))));
                let new = NewNode { file_type, mode: MODE, ..new_file() };
                vfs.create(directory, name, new).await.unwrap();
                history.end(false);
                if choice > 0 {
                    self.append(&path).await;
                }
            }
            (Some(false), 0) => self.append(&path).await,
            (Some(false), 1) if other != path && is_directory(&other) != Some(true) => {
                history.begin(|it| _ = it.remove(&path).map(|file| it.insert(other.clone(), file)));
                let to = self.slot(&other).await;
                vfs.rename((directory, name), to, RenameMode::Replace).await.unwrap();
                history.end(!self.writes_behind);
            }
            (Some(is_directory), 1 | 2) => {
                let is_empty = names_in(&tree, &path).is_empty();
                history.begin(|it| _ = is_empty.then(|| it.remove(&path)));
                assert_eq!(vfs.remove(directory, name, is_directory).await.is_ok(), is_empty);
                history.end(false);
            }
            _ => {
                let (inode, mode) = (self.inode(&path).await, world.pick(0..0o777) as u32);
                history.begin(|it| it.get_mut(&path).unwrap().0 = mode);
                let change = AttributeChange { mode: Some(mode), ..Default::default() };
                vfs.set_attributes(inode, change).await.unwrap();
                history.end(false);
                assert_eq!(vfs.attributes(inode).await.unwrap().mode, mode);
            }
        }
    }

    async fn append(&self, path: &str) {
        let file = self.vfs.open(self.inode(path).await).await.unwrap();
        let data = self.world.bytes(self.world.pick(1..2000) as usize);
        let size = self.history.last()[path].1.as_ref().unwrap().len() as u64;
        assert_eq!(file.size(), size);
        self.history.begin(|it| it.get_mut(path).unwrap().1.as_mut().unwrap().extend(&data));
        file.write(Some(size), &data).await.unwrap();
        let is_synced = self.world.one_in(10);
        if is_synced { file.sync().await } else { file.close().await }.unwrap();
        self.history.end(is_synced || !self.writes_behind);
    }

    async fn names(&self, directory: u64) -> Vec<String> {
        let mut names = Vec::<String>::new();
        loop {
            let after = names.last().map_or("", |it| it);
            let page = self.vfs.list(directory, after.as_ref(), 2).await.unwrap();
            if page.is_empty() {
                return names;
            }
            names.extend(page.into_iter().map(|it| it.name.into_string().unwrap()));
        }
    }
}

fn names_in(tree: &Tree, directory: &str) -> Vec<String> {
    let slots = tree.keys().filter_map(|path| path.rsplit_once('/'));
    slots.filter(|it| it.0 == directory).map(|it| it.1.to_owned()).collect()
}

/// A directory's names and inodes, as another client finds them.
async fn listed(sim: &Sim, directory: &str) -> Vec<(String, flashweave_proto::Inode)> {
    let list = List { at: at(&format!("{directory}/")), ..List::default() };
    let entries = sim.engine.query(list).await.unwrap().entries.into_iter();
    entries.map(|it| (String::from_utf8(it.name).unwrap(), it.inode)).collect()
}

async fn stored_tree(sim: &Sim) -> Tree {
    let (mut tree, mut unlisted) = (Tree::new(), vec![String::new()]);
    while let Some(directory) = unlisted.pop() {
        for (name, inode) in listed(sim, &directory).await {
            let path = format!("{directory}/{name}");
            let is_file = inode.kind() == FileKind::File;
            let data = if is_file { Some(sim.get(&path).await.unwrap()) } else { None };
            unlisted.extend((!is_file).then(|| path.clone()));
            tree.insert(path, (inode.mode, data));
        }
    }
    tree
}

/// One thing that happens while the mount works. None of them may cost it a change.
async fn disturb(sim: &Sim, history: &History) {
    match sim.world.pick(0..6) {
        0 => {
            sim.cluster.kill(sim.leader().await);
            sim.sleep(1.5).await;
            sim.cluster.restart_dead().await;
        }
        1 => sim.world.cut_connections(),
        2 => {
            sim.cluster.fsds().into_iter().for_each(|fsd| sim.world.partition(MACHINE, fsd));
            sim.sleep(0.3).await;
            sim.world.heal();
        }
        _ => {
            let since = history.returned.get();
            let found = Vec::from_iter(listed(sim, "").await.into_iter().map(|it| it.0));
            assert!(history.has_had(since, |it| names_in(it, "") == found), "{found:?} is stale");
        }
    }
}

#[test]
fn what_survives_crashes_partitions_and_recalls_is_a_prefix_with_every_closed_file_in_it() {
    simulate(200, TWO_TARGETS, async |sim| {
        if sim.world.one_in(3) {
            let policy = Policy {
                capacity_bytes: Some(8 * MIB as u64),
                max_files: Some(400),
                ..Policy::default()
            };
            sim.apply(&[("default", policy)]).await;
        }
        for (round, writes_behind) in [false, true, false, true].into_iter().enumerate() {
            let trees = RefCell::new(vec![stored_tree(sim).await]);
            let history = Rc::new(History { trees, returned: 0.into(), durable: 0.into() });
            let handle = sim.world.boot(MACHINE);
            let vfs = Vfs::new(&sim.cluster.client(&handle), sim.world.pick(4000..40_000) as usize);
            writes_behind.then(|| vfs.write_behind());
            let world = sim.world.clone();
            let mount = Mount { world, vfs: vfs.clone(), history: history.clone(), writes_behind };
            // The contention that the last look has caused must be over, or nothing would be delegated.
            sim.sleep(2.5).await;
            let (stop, clock) = (Rc::new(Cell::new(false)), handle.clone());
            let is_stopped = stop.clone();
            let work = handle.spawn(async move {
                while !is_stopped.get() {
                    clock.sleep(std::time::Duration::from_micros(mount.world.pick(0..3000))).await;
                    mount.change().await;
                }
            });
            for _ in 0..sim.world.pick(0..3) {
                sim.sleep(sim.world.pick(0..60) as f64 / 1000.0).await;
                disturb(sim, &history).await;
            }
            sim.sleep(sim.world.pick(1..80) as f64 / 1000.0).await;
            if round < 2 {
                work.detach();
            } else {
                // The mount loses its delegations while it is cut off, and then sends what it has left.
                stop.set(true);
                work.await;
                sim.cluster.fsds().into_iter().for_each(|fsd| sim.world.partition(MACHINE, fsd));
                stored_tree(sim).await;
                sim.world.heal();
                let was_whole = vfs.sync_early_changes().await.is_ok();
                history.end(was_whole);
            }
            sim.world.kill(MACHINE);
            sim.sleep(0.1).await;
            let found = stored_tree(sim).await;
            assert!(history.has_had(history.durable.get(), |it| *it == found), "round {round}");
        }
        sim.cluster.check_invariants(sim.leader().await);
    });
}
