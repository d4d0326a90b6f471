//! Answering calls.

use std::rc::Rc;
use std::time::Duration;

use async_lock::Semaphore;
use flashweave_proto::{Code, Failure, Hello, Reply, Request, Response};
use flashweave_reactor::{Handle, Listener, Socket};
use futures_lite::future;

use crate::PROTOCOL_VERSION;
use crate::frame::{Error, Outbox, Reader};

const MAX_CALLS_IN_PROGRESS: usize = 1024;
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Accepts connections for ever, and runs `answer` on each request as a task of its own.
///
/// Tasks start in the order their requests arrived, and run to their end even if the caller has
/// gone. A malformed message closes its own connection and no other.
pub async fn serve(
    handle: Handle,
    listener: Box<dyn Listener>,
    cluster: String,
    answer: impl AsyncFn(Request) -> Result<Reply, Failure> + 'static,
) {
    let server = Rc::new(Server { handle, cluster, answer });
    loop {
        match listener.accept().await {
            Ok(socket) => server.handle.detach(server.clone().converse(socket)),
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                server.handle.sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

struct Server<F> {
    handle: Handle,
    cluster: String,
    answer: F,
}

impl<F: AsyncFn(Request) -> Result<Reply, Failure> + 'static> Server<F> {
    async fn converse(self: Rc<Self>, socket: Box<dyn Socket>) {
        let outbox = Rc::new(Outbox::default());
        match future::or(self.receive(&*socket, &outbox), async {
            Err(outbox.pump(&*socket).await)
        })
        .await
        {
            Ok(()) | Err(Error::Connection(_)) => {}
            Err(error) => tracing::warn!("closed a connection: {error}"),
        }
    }

    async fn receive(
        self: &Rc<Self>,
        socket: &(dyn Socket + 'static),
        outbox: &Rc<Outbox>,
    ) -> Result<(), Error> {
        let mut reader = Reader::default();
        let greeting = self.handle.timeout(GREETING_TIMEOUT, reader.next::<Hello>(socket)).await;
        let Some(hello) = greeting.ok_or(Error::TimedOut(GREETING_TIMEOUT))?? else {
            return Ok(());
        };
        if let Err(failure) = self.check(&hello) {
            outbox.push(&Response { id: 0, reply: Some(failure.clone().into()) })?;
            // Closing with requests unread would reset the connection, and lose the reason.
            let drain =
                async { while matches!(reader.next::<Request>(socket).await, Ok(Some(_))) {} };
            self.handle.timeout(GREETING_TIMEOUT, drain).await;
            return Err(Error::Refused(failure));
        }
        let slots = Rc::new(Semaphore::new(MAX_CALLS_IN_PROGRESS));
        while let Some(request) = reader.next::<Request>(socket).await? {
            outbox.room().await;
            slots.acquire().await.forget();
            let (server, outbox, slots) = (self.clone(), outbox.clone(), slots.clone());
            self.handle.detach(async move {
                let id = request.id;
                let reply = (server.answer)(request).await.unwrap_or_else(Reply::from);
                if id != 0
                    && let Err(error) = outbox.push(&Response { id, reply: Some(reply) })
                {
                    let failure = Failure::new(Code::TooLarge, error.to_string());
                    outbox
                        .push(&Response { id, reply: Some(failure.into()) })
                        .expect("a failure is small");
                }
                slots.add_permits(1);
            });
        }
        Ok(())
    }

    fn check(&self, hello: &Hello) -> Result<(), Failure> {
        let reason = if hello.version > PROTOCOL_VERSION {
            format!(
                "this node speaks protocol version {PROTOCOL_VERSION}, not {}; upgrade it",
                hello.version
            )
        } else if hello.cluster != self.cluster {
            format!(
                "this node belongs to cluster {:?}, not to {:.64?}",
                self.cluster, hello.cluster
            )
        } else {
            return Ok(());
        };
        Err(Failure::new(Code::Incompatible, reason))
    }
}
