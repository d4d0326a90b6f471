//! The TCP transport: the life of one connection.

mod connection;

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use flashweave_fabric::Error;
use flashweave_reactor::{Handle, Sleep, Socket};

use self::connection::Connection;
use crate::Lane;
use crate::queue::Queue;

/// A host that keeps buffers of ours for this long, and moves no byte, is disconnected.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a host gets to read a termination request.
const LINGER: Duration = Duration::from_millis(500);

/// Serves one connection until it ends, and until none of its commands is left on a drive.
pub async fn serve_tcp(lane: Rc<Lane>, socket: Box<dyn Socket>) {
    let Ok(address) = socket.local_addr() else { return };
    let queue = poll_fn(|cx| Poll::Ready(Queue::new(&lane, address, cx.waker()))).await;
    let mut connection = Connection::new(&lane, queue);
    let mut watchdog = Watchdog {
        handle: lane.handle.clone(),
        timer: None,
        last_progress: (0, lane.handle.now()),
    };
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

/// Enforces the keep-alive time and [`STALL_TIMEOUT`], with one timer that is seldom touched.
struct Watchdog {
    handle: Handle,
    timer: Option<Sleep>,
    last_progress: (u64, std::time::Instant),
}

impl Watchdog {
    fn poll(&mut self, cx: &mut Context<'_>, connection: &Connection) -> Poll<Error> {
        let expiry = connection.queue.expiry();
        if self.timer.as_ref().is_some_and(|timer| {
            !timer.has_fired() && expiry.is_none_or(|expiry| timer.deadline() <= expiry)
        }) {
            return Poll::Pending;
        }
        let now = self.handle.now();
        if expiry.is_some_and(|expiry| now >= expiry) {
            return Poll::Ready(Error::Expired);
        }
        let progress = connection.bytes_moved();
        if progress != self.last_progress.0 || !connection.waits_for_host() {
            self.last_progress = (progress, now);
        } else if now - self.last_progress.1 >= STALL_TIMEOUT {
            return Poll::Ready(Error::Stalled(STALL_TIMEOUT));
        }
        let next = now + STALL_TIMEOUT / 3;
        let timer = self
            .timer
            .insert(self.handle.sleep_until(expiry.map_or(next, |expiry| expiry.min(next))));
        if Pin::new(timer).poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }
}
