//! Getting a replica of one group to run: from its files, by founding the group, or by joining it.
//!
//! A node whose files are blank or damaged may have promised things that it no longer knows of. So
//! it never again runs under the same number in Raft, and it gives up what is left of its files
//! only when the others have shown that they have a quorum without it. For the same reason, a
//! shard's replica that has moved to another node is dropped only once its leader says that it is no
//! member.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::time::Duration;

use flashweave_proto::limits::FEATURE_LEVEL;
use flashweave_proto::{
    Call, Cluster, Code, Done, Failure, GetClusterMap, GetMembers, GetNodeReport, GetReplica,
    GroupId, Join, Member, Members, Reply,
};
use flashweave_raft_meta::{Error, Group, GroupFiles, Membership, Start, Stored};
use flashweave_reactor::Handle;
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;

use crate::failures::starting;
use crate::process::Process;
use crate::process::replicas::ReplicaState;

/// The shortest and the longest pause between two attempts to join.
const PAUSES: [Duration; 2] = [Duration::from_millis(10), Duration::from_secs(1)];
/// How often the other threads are told how a replica stands: while it runs steadily, and otherwise.
const REPORT_EVERY: [Duration; 2] = [Duration::from_millis(500), Duration::from_millis(50)];
/// How often a replica that may have been dismissed asks whether it has.
const DISMISSAL_POLL: Duration = Duration::from_secs(1);
/// A node is removed from its shards just before it is from the registry. So a replica that is
/// dismissed, and yet placed here, waits for so many polls before it joins again.
const POLLS_BEFORE_RETURN: u32 = 5;
const REMOVED: &str =
    "this node was removed from the cluster. Stop it; to add it again, empty its data folder";

/// This node's member of one group, from before its files are read.
pub(crate) struct Replica {
    process: Process,
    membership: Membership,
    group: OnceCell<Rc<Group>>,
    /// Set if its files turned out to be of no use: true if they were blank, and false if damaged.
    is_blank: Cell<Option<bool>>,
}

impl Replica {
    pub(crate) fn new(process: &Process, group: GroupId) -> Self {
        Self {
            process: process.clone(),
            membership: process.config.membership(group),
            group: OnceCell::new(),
            is_blank: Cell::new(None),
        }
    }

    /// Returns when there is a replica to run, or with none once its files are known to be of no
    /// use and the shard is not placed here. [`Replica::stay`] must run beside the replica.
    pub(crate) async fn open(
        &self,
        files: GroupFiles,
        cache_bytes: usize,
    ) -> Result<Option<Rc<Group>>, Error> {
        let stored = match self.read(&files, Start::Resume, cache_bytes).await {
            Err(error) if error.is_damage() || matches!(error, Error::Blank) => {
                let Some(start) = self.choose_start(error).await? else { return Ok(None) };
                self.read(&files, start, cache_bytes).await?
            }
            stored => stored?,
        };
        let group = Group::new(
            &self.process.handle,
            stored,
            self.process.peers.clone(),
            self.process.config.log_size.0,
        )?;
        let is_listed =
            |it: &&Member| self.membership.listed.iter().any(|listed| listed.node == it.node);
        for Member { name, .. } in group.members().members.iter().filter(|it| !is_listed(it)) {
            tracing::warn!(
                "add {name} to this node's [[node]] tables: it must know where to rejoin from"
            );
        }
        let group = self.group.get_or_init(|| group).clone();
        self.report();
        Ok(Some(group))
    }

    /// Tells the other threads how the replica stands.
    pub(crate) fn report(&self) -> ReplicaState {
        let state = match self.group() {
            Some(group) => ReplicaState {
                is_read: true,
                standing: Some(group.standing()),
                is_leading: group.is_leading(),
                leading_node: group.leading_node(),
                was_current: group.was_current(),
                has_vote: group.has_vote(),
            },
            None => ReplicaState { is_read: self.is_read(), ..ReplicaState::default() },
        };
        self.process.replicas.update(self.membership.group, state);
        state
    }

    /// Reports now and then, and at once when the replica has caught up or come to lead.
    pub(crate) async fn keep_reporting(&self, group: &Group) {
        loop {
            let last = self.report();
            let has_news =
                || (group.was_current(), group.is_leading()) != (last.was_current, last.is_leading);
            // A group that runs steadily is spared a wake-up for each entry.
            if last.was_current && last.has_vote && last.leading_node.is_some() {
                self.process.handle.sleep(REPORT_EVERY[0]).await;
            } else {
                self.process.handle.timeout(REPORT_EVERY[1], group.wait_until(has_news)).await;
            }
        }
    }

