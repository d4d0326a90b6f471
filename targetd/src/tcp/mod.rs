//! The TCP transport: the life of one connection.

mod connection;

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use flashweave_fabric::Error;
use flashweave_reactor::{Sleep, Socket};

use self::connection::Connection;
use crate::Lane;
use crate::queue::Queue;

/// A host that keeps buffers of ours for this long, and moves no byte, is disconnected.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Or for this long, if other connections are waiting for buffers.
const CONTENDED_STALL_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a host gets to read a termination request.
const LINGER: Duration = Duration::from_millis(500);

/// Serves one connection until it ends, and until none of its commands is left on a drive.
pub async fn serve_tcp(lane: Rc<Lane>, socket: Box<dyn Socket>) {
    let Ok(address) = socket.local_addr() else { return };
    let queue = poll_fn(|cx| Poll::Ready(Queue::new(&lane, address, cx.waker()))).await;
    let mut connection = Connection::new(&lane, queue);
    let mut watchdog = Watchdog { lane: &lane, timer: None, stalled: None };
    let error = poll_fn(|cx| match connection.turn(cx, &*socket) {
        Err(error) => Poll::Ready(error),
        Ok(()) => watchdog.poll(cx, &connection),
    })
    .await;
    if !matches!(error, Error::Closed | Error::Socket(_)) {
        tracing::warn!("closed a connection: {error}");
    }
    let farewell = connection.termination_request(&error);
    poll_fn(|cx| connection.poll_drain(cx)).await;
    if farewell {
        let linger = async {
            poll_fn(|cx| connection.flush(cx, &*socket)).await.ok();
            // Closing with input unread would reset the connection, and lose what was just sent.
            while socket.recv(&mut [0; 512]).await.is_ok_and(|len| len > 0) {
                futures_lite::future::yield_now().await;
            }
        };
        lane.handle.timeout(LINGER, linger).await;
    }
}

/// Enforces the keep-alive time and the stall time-outs, with one timer that is seldom touched.
struct Watchdog<'a> {
    lane: &'a Lane,
    timer: Option<Sleep>,
    /// If it was waiting for the host when last looked at: the bytes moved, and since when that is so.
    stalled: Option<(u64, Instant)>,
}

impl Watchdog<'_> {
    fn poll(&mut self, cx: &mut Context<'_>, connection: &Connection) -> Poll<Error> {
        let (expiry, waits_for_host) = (connection.queue.expiry(), connection.waits_for_host());
        let timer_will_do = match &self.timer {
            Some(timer) => {
                !timer.has_fired() && expiry.is_none_or(|expiry| timer.deadline() <= expiry)
            }
            None => expiry.is_none(),
        };
        if timer_will_do && (self.stalled.is_some() || !waits_for_host) {
            return Poll::Pending;
        }
        let (now, moved) = (self.lane.handle.now(), connection.bytes_moved());
        if expiry.is_some_and(|expiry| now >= expiry) {
            return Poll::Ready(Error::Expired);
        }
        self.stalled = waits_for_host
            .then(|| self.stalled.filter(|&(before, _)| before == moved).unwrap_or((moved, now)));
        let limit = if self.lane.is_contended() { CONTENDED_STALL_TIMEOUT } else { STALL_TIMEOUT };
        if self.stalled.is_some_and(|(_, since)| now - since >= limit) {
            return Poll::Ready(Error::Stalled(limit));
        }
        let next_look = self.stalled.map(|_| now + CONTENDED_STALL_TIMEOUT / 2);
        self.timer = expiry
            .into_iter()
            .chain(next_look)
            .min()
            .map(|deadline| self.lane.handle.sleep_until(deadline));
        if self.timer.as_mut().is_some_and(|timer| Pin::new(timer).poll(cx).is_ready()) {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }
}
