//! Tenants, their keys and their policies. No record holds a secret.
//!
//! Whatever is recorded here, every target's engine can enforce: a change of either side that would
//! break this is refused.

use flashweave_config::Name;
use flashweave_proto::limits::{MAX_KEYS, MAX_TENANTS, PIN_LEVEL};
use flashweave_proto::{
    AddKey, Code, CreateTenant, Done, Failure, ForgetTenant, InitTenants, InodeId, KeyId,
    KeyRecord, KeyRole, NamedPolicy, Policies, Policy, Target, Tenancy, Tenant, TenantId,
    TenantState,
};

use super::{cluster_map, namespaces};
use crate::error::refuse;
use crate::store::{Change, Records, keys};
use crate::{Error, Fault, View};

pub(super) fn initialize(
    change: &mut Change<'_>,
    InitTenants { node_key, administrator_key }: InitTenants,
) -> Result<(), Fault> {
    let old = change.get(&keys::tenancy())?.unwrap_or_default();
    if old.node_key == node_key {
        return Ok(());
    }
    let key = KeyRecord {
        public_key: administrator_key,
        role: KeyRole::Administrator.into(),
        created_ns: change.time_ns,
    };
    change.put(
        &keys::tenancy(),
        &Tenancy {
            version: change.index,
            node_key,
            first_administrator: key.id(),
            restoration: old.restoration,
        },
    )?;
    for (id, name) in [(TenantId::UPKEEP, Tenant::UPKEEP), (TenantId::DEFAULT, Tenant::DEFAULT)] {
        if change.get(&keys::tenant(id))?.is_none() {
            change.put(
                &keys::tenant(id),
                &Tenant { id, name: name.to_owned(), ..Tenant::default() },
            )?;
        }
    }
    let mut tenant = find(change, TenantId::DEFAULT)?;
    tenant.keys.retain(|other| other.id() != old.first_administrator);
    tenant.keys.push(key);
    Ok(store_hosts(change, &tenant)?)
}

pub(super) fn create(
    change: &mut Change<'_>,
    CreateTenant { name, id, key }: CreateTenant,
) -> Result<(), Fault> {
    name.parse::<Name>().map_err(|invalid| Failure::new(Code::Invalid, invalid.0))?;
    let living = living(change)?;
    if let Some(other) = living.iter().find(|other| other.name == name) {
        let state = if other.state() == TenantState::Closing {
            "is still being deleted"
        } else {
            "already exists"
        };
        return refuse(Code::Exists, format!("tenant {name} {state}"));
    }
    if living.iter().filter(|it| it.has_files()).count() == MAX_TENANTS {
        return refuse(Code::TooLarge, format!("a cluster has at most {MAX_TENANTS} tenants"));
    }
    let is_a_fileset = super::routes::find(change, id.into())?.is_some();
    if id.value >= InodeId::FILESETS || is_a_fileset || change.get(&keys::tenant(id))?.is_some() {
        return refuse(Code::Busy, "the tenant's number is taken");
    }
    change.put(
        &keys::tenant(id),
        &Tenant { id, name, key_serial: change.index, ..Tenant::default() },
    )?;
    add_key(change, AddKey { tenant: id, key })
}

pub(super) fn delete(change: &mut Change<'_>, id: TenantId) -> Result<(), Fault> {
    let tenant = find(change, id)?;
    if id <= TenantId::DEFAULT {
        return refuse(Code::Invalid, format!("tenant {} cannot be deleted", tenant.name));
    }
    let namespaces = change.values(keys::block_namespaces().all())?;
    if let Some(namespace) = namespaces.iter().find(|it| it.access.tenant() == id) {
        return refuse(
            Code::NotEmpty,
            format!("it still has block namespace {}; delete that first", namespace.name),
        );
    }
    let listed =
        change.require(&keys::cluster())?.nested().find(|it| it.tenant == Some(id)).cloned();
    if let Some(fileset) = listed.or(super::routes::of_tenant(change, id, 1)?.pop()) {
        let path = String::from_utf8_lossy(fileset.path());
        return refuse(Code::NotEmpty, format!("it still has fileset {path:?}; remove that first"));
    }
    tenant.keys.iter().try_for_each(|key| note_revoked(change, key.id()))?;
    let (state, key_serial) = (TenantState::Closing.into(), change.index);
    Ok(store_hosts(change, &Tenant { state, keys: Vec::new(), key_serial, ..tenant })?)
}

pub(super) fn forget(change: &mut Change<'_>, forget: ForgetTenant) -> Result<(), Fault> {
    let tenant = change.get(&keys::tenant(forget.tenant))?;
    if let Some(tenant) =
        tenant.filter(|it| it.state() == TenantState::Closing && it.key_serial == forget.key_serial)
    {
        store_hosts(
            change,
            &Tenant { id: tenant.id, state: TenantState::Erased.into(), ..Tenant::default() },
        )?;
    }
    Ok(())
}

pub(super) fn add_key(
    change: &mut Change<'_>,
    AddKey { tenant, key }: AddKey,
) -> Result<(), Fault> {
    let mut tenant = find(change, tenant)?;
    let is_taken =
        living(change)?.iter().flat_map(|it| &it.keys).any(|other| other.id() == key.id());
    let (name, is_default) = (&tenant.name, tenant.id == TenantId::DEFAULT);
    let fault = if !tenant.has_files() {
        format!("{name} is the cluster's own work, and has no keys")
    } else if key.role() == KeyRole::Administrator && !is_default {
        "an administrator's key belongs to the default tenant".to_owned()
    } else if change.get(&keys::revoked_key(key.id().value))?.is_some() {
        format!("key {} was revoked, and cannot be used again", key.id())
    } else if is_taken || key.id() == KeyId::NODES {
        "that key is not valid, or is in use".to_owned()
    } else if tenant.keys.len() >= MAX_KEYS {
        format!("tenant {name} has its {MAX_KEYS} keys; revoke one first")
    } else {
        tenant.keys.push(KeyRecord { created_ns: change.time_ns, ..key });
        tenant.set_state(TenantState::Active);
        store_hosts(change, &tenant)?;
        return check_engines(change);
    };
    refuse(Code::Invalid, fault)
}