    /// The replica's group, once that runs.
    pub(crate) fn group(&self) -> Option<&Group> {
        self.group.get().map(|group| &**group)
    }

    /// Whether its files have been read, or found to be of no use.
    pub(crate) fn is_read(&self) -> bool {
        self.group.get().is_some() || self.is_blank.get().is_some()
    }

    /// If it leads, has a node that answers lead in its place. The caller must set a limit.
    pub(crate) async fn hand_over(&self) {
        let Some(group) = self.group().filter(|group| group.is_leading()) else { return };
        let members = group.members().members;
        let others = members.iter().filter(|it| it.votes && it.raft_id != group.own().raft_id);
        let (voters, mut running) = (others.clone().count() + 1, Vec::new());
        let ask = async |it: &Member| {
            (it.raft_id, self.process.peers.ask(&it.address, group.id(), GetNodeReport {}).await)
        };
        let mut answers: FuturesUnordered<_> = others.map(ask).collect();
        // A successor is of no use unless the others have a quorum. A silent one is then not waited
        // for.
        while let Some((raft_id, answer)) = answers.next().await {
            running.extend(answer.is_ok_and(|it| !it.joining()).then_some(raft_id));
            if 2 * running.len() > voters {
                group.hand_over(&running).await;
                return tracing::info!("has handed group {} over", group.id());
            }
        }
    }

    /// Opens the files on another thread, since that may read all of the store, and the other
    /// groups must not wait.
    async fn read(
        &self,
        files: &GroupFiles,
        start: Start,
        cache_bytes: usize,
    ) -> Result<Stored, Error> {
        let (membership, files, salt) =
            (self.membership.clone(), files.clone(), self.process.handle.random());
        let open = move || Stored::open_with_cache(membership, files, start, salt, cache_bytes);
        self.process.handle.blocking(open).await
    }

    /// The cluster's record, from the registry's leader.
    async fn latest_cluster(&self) -> Result<Cluster, Failure> {
        let get = GetClusterMap { finds_filesets: Some(true) };
        Ok(self.process.quorum.call(GroupId::REGISTRY, get).await?.cluster)
    }

    /// A further shard is founded by the node whose replica of the registry was chosen for that.
    async fn is_founder(&self) -> bool {
        let own = self.process.registry.own().map(|it| it.raft_id);
        self.latest_cluster().await.is_ok_and(|cluster| {
            own.is_some_and(|own| cluster.founder == Some(own))
                && GroupId::shard(cluster.shards() + 1) == self.membership.group
        })
    }

    /// Decides what becomes of files that are blank or damaged, in a group that has a quorum
    /// without them. The inner error is an obstacle to wait out.
    async fn join_or_leave(
        &self,
        is_blank: bool,
    ) -> Result<Result<Option<Start>, String>, Failure> {
        let Membership { group, own, .. } = &self.membership;
        // The shard may be only on nodes that this one's configuration does not list.
        let nodes = self.process.registry.members().members;
        nodes
            .iter()
            .filter(|it| it.node != own.node)
            .for_each(|it| _ = self.process.quorum.learn_of(&it.address));
        let members = self.process.quorum.call(*group, GetMembers {}).await?;
        let is_in = |members: &[Member]| members.iter().any(|it| it.node == own.node);
        let was_removed = |it: &Members| !is_blank && !is_in(&it.members) && is_in(&it.retired);
        let cluster = match *group {
            GroupId::REGISTRY => Cluster::default(),
            _ => self.latest_cluster().await?,
        };
        // Once shards move between the nodes, only the registry shows who has left the cluster.
        let is_removed = was_removed(&members)
            && (cluster.subsets().is_none()
                || was_removed(&self.process.quorum.call(GroupId::REGISTRY, GetMembers {}).await?));
        Ok(if is_removed {
            Err(REMOVED.to_owned())
        } else if cluster.places_on(*group, own.node) {
            Ok(Some(Start::Join(new_raft_id(self.process.handle.random()))))
        } else {
            Ok(None)
        })
    }

    /// Whether the cluster has grown beyond the nodes that this one lists, or has begun to move shards.
    /// The first shard exists by then, although none of the listed nodes may have it.
    async fn has_cluster_grown(&self) -> bool {
        let Process { registry, replicas, handle, .. } = &self.process;
        let is_known = || {
            let state = replicas.state(GroupId::REGISTRY);
            state.is_read && (state.standing.is_none() || registry.own().is_some())
        };
        while !is_known() {
            handle.sleep(PAUSES[0]).await;
        }
        let is_listed =
            |it: &Member| self.membership.listed.iter().any(|listed| listed.node == it.node);
        self.may_move() || !registry.members().members.iter().all(is_listed)
    }

