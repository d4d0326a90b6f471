//! Answering calls.
//!
//! A service may run on several threads, each of which answers for some groups. A request that
//! arrives on the wrong thread is handed over, and so is its reply. A connection whose requests keep
//! going to one other thread moves there, after which they cost no hand-off.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use async_lock::Semaphore;
use flashweave_keys::PublicKey;
use flashweave_proto::limits::MAX_MESSAGE_BYTES;
use flashweave_proto::{Code, Failure, GroupId, Hello, Reply, Request, Response};
use flashweave_reactor::{Handle, Listener, Lobby, Mailbox, Socket};
use futures_channel::oneshot;
use futures_lite::future;
use rustls::ServerConfig;

use crate::channel::Channel;
use crate::frame::{Error, Outbox, Reader};
use crate::{Credentials, PROTOCOL_VERSION, tls};

const MAX_CALLS_IN_PROGRESS: usize = 1024;
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_GREETING_BYTES: usize = 1024;
/// How long a client gets to read why it is refused.
const LINGER: Duration = Duration::from_secs(2);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// How many connections are accepted before other tasks run. A turn lasts as long as all the calls
/// that are ready, so at one a turn, newcomers to a busy node would time out.
const ACCEPTS_PER_TURN: u64 = 256;
/// So many refused keys are remembered, so that each is logged once.
const MAX_DENIED_KEYS: usize = 4096;
/// A connection moves to a thread once so many requests in a row were for that one. A move costs
/// about as much as two hand-offs, so one that serves several threads in turn loses little.
const REQUESTS_BEFORE_MOVE: u64 = 8;

/// What a server does.
#[expect(async_fn_in_trait, reason = "it runs on one thread")]
pub trait Service: 'static {
    /// Fails unless the owner of this key may connect.
    async fn admit(&self, key: PublicKey) -> Result<(), Failure>;

    /// Returns when the answer of [`Service::admit`] for this key may have changed.
    async fn doubt(&self, _key: PublicKey) {
        future::pending().await
    }

    /// Counts a connection of this key until what it returns is dropped, or fails if it has too many.
    fn count_connection(&self, _key: PublicKey) -> Result<Box<dyn Send>, Failure> {
        Ok(Box::new(()))
    }

    /// The thread that answers for a group, unless any can.
    fn thread_of(&self, _group: GroupId) -> Option<usize> {
        None
    }

    /// Answers a request from the owner of this key, who calls from this machine.
    async fn answer(
        &self,
        key: PublicKey,
        machine: Option<IpAddr>,
        request: Request,
    ) -> Result<Reply, Failure>;
}

/// Accepts connections for ever, and answers each request in a task of its own.
///
/// Tasks start in the order their requests arrived, and run to their end even if the caller has
/// gone. A malformed message closes its own connection and no other.
pub async fn serve<S: Service>(
    handle: Handle,
    listener: Box<dyn Listener>,
    credentials: Rc<Credentials>,
    service: Rc<S>,
) {
    let threads = Arc::new([Mailbox::default()]);
    Server::new(handle, credentials, service, threads, 0).accept(listener, 0..1).await;
}

/// A service on one thread.
pub struct Server<S> {
    handle: Handle,
    credentials: Rc<Credentials>,
    tls: Option<Arc<ServerConfig>>,
    lobby: Rc<Lobby>,
    /// The denials that have been logged. Those of a metadata node name their keys.
    denied: RefCell<BTreeSet<String>>,
    service: Rc<S>,
    /// The ways to the servers of all threads, and this one's place among them.
    threads: Arc<[Mailbox<Self>]>,
    own: usize,
}

/// What the calls of one connection share, on whichever threads they run.
struct Client {
    key: PublicKey,
    machine: Option<IpAddr>,
    outbox: Outbox,
    /// One permit for each call that may yet start.
    slots: Semaphore,
}

/// A connection that has been let in, without its channel.
struct Conversation {
    client: Arc<Client>,
    reader: Reader,
    _counted: Box<dyn Send>,
}

impl<S: Service> Server<S> {
    /// The server of the thread that has place `own` in `threads`. The caller must serve that
    /// mailbox with it.
    pub fn new(
        handle: Handle,
        credentials: Rc<Credentials>,
        service: Rc<S>,
        threads: Arc<[Mailbox<Self>]>,
        own: usize,
    ) -> Rc<Self> {
        let tls = credentials.tls().map(|_| tls::server(&credentials.key()));
        let (lobby, denied) = Default::default();
        Rc::new(Self { handle, credentials, tls, lobby, denied, service, threads, own })
    }

