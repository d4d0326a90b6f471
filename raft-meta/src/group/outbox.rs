//! Gathering the messages for followers that a quorum can do without.
//!
//! A commit needs only a majority. So while commits follow each other closely, the other followers get
//! theirs together, and one sync there serves many. If a follower that is needed falls silent, a commit
//! waits for at most [`GATHERING`], and the follower that answers is then ahead and takes its place.

use std::collections::BTreeMap;
use std::mem;
use std::time::{Duration, Instant};

use raft::eraftpb::{Message, MessageType};

/// The least time between two sendings to a spare follower.
const GATHERING: Duration = Duration::from_millis(2);
/// Messages are sent at once when they have this many bytes of entries, or are this many.
const GATHERED_BYTES: usize = 64 << 10;
const GATHERED_MESSAGES: usize = 64;

/// What waits for each follower that was sent something a moment ago.
#[derive(Default)]
pub(super) struct Outbox(BTreeMap<u64, Queue>);

struct Queue {
    messages: Vec<Message>,
    bytes: usize,
    due: Instant,
}

impl Outbox {
    /// Keeps the messages that can wait, and returns those that are to be sent now.
    pub(super) fn sort(&mut self, all: Vec<Message>, spare: &[u64], now: Instant) -> Vec<Message> {
        let mut urgent = Vec::new();
        for message in all {
            let can_wait = spare.contains(&message.to)
                && matches!(message.msg_type, MessageType::MsgAppend | MessageType::MsgHeartbeat);
            let new = || Queue { messages: Vec::new(), bytes: 0, due: now };
            let queue = self.0.entry(message.to).or_insert_with(new);
            queue.push(message);
            if !can_wait || queue.is_full() || queue.due <= now {
                urgent.extend(queue.take(now));
            }
        }
        urgent
    }

    /// The messages whose time has come, and when the next are due.
    pub(super) fn take_due(&mut self, now: Instant) -> (Vec<Message>, Option<Instant>) {
        self.0.retain(|_, queue| now < queue.due || !queue.messages.is_empty());
        let due = self.0.values_mut().filter(|it| it.due <= now).flat_map(|it| it.take(now));
        let due = due.collect();
        (due, self.0.values().filter(|it| !it.messages.is_empty()).map(|it| it.due).min())
    }
}

impl Queue {
    fn push(&mut self, mut message: Message) {
        self.bytes += message.entries.iter().map(|entry| entry.data.len()).sum::<usize>();
        match self.messages.last_mut().filter(|last| is_continued_by(last, &message)) {
            Some(last) => {
                message.take_entries().into_iter().for_each(|entry| last.entries.push(entry));
                last.commit = message.commit;
            }
            None => self.messages.push(message),
        }
    }

    fn is_full(&self) -> bool {
        self.bytes >= GATHERED_BYTES || self.messages.len() >= GATHERED_MESSAGES
    }

    fn take(&mut self, now: Instant) -> Vec<Message> {
        (self.bytes, self.due) = (0, now + GATHERING);
        mem::take(&mut self.messages)
    }
}

fn is_continued_by(first: &Message, second: &Message) -> bool {
    [first, second].iter().all(|it| it.msg_type == MessageType::MsgAppend)
        && first.term == second.term
        && first.index + first.entries.len() as u64 == second.index
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use raft::eraftpb::{Entry, Message, MessageType};

    use super::{GATHERING, Outbox};

    fn append(to: u64, index: u64) -> Message {
        let entries = vec![Entry { index: index + 1, ..Entry::default() }].into();
        Message { msg_type: MessageType::MsgAppend, to, index, entries, ..Message::default() }
    }

    fn shape(messages: Vec<Message>) -> Vec<(u64, u64, usize)> {
        messages.iter().map(|it| (it.to, it.index, it.entries.len())).collect()
    }

    #[test]
    fn a_spare_follower_gets_a_lone_entry_at_once_and_a_run_of_them_together() {
        let (mut outbox, now) = (Outbox::default(), Instant::now());
        let mut send =
            |index| shape(outbox.sort(vec![append(2, index), append(3, index)], &[3], now));
        assert_eq!(send(0), [(2, 0, 1), (3, 0, 1)]);
        assert_eq!([send(1), send(2), send(7)], [[(2, 1, 1)], [(2, 2, 1)], [(2, 7, 1)]]);
        assert_eq!(outbox.take_due(now), (Vec::new(), Some(now + GATHERING)));
        assert_eq!(shape(outbox.take_due(now + GATHERING).0), [(3, 1, 2), (3, 7, 1)]);
    }

    #[test]
    fn a_follower_that_is_needed_again_gets_what_was_kept_first() {
        let (mut outbox, now) = (Outbox::default(), Instant::now());
        outbox.sort(vec![append(3, 0), append(3, 1)], &[3], now);
        assert_eq!(shape(outbox.sort(vec![append(3, 2)], &[2], now)), [(3, 1, 2)]);
        assert_eq!(outbox.take_due(now), (Vec::new(), None));
    }
}
