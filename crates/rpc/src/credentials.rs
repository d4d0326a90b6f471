//! Who a process is, and whom it trusts.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use flashweave_keys::{Key, PublicKey};
use rustls::ClientConfig;

use crate::tls;

type Source = Box<dyn Fn() -> Option<Key>>;

/// A cluster's name, and a key to it.
pub struct Credentials {
    pub(crate) cluster: String,
    key: RefCell<Key>,
    /// What a simulated client says in place of a proof.
    pub(crate) claim: Option<PublicKey>,
    /// The TLS settings. A simulation has none.
    tls: RefCell<Option<Arc<ClientConfig>>>,
    source: Option<Source>,
}

impl Credentials {
    /// The credentials of a process that never changes its key.
    pub fn new(cluster: &str, key: Key) -> Rc<Self> {
        Self::renewable(cluster, key, || None)
    }

    /// The credentials of a process that asks `source` for another key when the cluster refuses its
    /// own.
    pub fn renewable(
        cluster: &str,
        key: Key,
        source: impl Fn() -> Option<Key> + 'static,
    ) -> Rc<Self> {
        let tls = Some(tls::client(&key)).into();
        Rc::new(Self {
            cluster: cluster.to_owned(),
            claim: None,
            key: key.into(),
            tls,
            source: Some(Box::new(source)),
        })
    }

    /// Credentials without TLS, whose randomness would keep a simulation from replaying. A server
    /// then believes the key that a client names. No configuration leads here.
    pub fn for_simulation(cluster: &str, key: Key) -> Rc<Self> {
        Rc::new(Self {
            cluster: cluster.to_owned(),
            claim: Some(key.public()),
            key: key.into(),
            tls: None.into(),
            source: None,
        })
    }

    /// A function that makes credentials with the present key, on any thread.
    pub fn for_threads(&self) -> impl Fn() -> Rc<Self> + Clone + Send + use<> {
        let (cluster, key, claim, tls) = (self.cluster.clone(), self.key(), self.claim, self.tls());
        move || {
            let (cluster, key, tls) = (cluster.clone(), key.clone().into(), tls.clone().into());
            Rc::new(Self { cluster, key, claim, tls, source: None })
        }
    }

    /// The key in use.
    pub fn key(&self) -> Key {
        self.key.borrow().clone()
    }

    /// The public half of the nodes' key.
    pub fn cluster_key(&self) -> PublicKey {
        self.key.borrow().cluster
    }

    pub(crate) fn tls(&self) -> Option<Arc<ClientConfig>> {
        self.tls.borrow().clone()
    }

    /// Takes up the successor of a key that was refused, and tells whether there is one. It must
    /// have the same tenant and role, so that what the process has cached and opened stays valid.
    pub(crate) fn replace(&self, refused: &Key) -> bool {
        let is_successor = |new: &Key| {
            (new.cluster, new.tenant, new.role) == (refused.cluster, refused.tenant, refused.role)
        };
        if self.key() == *refused
            && let Some(new) = self
                .source
                .as_ref()
                .and_then(|source| source())
                .filter(|new| is_successor(new) && new != refused)
        {
            tracing::info!("the key was refused: going on with the new one in the cluster file");
            self.tls.replace(Some(tls::client(&new)));
            self.key.replace(new);
        }
        self.key() != *refused
    }
}