    /// Accepts connections for ever, as [`serve`] does. The threads in `greeters` take turns to shake
    /// hands with them. The order of tasks holds among the requests for each group.
    pub async fn accept(self: Rc<Self>, listener: Box<dyn Listener>, greeters: Range<usize>) {
        for (accepted, greeter) in (1u64..).zip(greeters.cycle()) {
            match listener.accept().await {
                Ok(socket) if greeter == self.own => self.handle.detach(self.clone().begin(socket)),
                Ok(socket) => {
                    let parcel = socket.into_parcel();
                    let begin = async move |server: Rc<Self>| match parcel(&server.handle) {
                        Ok(socket) => server.begin(socket).await,
                        Err(error) => tracing::warn!("cannot take a connection on: {error}"),
                    };
                    self.threads[greeter].spawn(begin).await;
                }
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    self.handle.sleep(ACCEPT_PAUSE).await;
                }
            }
            // Yield, so that connections which were evicted from the lobby close before more come in.
            if accepted.is_multiple_of(ACCEPTS_PER_TURN) {
                future::yield_now().await;
            }
        }
    }

    async fn begin(self: Rc<Self>, socket: Box<dyn Socket>) {
        let (machine, (evict, evicted)) = (socket.peer_ip(), oneshot::channel());
        let seat = self.lobby.enter(machine, move || _ = evict.send(()));
        let Ok(channel) = Channel::to_client(socket, self.tls.clone()) else { return };
        let (mut reader, outbox) = (Reader::default(), Outbox::default());
        let greeting = async {
            let greeted =
                self.handle.timeout(GREETING_TIMEOUT, self.greet(&channel, &mut reader)).await;
            let greeted = greeted.unwrap_or(Err(Error::TimedOut(GREETING_TIMEOUT)));
            let count =
                |key| Ok((key, self.service.count_connection(key).map_err(Error::Refused)?));
            self.explain(&channel, &outbox, greeted.and_then(count)).await
        };
        let eviction = async {
            _ = evicted.await;
            Err(Error::Connection("it was evicted".into()))
        };
        let greeted = future::or(eviction, greeting).await;
        drop(seat);
        match greeted {
            Ok((key, _counted)) => {
                let slots = Semaphore::new(MAX_CALLS_IN_PROGRESS);
                let client = Arc::new(Client { key, machine, outbox, slots });
                self.converse(channel, Conversation { client, reader, _counted }).await;
            }
            Err(error) => self.log_end(machine, error),
        }
    }

    /// Serves a connection until it ends, or moves to another thread.
    async fn converse(&self, channel: Channel, mut conversation: Conversation) {
        let Conversation { client, reader, .. } = &mut conversation;
        let sending = async { Err(client.outbox.pump(&channel).await) };
        let work = future::or(self.receive(client, reader, &channel), sending);
        let ending = future::or(self.watch(client.key), work).await;
        match self.explain(&channel, &client.outbox, ending).await {
            Ok(Some(thread)) => {
                let parcel = channel.into_parcel();
                let resume = async move |server: Rc<Self>| match parcel(&server.handle) {
                    Ok(channel) => server.resume(channel, conversation).await,
                    Err(error) => tracing::warn!("cannot take a connection over: {error}"),
                };
                self.threads[thread].spawn(resume).await;
            }
            Ok(None) => {}
            Err(error) => self.log_end(client.machine, error),
        }
    }

    /// [`Server::converse`] in a box, since that starts itself again on another thread.
    fn resume(
        &self,
        channel: Channel,
        conversation: Conversation,
    ) -> Pin<Box<dyn Future<Output = ()> + '_>> {
        Box::pin(self.converse(channel, conversation))
    }

    fn log_end(&self, machine: Option<IpAddr>, error: Error) {
        match error {
            Error::Connection(_) => {}
            // This node cannot judge the key, and has sent the client on to one that can.
            Error::Refused(failure) if failure.code() == Code::NotLeader => {}
            Error::Refused(failure) if self.was_logged(&failure) => {}
            _ if !self.lobby.may_complain(self.handle.now()) => {}
            error => tracing::warn!(
                "closed a connection{}: {error}",
                machine.map_or(String::new(), |ip| format!(" from {ip}"))
            ),
        }
    }

    /// Whether a denial has been logged before. A mount whose key is revoked asks again for as long
    /// as it runs.
    fn was_logged(&self, refusal: &Failure) -> bool {
        let mut denied = self.denied.borrow_mut();
        if denied.len() == MAX_DENIED_KEYS {
            denied.clear();
        }
        refusal.code() == Code::Denied && !denied.insert(refusal.message.clone())
    }

    async fn greet(&self, channel: &Channel, reader: &mut Reader) -> Result<PublicKey, Error> {
        let proven = channel.shake_hands(&mut reader.buffer).await?;
        let hello: Option<Hello> = reader.next(channel, MAX_GREETING_BYTES).await?;
        let hello = hello.ok_or(Error::Connection("it closed the connection".into()))?;
        let named =
            || Some(PublicKey(hello.public_key().try_into().ok()?)).filter(|_| self.tls.is_none());
        let key = proven.or_else(named).ok_or(Error::Malformed("it has no key"))?;
        self.check(&hello).map_err(Error::Refused)?;
        self.service.admit(key).await.map_err(Error::Refused)?;
        Ok(key)
    }

    /// Tells a client why it is refused, if it is.
    async fn explain<T>(
        &self,
        channel: &Channel,
        outbox: &Outbox,
        outcome: Result<T, Error>,
    ) -> Result<T, Error> {
        if let Err(Error::Refused(failure)) = &outcome {
            let farewell = async {
                drop(
                    outbox
                        .send_last(
                            channel,
                            &Response { id: 0, reply: Some(failure.clone().into()) },
                        )
                        .await,
                );
                // Closing with requests unread would reset the connection, and lose the reason.
                channel.drain().await;
            };
            self.handle.timeout(LINGER, farewell).await;
        }
        outcome
    }

    /// Returns when a key has been revoked.
    async fn watch<T>(&self, key: PublicKey) -> Result<T, Error> {
        loop {
            self.service.doubt(key).await;
            self.service.admit(key).await.map_err(Error::Refused)?;
        }
    }

    /// Starts a task for each request. It returns the thread that the connection should move to, or
    /// none once the client has closed it.
    async fn receive(
        &self,
        client: &Arc<Client>,
        reader: &mut Reader,
        channel: &Channel,
    ) -> Result<Option<usize>, Error> {
        let (mut last, mut in_a_row) = (self.own, 0);
        while let Some(request) = reader.next::<Request>(channel, MAX_MESSAGE_BYTES).await? {
            client.outbox.room().await;
            client.slots.acquire().await.forget();
            let thread = self.service.thread_of(request.group).unwrap_or(self.own);
            in_a_row = if std::mem::replace(&mut last, thread) == thread { in_a_row } else { 0 };
            let caller = client.clone();
            if thread == self.own {
                self.handle.detach(caller.answer(self.service.clone(), request));
                continue;
            }
            let answer =
                async move |server: Rc<Self>| caller.answer(server.service.clone(), request).await;
            self.threads[thread].spawn(answer).await;
            // The connection follows its requests through the same mailbox, so it overtakes none.
            in_a_row += 1;
            if in_a_row >= REQUESTS_BEFORE_MOVE && !client.outbox.is_sending() {
                return Ok(Some(thread));
            }
        }
        Ok(None)
    }

    fn check(&self, hello: &Hello) -> Result<(), Failure> {
        let cluster = &self.credentials.cluster;
        let reason = if hello.version > PROTOCOL_VERSION {
            format!(
                "this node speaks protocol version {PROTOCOL_VERSION}, not {}; upgrade it",
                hello.version
            )
        } else if hello.cluster != *cluster {
            format!("this node belongs to cluster {cluster:?}, not to {:.64?}", hello.cluster)
        } else {
            return Ok(());
        };
        Err(Failure::new(Code::Incompatible, reason))
    }
}

impl Client {
    async fn answer(self: Arc<Self>, service: Rc<impl Service>, request: Request) {
        let id = request.id;
        let reply = service.answer(self.key, self.machine, request).await;
        let reply = Some(reply.unwrap_or_else(Reply::from));
        if id != 0
            && let Err(error) = self.outbox.push(&Response { id, reply })
        {
            let reply = Some(Failure::new(Code::TooLarge, error.to_string()).into());
            self.outbox.push(&Response { id, reply }).expect("a failure is small");
        }
        self.slots.add_permits(1);
    }
}
