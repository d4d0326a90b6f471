//! The records as three layers: the latest changes, the changes that are being written back, and the table.
//!
//! A transaction of `redb` costs many times what a small change does. So changes gather in memory, and
//! another thread writes them back by the thousand. Until then the Raft log is what keeps them.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Bound;
use std::sync::Arc;

use redb::{AccessGuard, ReadOnlyTable, ReadableTable, ReadableTableMetadata, Table};

use super::content::{Content, Value, decode};
use super::keys::KeyBytes;
use super::merge::{Keyed, Merge};
use crate::Error;

pub(super) type Bytes = &'static [u8];

/// What a record takes in a layer, beside its value.
const SLOT_BYTES: usize = 256;

/// All records at one moment. A clone is cheap, and does not see later changes.
#[derive(Clone)]
pub(crate) struct Layers {
    latest: Arc<Layer>,
    sealed: Arc<Layer>,
    table: Arc<ReadOnlyTable<Bytes, Bytes>>,
}

/// Changes that the table lacks.
#[derive(Clone, Default)]
pub(super) struct Layer {
    slots: BTreeMap<KeyBytes, Slot>,
    bytes: usize,
}

#[derive(Clone)]
struct Slot {
    /// `None` for a record that has been deleted.
    value: Option<Content>,
    /// The layers below have a record with this key. If not, a deletion need leave no trace.
    covers: bool,
}

/// A record that a scan has found.
pub(super) struct Found<'a>(Place<'a>);

enum Place<'a> {
    Layer(&'a [u8], Option<&'a Content>),
    Table(AccessGuard<'a, Bytes>, AccessGuard<'a, Bytes>),
}

impl Layers {
    pub(super) fn new(table: ReadOnlyTable<Bytes, Bytes>) -> Self {
        Self { latest: Arc::default(), sealed: Arc::default(), table: Arc::new(table) }
    }

    /// About how much memory the latest changes take.
    pub(super) fn latest_bytes(&self) -> usize {
        self.latest.bytes
    }

    /// What the table's pages take of its file. It reads all of them.
    pub(super) fn table_bytes(&self) -> Result<u64, Error> {
        let stats = self.table.stats()?;
        Ok(stats.stored_bytes() + stats.metadata_bytes() + stats.fragmented_bytes())
    }

    pub(super) fn get<V: Value>(&self, key: &[u8]) -> Result<Option<V>, Error> {
        match self.slot(key) {
            Some(slot) => slot.value.as_ref().map(Content::typed).transpose(),
            None => self.table.get(key)?.map(|it| decode(it.value())).transpose(),
        }
    }

    /// A record of any type.
    pub(super) fn content(&self, key: &[u8]) -> Result<Option<Content>, Error> {
        Ok(match self.slot(key) {
            Some(slot) => slot.value.clone(),
            None => self.table.get(key)?.map(|it| Content::from_bytes(it.value().to_vec())),
        })
    }

    fn slot(&self, key: &[u8]) -> Option<&Slot> {
        self.latest.slots.get(key).or_else(|| self.sealed.slots.get(key))
    }

    /// The records from `start` up to `end`, in the order of their keys.
    pub(super) fn range<'a>(
        &'a self,
        start: &[u8],
        end: Bound<&[u8]>,
    ) -> Result<impl DoubleEndedIterator<Item = Result<Found<'a>, Error>> + use<'a>, Error> {
        let bounds = (Bound::Included(start), end.map(|end| end.max(start)));
        let within = |layer: &'a Layer| {
            let slots = layer.slots.range::<[u8], _>(bounds);
            slots.map(|(key, slot)| Ok(Found(Place::Layer(key, slot.value.as_ref()))))
        };
        let stored = ReadableTable::range(&*self.table, bounds)?;
        let stored = stored.map(|it| Ok(it.map(|(key, value)| Found(Place::Table(key, value)))?));
        let all = Merge::new(Merge::new(within(&self.latest), within(&self.sealed)), stored);
        Ok(all.filter(|it| !matches!(it, Ok(Found(Place::Layer(_, None))))))
    }

    /// Puts or deletes a record. `exists` says whether there is one now.
    pub(super) fn set(&mut self, key: &[u8], value: Option<Content>, exists: bool) {
        let Layer { slots, bytes } = Arc::make_mut(&mut self.latest);
        match slots.entry(KeyBytes::from_slice(key)) {
            Entry::Occupied(it) if value.is_none() && !it.get().covers => drop(it.remove()),
            Entry::Occupied(mut it) => it.get_mut().value = value,
            Entry::Vacant(_) if value.is_none() && !exists => {}
            Entry::Vacant(it) => {
                *bytes += SLOT_BYTES + value.as_ref().map_or(0, Content::size);
                it.insert(Slot { value, covers: exists });
            }
        }
    }

    /// Returns all changes that the table lacks. They stay visible until [`Layers::settle`].
    pub(super) fn seal(&mut self) -> Arc<Layer> {
        let latest = std::mem::take(&mut self.latest);
        if self.sealed.slots.is_empty() {
            self.sealed = latest;
        } else {
            Arc::make_mut(&mut self.sealed).slots.extend(Arc::unwrap_or_clone(latest).slots);
        }
        self.sealed.clone()
    }

    /// Takes a table that has the sealed changes in their place.
    pub(super) fn settle(&mut self, table: ReadOnlyTable<Bytes, Bytes>) {
        (self.sealed, self.table) = (Arc::default(), Arc::new(table));
    }
}

impl Layer {
    pub(super) fn write_to(&self, table: &mut Table<'_, Bytes, Bytes>) -> Result<(), Error> {
        for (key, slot) in &self.slots {
            match &slot.value {
                Some(value) => table.insert(&**key, &*value.encoded())?,
                None => table.remove(&**key)?,
            };
        }
        Ok(())
    }
}

impl Found<'_> {
    pub(super) fn key(&self) -> &[u8] {
        match &self.0 {
            Place::Layer(key, _) => key,
            Place::Table(key, _) => key.value(),
        }
    }

    pub(super) fn encoded(&self) -> Cow<'_, [u8]> {
        match &self.0 {
            Place::Layer(_, value) => value.map(Content::encoded).unwrap_or_default(),
            Place::Table(_, value) => value.value().into(),
        }
    }

    pub(super) fn typed<V: Value>(&self) -> Result<V, Error> {
        match &self.0 {
            Place::Layer(_, Some(value)) => value.typed(),
            _ => decode(&self.encoded()),
        }
    }
}

impl Keyed for Result<Found<'_>, Error> {
    fn key(&self) -> Option<&[u8]> {
        self.as_ref().ok().map(Found::key)
    }
}