pub(super) fn revoke_key(change: &mut Change<'_>, id: KeyId) -> Result<(), Fault> {
    let Some(tenant) = tenant_with_key(change, id)? else {
        let why = match change.get(&keys::revoked_key(id.value))? {
            Some(_) => format!("key {id} is already revoked"),
            None => format!("there is no key {id}; `flashweave key list` shows them"),
        };
        return refuse(Code::NotFound, why);
    };
    let mut others = tenant.keys.iter().filter(|key| key.id() != id);
    if tenant.id == TenantId::DEFAULT && others.all(|key| key.role() != KeyRole::Administrator) {
        return refuse(Code::Invalid, "that is the last administrator's key; create another first");
    }
    Ok(take_key(change, id)?)
}

/// Revokes a key, if a tenant has it, and rotates the block secrets that its owner could ask for.
pub(super) fn take_key(change: &mut Change<'_>, id: KeyId) -> Result<(), Error> {
    let Some(mut tenant) = tenant_with_key(change, id)? else { return Ok(()) };
    let role = tenant.keys.extract_if(.., |key| key.id() == id).last().map(|key| key.role());
    let own = tenant.id;
    store_hosts(change, &Tenant { key_serial: change.index, ..tenant })?;
    note_revoked(change, id)?;
    if change.level < PIN_LEVEL {
        return Ok(());
    }
    match role {
        Some(KeyRole::Administrator) => {
            renew_serials(change)?;
            namespaces::rotate(change, |_| true)
        }
        Some(KeyRole::Writer) => namespaces::rotate(change, |it| it.access.tenant() == own),
        _ => Ok(()),
    }
}

/// Gives the block namespaces that are created from now on secrets which none has had.
pub(super) fn renew_serials(change: &mut Change<'_>) -> Result<(), Error> {
    for tenant in living(change)? {
        change.put(&keys::tenant(tenant.id), &Tenant { key_serial: change.index, ..tenant })?;
    }
    Ok(())
}

fn tenant_with_key(change: &Change<'_>, id: KeyId) -> Result<Option<Tenant>, Error> {
    Ok(living(change)?.into_iter().find(|it| it.keys.iter().any(|key| key.id() == id)))
}

fn note_revoked(change: &mut Change<'_>, id: KeyId) -> Result<(), Error> {
    if change.level >= PIN_LEVEL {
        change.put(&keys::revoked_key(id.value), &Done {})
    } else {
        Ok(())
    }
}

impl View {
    /// Whether a key is on record as revoked. Below level 6, none was recorded.
    pub fn is_revoked(&self, key: KeyId) -> Result<bool, Error> {
        Ok(self.get(&keys::revoked_key(key.value))?.is_some())
    }
}

/// Replaces all tenants' policies, and returns the old ones.
pub(super) fn set_policies(change: &mut Change<'_>, wanted: &Policies) -> Result<Policies, Fault> {
    let (tenants, mut old) = (living(change)?, Policies::default());
    if let Some(unknown) =
        wanted.policies.iter().find(|it| tenants.iter().all(|tenant| tenant.name != it.tenant))
    {
        return refuse(Code::NotFound, format!("there is no tenant {:.64?}", unknown.tenant));
    }
    for tenant in tenants {
        let policy = wanted
            .policies
            .iter()
            .find(|it| it.tenant == tenant.name)
            .map(|it| it.policy)
            .unwrap_or_default();
        if tenant.policy != Policy::default() {
            old.policies.push(NamedPolicy { tenant: tenant.name.clone(), policy: tenant.policy });
        }
        if policy != tenant.policy {
            change.put(&keys::tenant(tenant.id), &Tenant { policy, ..tenant })?;
            raise_version(change)?;
        }
    }
    check_engines(change).map(|()| old)
}

pub(super) fn check_engines(change: &Change<'_>) -> Result<(), Fault> {
    let map = cluster_map(change)?.unwrap_or_default();
    map.living_tenants()
        .try_for_each(|tenant| map.check_tenant(tenant))
        .or_else(|why| refuse(Code::Invalid, why))
}

pub(super) fn raise_version(change: &mut Change<'_>) -> Result<(), Error> {
    match change.get(&keys::tenancy())? {
        Some(tenancy) => {
            change.put(&keys::tenancy(), &Tenancy { version: change.index, ..tenancy })
        }
        None => Ok(()),
    }
}

fn living(change: &Change<'_>) -> Result<Vec<Tenant>, Error> {
    let mut tenants = change.values(keys::tenants().all())?;
    tenants.retain(|tenant| tenant.state() != TenantState::Erased);
    Ok(tenants)
}

fn find(change: &Change<'_>, id: TenantId) -> Result<Tenant, Fault> {
    let tenant =
        change.get(&keys::tenant(id))?.filter(|tenant| tenant.state() != TenantState::Erased);
    tenant.map_or_else(|| refuse(Code::NotFound, "there is no such tenant"), Ok)
}

/// Stores a tenant whose namespaces or hosts have changed, which has every target configured again.
fn store_hosts(change: &mut Change<'_>, tenant: &Tenant) -> Result<(), Error> {
    change.put(&keys::tenant(tenant.id), tenant)?;
    for target in change.values(keys::targets().all())? {
        change.put(&keys::target(target.id), &Target { version: target.version + 1, ..target })?;
    }
    raise_version(change)
}
