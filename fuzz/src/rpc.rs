//! The server of the metadata protocol.

use std::cell::Cell;
use std::io;
use std::net::IpAddr;
use std::rc::Rc;
use std::task::{Context, Poll};

use flashweave_keys::PublicKey;
use flashweave_proto::{Code, Failure, Hello, Reply, Request};
use flashweave_reactor::{Listener, Socket};
use flashweave_rpc::{Credentials, Service, serve};
use prost::Message;

use crate::SETTLE;
use crate::world::{Pipe, World, node_key};

/// Bytes from a client of `fsd`. The first says whether they are meant for TLS, for the framing inside
/// it, or for the decoder inside a frame; and how they are split.
pub fn metadata(input: &[u8]) {
    let Some((&choice, bytes)) = input.split_first() else { return };
    let (credentials, bytes) = match choice % 4 {
        0 => (Credentials::new("fuzz", node_key()), bytes.to_vec()),
        1 => (in_the_clear(), bytes.to_vec()),
        2 => (in_the_clear(), [&greeting(), bytes].concat()),
        _ => (in_the_clear(), [greeting(), frame(bytes)].concat()),
    };
    let answer = converse(credentials, bytes, 1 << (choice >> 4));
    // Whatever decodes is answered, and nothing else is.
    if choice % 4 == 3 {
        let wants_answer = Request::decode(&input[1..]).is_ok_and(|request| request.id != 0);
        assert_eq!(!answer.is_empty(), wants_answer);
    }
}

fn in_the_clear() -> Rc<Credentials> {
    Credentials::for_simulation("fuzz", node_key())
}

fn greeting() -> Vec<u8> {
    frame(
        &Hello { version: 1, cluster: "fuzz".into(), public_key: Some(vec![0; 32]) }
            .encode_to_vec(),
    )
}

fn frame(body: &[u8]) -> Vec<u8> {
    let header =
        [*b"FWv1", (body.len() as u32).to_le_bytes(), crc_fast::crc32_iscsi(body).to_le_bytes()];
    [header.as_flattened(), body].concat()
}

/// Returns what the server has sent.
fn converse(credentials: Rc<Credentials>, bytes: Vec<u8>, piece: usize) -> Vec<u8> {
    let pipe = Rc::<Pipe>::default();
    let far = pipe.clone();
    World::run(async move |handle, _| {
        let listener = Box::new(Once(Cell::new(Some(far.socket()))));
        let _server = handle.spawn(serve(handle.clone(), listener, credentials, Rc::new(Refuser)));
        for piece in bytes.chunks(piece.max(bytes.len() / 100)) {
            far.push(piece);
            handle.sleep(SETTLE).await;
        }
        far.close();
        while Rc::strong_count(&far) > 2 {
            handle.sleep(SETTLE).await;
        }
    });
    pipe.take_output()
}

struct Once(Cell<Option<Box<dyn Socket>>>);

impl Listener for Once {
    fn poll_accept(&self, _: &mut Context<'_>) -> Poll<io::Result<Box<dyn Socket>>> {
        self.0.take().map_or(Poll::Pending, |socket| Poll::Ready(Ok(socket)))
    }
}

struct Refuser;

impl Service for Refuser {
    async fn admit(&self, _: PublicKey) -> Result<(), Failure> {
        Ok(())
    }

    async fn answer(
        &self,
        _: PublicKey,
        _: Option<IpAddr>,
        request: Request,
    ) -> Result<Reply, Failure> {
        assert_eq!(Request::decode(&request.encode_to_vec()[..]).as_ref(), Ok(&request));
        Err(Code::Invalid.into())
    }
}

#[cfg(test)]
mod tests {
    use flashweave_proto::limits::MAX_MESSAGE_BYTES;
    use flashweave_proto::{Location, Lookup};

    use super::*;

    fn request() -> Vec<u8> {
        let lookup = Lookup { at: Location::from_root("/a/b"), follow: true, map_from: Some(7) };
        Request { id: 1, call: Some(lookup.into()), ..Request::default() }.encode_to_vec()
    }

    #[test]
    fn mutated_requests_are_answered_or_end_their_connection() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut input = [vec![random.u8(..)], request()].concat();
            let at = random.usize(1..input.len());
            input[at] = random.u8(..);
            metadata(&input);
        }
    }

    #[test]
    fn nothing_is_answered_after_a_damaged_or_oversized_frame() {
        let (good, too_long) = (frame(&request()), MAX_MESSAGE_BYTES as u32 + 1);
        let answers = |first: &[u8]| {
            !converse(in_the_clear(), [&greeting(), first, &good].concat(), 99).is_empty()
        };
        assert!(answers(&[]));
        assert!(!answers(&[&good[..8], &[0; 4], &good[12..]].concat()));
        assert!(!answers(&frame(&[0xff; 3])));
        assert!(!answers(&frame(
            &[request(), vec![0xfa, 0x7f, 0x80, 0x80, 0x80, 0x04], vec![0; too_long as usize - 1]]
                .concat()
        )));
    }
}
