//! Serving the waiters for locks in the order in which they came.
//!
//! The Raft log has the locks, and decides alone who holds one. The queues are only in the leader's
//! memory, so a failover loses the order and nothing else. When a lock comes free, its first waiter
//! gets a *turn*: it alone is woken, and for a short time the others are refused as if it held the lock.
//!
//! [`service::LockService`] answers the calls, [`waiters::Waiters`] keeps time, and [`queue::Queue`]
//! decides whose turn it is on one file.

mod queue;
pub(crate) mod service;
pub(crate) mod waiters;
