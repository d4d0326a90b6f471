//! One client's snapshots of its directory, and what each must hold for as long as it is there.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use flashweave_client::engine::{Engine, OpenFile};
use flashweave_proto::{Code, CreateSnapshot, DeleteSnapshot, List, ListSnapshots, Location};

use crate::model::Tree;
use crate::{Machine, World};

pub(crate) struct Album {
    machine: Machine,
    /// Whether the client's directory is a fileset. Otherwise its snapshots are of the tenant's root.
    in_fileset: bool,
    /// Each with whether it is surely there: the client may have been killed in the middle of a call.
    taken: RefCell<BTreeMap<String, (Tree, bool)>>,
}

impl Album {
    pub(crate) fn new(machine: Machine, in_fileset: bool) -> Self {
        Self { machine, in_fileset, taken: RefCell::default() }
    }

    fn root(&self) -> Location {
        Location::from_root(if self.in_fileset {
            format!("/client{}", self.machine)
        } else {
            "/".into()
        })
    }

    fn path(&self, name: &str) -> String {
        match self.in_fileset {
            true => format!("/client{}/.snapshots/{name}", self.machine),
            false => format!("/.snapshots/{name}/client{}", self.machine),
        }
    }

    /// Takes a snapshot of `tree`, or checks one and may delete it.
    pub(crate) async fn work(&self, world: &World, engine: &Rc<Engine>, tree: Tree) {
        let name = format!("{}-{}", self.machine, world.pick(0..3));
        let set = |tree: &Tree, is_sure| {
            self.taken.borrow_mut().insert(name.clone(), (tree.clone(), is_sure))
        };
        let then = self.taken.borrow().get(&name).map(|it| it.0.clone());
        let Some(then) = then else {
            set(&tree, false);
            let create =
                CreateSnapshot { at: self.root(), name: name.clone(), period_seconds: None };
            engine.change(create).await.expect("a snapshot");
            set(&tree, true);
            return;
        };
        assert!(read_tree(engine, &self.path(&name)).await == then, "snapshot {name} has changed");
        if world.one_in(2) {
            set(&then, false);
            engine
                .change(DeleteSnapshot { at: self.root(), name: name.clone() })
                .await
                .expect("a deletion");
            self.taken.borrow_mut().remove(&name);
        }
    }

    /// Through any client.
    pub(crate) async fn verify_and_delete(&self, engine: &Rc<Engine>) {
        for (name, (then, is_sure)) in self.taken.take() {
            let listed = engine.query(ListSnapshots { at: self.root() }).await.expect("a list");
            if !listed.snapshots.iter().any(|it| it.name == name) {
                assert!(!is_sure, "snapshot {name} is lost");
                continue;
            }
            assert!(
                read_tree(engine, &self.path(&name)).await == then,
                "snapshot {name} has changed"
            );
            engine.change(DeleteSnapshot { at: self.root(), name }).await.expect("a deletion");
        }
    }
}

/// A directory's files. One that is missing has none.
pub(crate) async fn read_tree(engine: &Rc<Engine>, path: &str) -> Tree {
    let entries =
        match engine.query(List { at: Location::from_root(path), ..List::default() }).await {
            Err(failure) if failure.code() == Code::NotFound => Vec::new(),
            listing => listing.expect("a listing").entries,
        };
    let mut tree = Tree::new();
    for entry in entries {
        let name = String::from_utf8(entry.name).expect("our own name");
        let file =
            OpenFile::open(engine, Location::from_root(format!("{path}/{name}")), false).await;
        tree.insert(name, Rc::new(file.expect("an open").read_all().await.expect("a read")));
    }
    tree
}
