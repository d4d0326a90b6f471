//! A record's value in memory, in the form that it was last read or written in.

use std::any::Any;
use std::borrow::Cow;
use std::sync::Arc;

use prost::Message;

use crate::Error;

/// What a record holds.
pub(crate) trait Value: Message + Default + Clone + Send + Sync + 'static {}

impl<V: Message + Default + Clone + Send + Sync + 'static> Value for V {}

pub(crate) fn decode<M: Message + Default>(bytes: &[u8]) -> Result<M, Error> {
    M::decode(bytes).map_err(|error| Error::Damaged(error.to_string()))
}

/// A value of any type. Clones share it.
#[derive(Clone)]
pub(super) struct Content(Arc<dyn Form>);

trait Form: Any + Send + Sync {
    fn encoded(&self) -> Cow<'_, [u8]>;
    fn size(&self) -> usize;
}

struct Decoded<V>(V);

impl<V: Value> Form for Decoded<V> {
    fn encoded(&self) -> Cow<'_, [u8]> {
        self.0.encode_to_vec().into()
    }

    fn size(&self) -> usize {
        self.0.encoded_len()
    }
}

impl Form for Vec<u8> {
    fn encoded(&self) -> Cow<'_, [u8]> {
        self.into()
    }

    fn size(&self) -> usize {
        self.len()
    }
}

impl Content {
    pub(super) fn of<V: Value>(value: &V) -> Self {
        Self(Arc::new(Decoded(value.clone())))
    }

    pub(super) fn from_bytes(bytes: Vec<u8>) -> Self {
        Self(Arc::new(bytes))
    }

    pub(super) fn encoded(&self) -> Cow<'_, [u8]> {
        self.0.encoded()
    }

    /// Its length when it is encoded.
    pub(super) fn size(&self) -> usize {
        self.0.size()
    }

    pub(super) fn typed<V: Value>(&self) -> Result<V, Error> {
        match (&*self.0 as &dyn Any).downcast_ref::<Decoded<V>>() {
            Some(decoded) => Ok(decoded.0.clone()),
            None => decode(&self.encoded()),
        }
    }
}
