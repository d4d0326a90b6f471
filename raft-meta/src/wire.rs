//! Between our own messages and the `raft` crate's, whose protobuf library never sees the network.

use flashweave_proto::{GroupId, LogPosition, Members, RaftEntry, RaftMessage};
use raft::eraftpb::{ConfState, Entry, EntryType, Message, MessageType, Snapshot};
use raft::{Raft, Storage};

/// What replicas send each other. The crate's other types are its own internal signals.
const KINDS: [MessageType; 10] = [
    MessageType::MsgAppend,
    MessageType::MsgAppendResponse,
    MessageType::MsgRequestVote,
    MessageType::MsgRequestVoteResponse,
    MessageType::MsgSnapshot,
    MessageType::MsgHeartbeat,
    MessageType::MsgHeartbeatResponse,
    MessageType::MsgRequestPreVote,
    MessageType::MsgRequestPreVoteResponse,
    MessageType::MsgTimeoutNow,
];

fn kind(message: &RaftMessage) -> Option<MessageType> {
    KINDS.into_iter().find(|&kind| kind as i32 == message.kind)
}

/// Refuses what no correct replica sends, and what the `raft` crate would panic on.
pub(crate) fn check(
    message: &RaftMessage,
    members: &Members,
    raft: &Raft<impl Storage>,
) -> Result<(), &'static str> {
    const SANE: u64 = u64::MAX / 2;
    let kind = kind(message).ok_or("its type is unknown")?;
    let current = message.term >= raft.term;
    let mut entries = message.entries.iter().zip(1..);
    // A replica that lags may not yet know of its leader. The only voter cannot lag.
    let is_stranger = members.get(message.from).is_none() && members.ids(true) == [raft.id];
    let has_members = |members: &Members| {
        let ids =
            std::collections::BTreeSet::from_iter(members.members.iter().map(|it| it.raft_id));
        !members.ids(true).is_empty() && ids.len() == members.members.len() && !ids.contains(&0)
    };
    if message.to != raft.id || [raft.id, raft::INVALID_ID].contains(&message.from) || is_stranger {
        Err("it is not from another node of this cluster to this one")
    } else if message.snapshot.is_some() && !message.members.as_ref().is_some_and(has_members) {
        Err("its snapshot names no members")
    } else if message.term == 0 && kind != MessageType::MsgRequestPreVoteResponse
        || message.term.max(message.index) > SANE
    {
        Err("its term or index cannot be")
    } else if (kind == MessageType::MsgSnapshot)
        != message.snapshot.is_some_and(|position| (1..SANE).contains(&position.index))
    {
        Err("its snapshot does not fit its type")
    } else if !entries.all(|(entry, after)| {
        entry.index == message.index + after && (1..=message.term).contains(&entry.term)
    }) {
        Err("its entries are not in order")
    } else if kind == MessageType::MsgTimeoutNow
        && raft.raft_log.applied + 1 < raft.raft_log.first_index()
    {
        Err("it asks for an election while a snapshot is being installed")
    } else if kind == MessageType::MsgAppend && message.index > 0 && message.log_term == 0 {
        Err("it follows an entry of no term")
    } else if current
        && kind == MessageType::MsgAppendResponse
        && !message.reject
        && message.index > raft.raft_log.last_index()
    {
        Err("it acknowledges entries that do not exist")
    } else {
        Ok(())
    }
}

/// Whether the leader counts on entries that this replica has acknowledged, and no longer has.
pub(crate) fn shows_loss(message: &RaftMessage, raft: &Raft<impl Storage>) -> bool {
    kind(message) == Some(MessageType::MsgHeartbeat)
        && message.term >= raft.term
        && message.commit > raft.raft_log.last_index()
}

/// Converts a message that has passed [`check`].
pub(crate) fn message_to_raft(message: RaftMessage) -> Message {
    let snapshot = message.snapshot.zip(message.members.as_ref());
    Message {
        msg_type: kind(&message).unwrap_or_default(),
        from: message.from,
        to: message.to,
        term: message.term,
        log_term: message.log_term,
        index: message.index,
        commit: message.commit,
        commit_term: message.commit_term,
        reject: message.reject,
        reject_hint: message.reject_hint,
        context: message.context,
        entries: message.entries.into_iter().map(entry_to_raft).collect(),
        snapshot: snapshot.map(|(position, members)| snapshot_to_raft(position, members)).into(),
        ..Message::default()
    }
}

pub(crate) fn message_from_raft(group: GroupId, message: Message) -> RaftMessage {
    RaftMessage {
        group,
        kind: message.msg_type as i32,
        from: message.from,
        to: message.to,
        term: message.term,
        log_term: message.log_term,
        index: message.index,
        commit: message.commit,
        commit_term: message.commit_term,
        reject: message.reject,
        reject_hint: message.reject_hint,
        snapshot: snapshot_position(message.get_snapshot()),
        context: message.context,
        entries: message.entries.into_iter().map(entry_from_raft).collect(),
        members: None,
        from_address: None,
    }
}

/// To Raft, a change of members is an empty change of configuration, with our command as its context.
/// Raft then allows only one at a time, and is told what it means when it is applied.
pub(crate) fn entry_to_raft(entry: RaftEntry) -> Entry {
    let bare = Entry { term: entry.term, index: entry.index, ..Entry::default() };
    match entry.changes_members() {
        true => Entry { entry_type: EntryType::EntryConfChange, context: entry.data, ..bare },
        false => Entry { data: entry.data, ..bare },
    }
}

pub(crate) fn entry_from_raft(entry: Entry) -> RaftEntry {
    let changes_members = (entry.entry_type == EntryType::EntryConfChange).then_some(true);
    let data = if changes_members.is_some() { entry.context } else { entry.data };
    RaftEntry { term: entry.term, index: entry.index, data, changes_members }
}

pub(crate) fn conf_state(members: &Members) -> ConfState {
    ConfState { voters: members.ids(true), learners: members.ids(false), ..ConfState::default() }
}

pub(crate) fn snapshot_to_raft(position: LogPosition, members: &Members) -> Snapshot {
    let mut snapshot = Snapshot::default();
    let metadata = snapshot.mut_metadata();
    (metadata.index, metadata.term) = (position.index, position.term);
    metadata.set_conf_state(conf_state(members));
    snapshot
}

pub(crate) fn snapshot_position(snapshot: &Snapshot) -> Option<LogPosition> {
    let metadata = snapshot.get_metadata();
    (metadata.index > 0).then_some(LogPosition { index: metadata.index, term: metadata.term })
}