    /// Waits until it is safe to found the group, to join it or to leave it, with files that are
    /// blank or damaged.
    async fn choose_start(&self, problem: Error) -> Result<Option<Start>, Error> {
        let Membership { group, own, listed, .. } = &self.membership;
        let others: Vec<_> = listed.iter().filter(|node| node.node != own.node).collect();
        let is_blank = matches!(problem, Error::Blank);
        let is_further = ![GroupId::REGISTRY, GroupId::ROOT_SHARD].contains(group);
        self.is_blank.set(Some(is_blank));
        self.report();
        if !is_blank {
            if others.is_empty() {
                return Err(problem);
            }
            tracing::error!("group {group}: {problem}. It will be fetched from the other nodes");
        }
        let mut patience = Patience::default();
        loop {
            let asks =
                others.iter().map(|it| self.process.peers.ask(&it.address, *group, GetReplica {}));
            let answers = join_all(asks).await;
            let has_history = answers.iter().flatten().any(|replica| replica.has_history);
            if is_further && !has_history && self.is_founder().await {
                return Ok(Some(Start::FoundAlone));
            }
            let exists =
                has_history || *group == GroupId::ROOT_SHARD && self.has_cluster_grown().await;
            let obstacle = if exists || self.process.config.join || !is_blank || is_further {
                match self.join_or_leave(is_blank).await {
                    Ok(Ok(start)) => return Ok(start),
                    Ok(Err(obstacle)) => obstacle,
                    Err(failure) => format!(
                        "group {group} can be joined only while the other nodes have a quorum: {failure}. If they have lost theirs for good, see `flashweave meta recover --help`"
                    ),
                }
            } else {
                // A node that does not answer may be the only one that still has its data. One that
                // knows the first shard to be on other nodes refuses to answer too.
                match answers.into_iter().find_map(Result::err) {
                    None if ![2, 4].contains(&listed.len()) => return Ok(Some(Start::Found)),
                    None => format!(
                        "a cluster is founded by 1, 3 or 5 metadata nodes or by more, not by {}",
                        listed.len()
                    ),
                    Some(failure) => format!(
                        "a cluster is founded when all of its metadata nodes answer: {failure}"
                    ),
                }
            };
            patience.wait(&self.process.handle, Some(obstacle)).await;
        }
    }

    /// Gets the replica its vote, and returns once it has been dismissed, so that its files can go.
    /// A node that was removed from the cluster keeps its files.
    pub(crate) async fn stay(&self, group: &Group) {
        self.join(group).await;
        let (registry, node) = (&self.process.registry, self.membership.own.node);
        registry.wait_until(|| self.may_move()).await;
        let mut polls = 0;
        loop {
            self.process.handle.sleep(DISMISSAL_POLL).await;
            let is_placed = registry.map().is_ok_and(|it| it.cluster.places_on(group.id(), node));
            let is_in_doubt = !is_placed || !group.has_vote() || !group.standing().has_leader;
            polls = if is_in_doubt && self.is_dismissed(group).await { polls + 1 } else { 0 };
            if polls > if is_placed { POLLS_BEFORE_RETURN } else { 0 } {
                return;
            }
        }
    }

    /// Whether this is a shard of a cluster whose shards move between the nodes.
    fn may_move(&self) -> bool {
        self.membership.group != GroupId::REGISTRY
            && self.process.registry.map().is_ok_and(|map| map.cluster.subsets().is_some())
    }

    /// Whether the leaders say that this replica has left its group, and its node has not left the
    /// cluster.
    async fn is_dismissed(&self, group: &Group) -> bool {
        let members_of = |group| self.process.quorum.call(group, GetMembers {});
        let Some(node) = self.process.registry.own() else { return false };
        members_of(group.id()).await.is_ok_and(|it| it.is_retired(group.own().raft_id))
            && members_of(GroupId::REGISTRY).await.is_ok_and(|it| it.get(node.raft_id).is_some())
    }

