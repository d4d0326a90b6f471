//! The calls that manage block namespaces.

use std::rc::Rc;

use flashweave_keys::{Key, Secret};
use flashweave_proto::{
    BlockNamespace, Call, ClusterMap, Code, Command, CreateNamespace, Failure, GetHostSecret,
    HostSecret, Origin, Reply, expect_reply,
};
use flashweave_raft_meta::Group;
use flashweave_reactor::Handle;

use crate::caller::Caller;
use crate::failures::unknown_call;
use crate::group::handles::GroupHandles;
use crate::group::log::change;
use crate::peers::ANSWER_TIMEOUT;
use crate::process::registry_reader::RegistryReader;
use crate::process::shards::LocalShards;
use crate::registry::configurator::Configurator;

/// Creates, changes and deletes block namespaces, and hands out their hosts' secrets.
pub(crate) struct Namespaces {
    handle: Handle,
    shards: Rc<LocalShards>,
    registry: Rc<RegistryReader>,
    group: Rc<Group>,
    configurator: Rc<Configurator>,
    key: Key,
}

impl Namespaces {
    pub(crate) fn new(handles: &GroupHandles, configurator: &Rc<Configurator>) -> Self {
        Self {
            handle: handles.process.handle.clone(),
            shards: handles.process.shards.clone(),
            registry: handles.registry.clone(),
            group: handles.group.clone(),
            configurator: configurator.clone(),
            key: handles.process.quorum.credentials().key(),
        }
    }

    pub(crate) async fn answer(
        &self,
        map: &ClusterMap,
        caller: Caller,
        origin: Option<Origin>,
        call: Call,
    ) -> Result<Reply, Failure> {
        match call {
            Call::GetHostSecret(get) => {
                caller.check_namespace(map, &get.namespace)?;
                self.host_secret(&get).await.map(Reply::from)
            }
            Call::CreateNamespace(mut create) => {
                caller.check_namespace(map, &create.name)?;
                create.file_bytes = self.file_bytes(map, &create.name).await?;
                create.uuid = namespace_uuid(self.key.secret(), &create);
                self.change_namespace(origin, create.into()).await
            }
            Call::UpdateNamespace(mut update) => {
                caller.check_namespace(map, &update.name)?;
                update.file_bytes = self.file_bytes(map, &update.name).await?;
                self.change_namespace(origin, update.into()).await
            }
            Call::DeleteNamespace(delete) => {
                caller.check_namespace(map, &delete.name)?;
                self.change_namespace(origin, delete.into()).await
            }
            _ => Err(unknown_call()),
        }
    }

    /// The bytes in the files of a namespace's tenant, which count against the same capacity.
    async fn file_bytes(&self, map: &ClusterMap, namespace: &str) -> Result<Option<u64>, Failure> {
        // A shard that does not answer in time counts as it last did.
        self.handle.timeout(ANSWER_TIMEOUT, self.shards.refresh()).await;
        let owners = map.living_tenants().filter(|it| namespace.starts_with(&it.prefix()));
        owners.max_by_key(|it| it.id).map(|it| self.shards.file_bytes(it.id)).transpose()
    }

    async fn host_secret(
        &self,
        GetHostSecret { namespace, host }: &GetHostSecret,
    ) -> Result<HostSecret, Failure> {
        let map = self.registry.latest_map(&self.group).await?;
        let why = match map.namespaces.iter().find(|it| it.name == *namespace).map(|it| &it.access)
        {
            Some(access) if access.hosts.contains(host) => {
                return Ok(HostSecret {
                    secret: access.seed().secret(self.key.secret()).of_host(host).bytes().to_vec(),
                });
            }
            Some(_) => format!(
                "{host:.240?} is not among the hosts of namespace {namespace}; `flashweave namespace allow` adds it"
            ),
            None => format!(
                "there is no namespace {namespace:.130?}; `flashweave namespace list` shows them"
            ),
        };
        Err(Failure::new(Code::NotFound, why))
    }

    /// Makes the change, and answers when the target has carried it out.
    async fn change_namespace(
        &self,
        origin: Option<Origin>,
        command: Command,
    ) -> Result<Reply, Failure> {
        let namespace: BlockNamespace = expect_reply(change(&self.group, origin, command).await?)?;
        let map = self.registry.map()?;
        let drive = map.drive(namespace.drive).ok_or(Code::Internal)?;
        let configured = self.configurator.configure_and_forget(drive.target).await;
        let report = configured.map_err(|failure| match failure.code() {
            Code::NotLeader => failure,
            _ => Failure::new(
                Code::Pending,
                format!(
                    "the change is recorded, and takes effect when its target answers: {failure}"
                ),
            ),
        })?;
        if !(report.drive_works(drive) || namespace.deleting && drive.is_gone_for_good()) {
            let name = map.drive_name(drive.id);
            let when = if namespace.deleting { "back or removed" } else { "back" };
            let message = format!(
                "the change is recorded, and takes effect when drive {name} is {when}: it has failed or is missing"
            );
            return Err(Failure::new(Code::Unavailable, message));
        }
        Ok(namespace.into())
    }
}

/// Targets tell volumes apart by their UUIDs, so no caller may choose one: it could be another
/// tenant's.
fn namespace_uuid(of_nodes: &Secret, create: &CreateNamespace) -> Vec<u8> {
    let drawn = of_nodes.derive("namespace", create.name.as_bytes()).derive("uuid", &create.uuid);
    let mut uuid = drawn.bytes()[..16].to_vec();
    // Version 4, of RFC 9562.
    (uuid[6], uuid[8]) = (uuid[6] & 0x0f | 0x40, uuid[8] & 0x3f | 0x80);
    uuid
}
