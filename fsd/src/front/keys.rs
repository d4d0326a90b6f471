//! Finding out whose a key is.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use flashweave_keys::PublicKey;
use flashweave_proto::{ClusterMap, Code, Failure, KeyId, Restoration};

use crate::caller::{Caller, denied};
use crate::process::registry_reader::RegistryReader;

/// An index of the keys in the registry's map.
#[derive(Default)]
pub(crate) struct Keys {
    /// The map that `callers` was made from.
    map: RefCell<Option<Arc<ClusterMap>>>,
    callers: RefCell<BTreeMap<PublicKey, Caller>>,
}

impl Keys {
    /// Whose a key is, as far as this node's replica of the registry knows.
    pub(crate) fn caller(&self, registry: &RegistryReader, key: PublicKey) -> Option<Caller> {
        let map = registry.map().ok()?;
        if !self.map.borrow().as_ref().is_some_and(|known| Arc::ptr_eq(known, &map)) {
            let keys = map
                .tenants
                .iter()
                .flat_map(|tenant| tenant.keys.iter().map(|key| (tenant.id, key)));
            let callers =
                keys.filter_map(|(tenant, key)| Some((key.public()?, Caller::new(tenant, key))));
            self.callers.replace(callers.collect());
            self.map.replace(Some(map));
        }
        self.callers.borrow().get(&key).copied()
    }

    /// Refuses a key that may not connect. A key may be too new for a follower, so one that is
    /// unknown is judged only after `catch_up`, which only the registry's leader can do.
    pub(crate) async fn check(
        &self,
        registry: &RegistryReader,
        key: PublicKey,
        catch_up: impl Future<Output = Result<(), Failure>>,
    ) -> Result<(), Failure> {
        if self.caller(registry, key).is_none() {
            catch_up.await?;
        }
        if registry.map()?.tenancy.restoration.as_ref().is_some_and(Restoration::is_waiting) {
            let why = "the metadata was restored, and no key is served until the targets have said which were revoked since. Start them";
            return Err(Failure::new(Code::NotLeader, why));
        }
        if self.caller(registry, key).is_some() {
            return Ok(());
        }
        let id = KeyId::from(key);
        let what = match registry.is_revoked(id)? {
            true => format!("key {id} was revoked"),
            false => format!("the cluster does not know key {id}, or it was revoked"),
        };
        Err(denied(&format!("{what}; ask an administrator for a new cluster file")))
    }
}
