//! The host's side.

use flashweave_keys::Secret;
use flashweave_nvme::auth::{self, Challenge, Descriptor, Header, Negotiate, Reply, Success, kind};
use flashweave_reactor::Handle;
use zerocopy::{FromBytes, IntoBytes};

use super::{Names, Question, hash, header, is_same};
use crate::Error;

const MALFORMED: Error = Error::Authentication("the target sent a message that does not fit");

/// Proves the host's secret on one queue, and has the controller prove its own. `exchange` sends a
/// message, and fetches the answer if it is given room for one.
pub(crate) async fn prove(
    handle: &Handle,
    secret: &Secret,
    names: Names<'_>,
    exchange: impl AsyncFn(Vec<u8>, &mut [u8]) -> Result<(), Error>,
) -> Result<(), Error> {
    let (transaction, mut answer) = (handle.random() as u16, vec![0; auth::MAX_MESSAGE_BYTES]);
    let mut offer = Descriptor {
        protocol: auth::DH_HMAC_CHAP,
        hash_count: 3,
        group_count: 1,
        ..Descriptor::default()
    };
    offer.hashes[..3].copy_from_slice(&[1, 2, 3]);
    offer.groups[0] = auth::NULL_GROUP;
    let negotiate = Negotiate {
        header: header(kind::NEGOTIATE, transaction),
        concatenation: 0,
        descriptors: 1,
    };
    exchange([negotiate.as_bytes(), offer.as_bytes()].concat(), &mut answer).await?;

    let (asked, rest) = expect::<Challenge>(&answer, kind::CHALLENGE, transaction)?;
    let hash = hash(asked.hash).filter(|_| asked.group == auth::NULL_GROUP).ok_or(MALFORMED)?;
    let own = Question::new(handle, secret, hash, transaction);
    let len = own.challenge.len();
    let theirs =
        Question { sequence: asked.sequence.get(), challenge: rest[..len].to_vec(), ..own };
    let reply = Reply {
        header: header(kind::REPLY, transaction),
        hash_bytes: len as u8,
        has_challenge: 1,
        sequence: own.sequence.into(),
        ..Reply::default()
    };
    let reply =
        [reply.as_bytes(), theirs.hosts_answer(secret, names).as_ref(), &own.challenge].concat();
    exchange(reply, &mut answer).await?;

    let (_, rest) = expect::<Success>(&answer, kind::SUCCESS1, transaction)?;
    if !is_same(&own.controllers_answer(secret, names), &rest[..len]) {
        return Err(Error::Authentication("the target does not have the cluster's key"));
    }
    let success = Success { header: header(kind::SUCCESS2, transaction), ..Success::default() };
    exchange(success.as_bytes().to_vec(), &mut []).await
}

fn expect<T: FromBytes>(
    message: &[u8],
    wanted: [u8; 2],
    transaction: u16,
) -> Result<(T, &[u8]), Error> {
    match Header::read_from_prefix(message).map_err(|_| MALFORMED)?.0 {
        Header { kind: kind::FAILURE1, .. } => {
            Err(Error::Authentication("the target refuses this host's secret"))
        }
        found if found.kind == wanted && found.transaction == transaction => {
            T::read_from_prefix(message).map_err(|_| MALFORMED)
        }
        _ => Err(MALFORMED),
    }
}