    /// Asks to be admitted, until this replica has had its vote.
    async fn join(&self, group: &Group) {
        let (member, mut patience) = (group.own(), Patience::default());
        let has_vote = |members: &Members| members.get(member.raft_id).is_some_and(|it| it.votes);
        while !has_vote(&group.members()) {
            match self.process.quorum.call(group.id(), Join { member: member.clone() }).await {
                Ok(members) if members.is_retired(member.raft_id) => {
                    // The registry's replica says so if the node has left the cluster.
                    if group.id() == GroupId::REGISTRY {
                        tracing::error!("{REMOVED}");
                    }
                    return;
                }
                Ok(members) if has_vote(&members) => {
                    return tracing::info!("has joined group {}", group.id());
                }
                outcome => {
                    let obstacle =
                        outcome.err().map(|it| format!("cannot join group {}: {it}", group.id()));
                    patience.wait(&self.process.handle, obstacle).await;
                }
            }
        }
    }

    /// Answers what needs no leader and no other group. Any other call is given back.
    pub(crate) async fn answer(&self, call: Call) -> Result<Result<Reply, Failure>, Call> {
        let running = || self.group.get().ok_or_else(starting);
        let done = |()| Done {}.into();
        Ok(match call {
            // The replica does not know yet whether it has a history.
            Call::GetReplica(_) if !self.is_read() => Err(starting()),
            Call::GetReplica(_) => Ok(flashweave_proto::Replica {
                raft_id: running().ok().map(|group| group.own().raft_id),
                has_history: running()
                    .map_or(self.is_blank.get() == Some(false), |group| group.has_history()),
                feature_level: Some(FEATURE_LEVEL),
            }
            .into()),
            Call::Raft(message) => running().map(|group| group.step(message)).map(done),
            Call::SnapshotChunk(chunk) => {
                async { running()?.receive_chunk(chunk).await }.await.map(done)
            }
            Call::GetMembers(_) => {
                async { running()?.read().await.and(running()).map(|it| it.members().into()) }.await
            }
            Call::Join(join) => {
                async { self.admit(running()?, join.member).await }.await.map(Reply::from)
            }
            Call::RemoveMember(remove) => {
                async { self.remove(running()?, &remove.name).await }.await.map(Reply::from)
            }
            other => return Err(other),
        })
    }

    async fn admit(&self, group: &Group, new: Member) -> Result<Members, Failure> {
        group.check_leading().await?;
        // The call may be an old one, from a replica that has itself been replaced since.
        let Some(level) = self.process.peers.level_of(group.id(), &new).await else {
            return Err(Failure::new(
                Code::Unavailable,
                format!("{} does not answer at {}", new.name, new.address),
            ));
        };
        if level < group.level() {
            let (name, needed) = (&new.name, group.level());
            let message = format!(
                "the cluster is at feature level {needed}, and {name} supports only {level}; upgrade it"
            );
            return Err(Failure::new(Code::Incompatible, message));
        }
        if let Some(old) = group.members().predecessor(&new)
            && self.runs(old).await
        {
            let message = format!(
                "{} has this node's name or id, and is running at {}",
                old.name, old.address
            );
            return Err(Failure::new(Code::Exists, message));
        }
        group.admit(new).await
    }

    async fn remove(&self, group: &Group, name: &str) -> Result<Members, Failure> {
        drop(group.read().await?);
        let members = group.members();
        let Some(leaving) = members.members.iter().find(|member| member.name == name) else {
            return Ok(members);
        };
        let staying: Vec<_> =
            members.members.iter().filter(|it| it.votes && *it != leaving).collect();
        let running = join_all(staying.iter().map(|member| self.runs(member))).await;
        let count = running.into_iter().filter(|&runs| runs).count();
        if 2 * count <= staying.len() && !staying.is_empty() {
            let message = format!(
                "without {name}, {count} of {} metadata nodes would be running, which is no quorum",
                staying.len()
            );
            return Err(Failure::new(Code::Invalid, message));
        }
        group.remove(leaving.raft_id).await
    }

    async fn runs(&self, member: &Member) -> bool {
        self.process.peers.level_of(self.membership.group, member).await.is_some()
    }
}

/// A number that no other replica has had, and that no configuration gives a founder.
pub(crate) fn new_raft_id(random: u64) -> u64 {
    random | 1 << 63
}

/// Pauses that grow, and a word in the log once the wait has become long.
#[derive(Default)]
struct Patience {
    pause: Duration,
    said: Option<String>,
}

impl Patience {
    async fn wait(&mut self, handle: &Handle, obstacle: Option<String>) {
        self.pause = (self.pause * 5 / 4).clamp(PAUSES[0], PAUSES[1]);
        if self.pause > PAUSES[1] / 4 && obstacle != self.said {
            obstacle.iter().for_each(|obstacle| tracing::warn!("{obstacle}"));
            self.said = obstacle;
        }
        handle.sleep(self.pause).await;
    }
}
