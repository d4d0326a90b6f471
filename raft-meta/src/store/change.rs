//! Writing records, through a cache that lasts for one batch of entries.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};

use flashweave_proto::{FilesetId, Owner, SessionId};
use foldhash::fast::RandomState;

use super::content::{Content, Value};
use super::history;
use super::keys::{self, Key, KeyBytes, Touched};
use super::layers::Layers;
use super::records::Records;
use crate::{Error, Fault};

/// Records are charged in units of this, which stand for the store's own overhead too.
const RECORD_UNIT_BYTES: usize = 128;

/// The records, while a batch of entries is applied to them.
pub(crate) struct Change<'t> {
    layers: &'t mut Layers,
    /// The records that the batch has read, or `None` for those that do not exist. Each create reads the
    /// same few: its directory, counters and an account.
    known: RefCell<HashMap<KeyBytes, Option<Content>, RandomState>>,
    /// Each key that was written, with what it held before.
    undo: Vec<(KeyBytes, Option<Content>)>,
    /// The log index of the entry that is being applied.
    pub(crate) index: u64,
    /// That entry's time.
    pub(crate) time_ns: i64,
    /// That entry's feature level. An entry does just what it did in the release that logged it.
    pub(crate) level: u32,
    /// The key and tenant that sent the entry, unless a node did.
    pub(crate) owner: Option<Owner>,
    pub(crate) session: Option<SessionId>,
    /// How many bytes will be freed with the last file that the entry has orphaned.
    pub(crate) orphaned: Option<u64>,
    /// By how many bytes the entry has grown each fileset's records, as far as that is not booked
    /// yet.
    pub(crate) growth: BTreeMap<FilesetId, i64>,
}

impl<'t> Change<'t> {
    pub(super) fn new(layers: &'t mut Layers) -> Self {
        let (known, undo, owner, session, orphaned, growth) = Default::default();
        Self {
            layers,
            known,
            undo,
            index: 0,
            time_ns: 0,
            level: 0,
            owner,
            session,
            orphaned,
            growth,
        }
    }

    pub(crate) fn begin_entry(&mut self, index: u64, time_ns: i64, level: u32) {
        self.undo.clear();
        self.growth.clear();
        (self.index, self.time_ns, self.level) = (index, time_ns, level);
        (self.owner, self.session) = (None, None);
    }

    /// What this entry has changed. It is read off the writes, so no command can leave any out.
    pub(crate) fn touched(&self) -> Vec<Touched> {
        let keys = self.undo.iter().filter_map(|(key, old)| keys::touched(key, old.is_some()));
        let mut touched: Vec<_> = keys.collect();
        touched.sort_unstable();
        touched.dedup();
        // An inode that is new has not also changed, however often it was written.
        let is_new = |it: &Touched| if let Touched::Created(id) = it { Some(*id) } else { None };
        let new = Vec::from_iter(touched.iter().filter_map(is_new));
        touched.retain(|it| !matches!(it, Touched::Inode(id) if new.binary_search(id).is_ok()));
        touched
    }

    /// Puts a record, or deletes it.
    pub(crate) fn set<V: Value>(&mut self, key: &Key<V>, value: Option<&V>) -> Result<(), Error> {
        match value {
            Some(value) => self.put(key, value),
            None => self.delete(key),
        }
    }

    pub(crate) fn put<V: Value>(&mut self, key: &Key<V>, value: &V) -> Result<(), Error> {
        self.log(key.bytes(), Some(Content::of(value)))
    }

    /// Puts a large record that is seldom read, without keeping a decoded copy.
    pub(crate) fn put_encoded<V: Value>(&mut self, key: &Key<V>, value: &V) -> Result<(), Error> {
        self.log(key.bytes(), Some(Content::from_bytes(value.encode_to_vec())))
    }

    pub(crate) fn delete<V>(&mut self, key: &Key<V>) -> Result<(), Error> {
        self.log(key.bytes(), None)
    }

    /// Puts or deletes a record of any type, which is moving between shards with its earlier versions.
    pub(crate) fn set_bytes(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Error> {
        self.write(key, value.map(|it| Content::from_bytes(it.to_vec())))
    }

    /// A record of any type.
    pub(super) fn bytes(&self, key: &[u8]) -> Result<Option<Vec<u8>>, Error> {
        Ok(self.layers.content(key)?.map(|it| it.encoded().into_owned()))
    }

    /// Whether there is a record of any type.
    pub(crate) fn has(&self, key: &[u8]) -> Result<bool, Error> {
        Ok(self.layers.content(key)?.is_some())
    }

    fn log(&mut self, key: &[u8], value: Option<Content>) -> Result<(), Error> {
        history::keep(self, key, value.is_none())?;
        self.write(key, value)
    }

    fn write(&mut self, key: &[u8], value: Option<Content>) -> Result<(), Error> {
        let old = self.replace(key, value)?;
        self.undo.push((KeyBytes::from_slice(key), old));
        Ok(())
    }

    fn replace(&mut self, key: &[u8], value: Option<Content>) -> Result<Option<Content>, Error> {
        let Some(payer) = keys::payer(key) else { return self.swap(key, value) };
        let cost = |value: &Option<Content>| {
            let bytes = value.as_ref().map_or(0, |it| key.len() + it.size());
            bytes.next_multiple_of(RECORD_UNIT_BYTES) as i64
        };
        let (new, old) = (cost(&value), self.swap(key, value)?);
        *self.growth.entry(payer).or_default() += new - cost(&old);
        Ok(old)
    }

    fn swap(&mut self, key: &[u8], value: Option<Content>) -> Result<Option<Content>, Error> {
        let old = match self.known.get_mut().get_mut(key) {
            Some(known) => std::mem::replace(known, value.clone()),
            None => self.layers.content(key)?,
        };
        self.layers.set(key, value, old.is_some());
        Ok(old)
    }

    /// Runs `step`. If that is refused, whatever it wrote is taken back.
    pub(crate) fn atomically<T>(
        &mut self,
        step: impl FnOnce(&mut Self) -> Result<T, Fault>,
    ) -> Result<Result<T, flashweave_proto::Failure>, Error> {
        let mark = self.undo.len();
        let failure = match step(self) {
            Ok(output) => return Ok(Ok(output)),
            Err(Fault::Fatal(error)) => return Err(error),
            Err(Fault::Refused(failure)) => failure,
        };
        for (key, old) in self.undo.split_off(mark).into_iter().rev() {
            self.replace(&key, old)?;
        }
        Ok(Err(failure))
    }
}

impl Records for Change<'_> {
    const ARE_CHANGING: bool = true;

    fn reader(&self) -> Option<SessionId> {
        self.session
    }

    fn get<V: Value>(&self, key: &Key<V>) -> Result<Option<V>, Error> {
        if let Some(known) = self.known.borrow().get(key.bytes()) {
            return known.as_ref().map(Content::typed).transpose();
        }
        let found = self.layers.get(key.bytes())?;
        let known = found.as_ref().map(Content::of);
        self.known.borrow_mut().insert(KeyBytes::from_slice(key.bytes()), known);
        Ok(found)
    }

    fn layers(&self) -> &Layers {
        self.layers
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use flashweave_proto::{Code, Counter};

    use super::Records;
    use crate::GroupFiles;
    use crate::store::{Store, keys};

    #[test]
    fn reads_and_scans_show_each_write_until_it_is_taken_back_in_whatever_layer_it_lies() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(
            GroupFiles::open(folder.path(), "shard").unwrap().store,
            None,
            crate::CACHE_BYTES,
        )
        .unwrap();
        let (mut random, mut model) = (fastrand::Rng::with_seed(1), BTreeMap::new());
        let key = |number: u64| keys::allow_list_version(number.into());
        let all = || keys::allow_list_versions().all();
        let values = |model: &BTreeMap<u64, Counter>| Vec::from_iter(model.values().copied());
        let mut earlier = (store.view().unwrap(), Vec::new());
        for _ in 0..400 {
            match random.u8(0..6) {
                0 => store.write_back().unwrap(),
                1 => drop(store.state().unwrap().layers.seal()),
                2 => earlier = (store.view().unwrap(), values(&model)),
                _ => {}
            }
            let batch = store.apply(Default::default(), |change| {
                for _ in 0..2 {
                    let (before, fails) = (model.clone(), random.u8(0..4) == 0);
                    let outcome = change.atomically(|change| {
                        for _ in 0..4 {
                            let (read, written) = (random.u64(0..16), random.u64(0..16));
                            assert_eq!(change.get(&key(read))?.as_ref(), model.get(&read));
                            let value =
                                (random.u8(0..3) > 0).then(|| Counter { value: random.u64(..) });
                            change.set(&key(written), value.as_ref())?;
                            model.remove(&written);
                            model.extend(value.map(|it| (written, it)));
                        }
                        if fails { Err(Code::Invalid.into()) } else { Ok(()) }
                    })?;
                    if outcome.is_err() {
                        model = before;
                    }
                    assert_eq!(change.values(all())?, values(&model));
                }
                Ok(())
            });
            batch.unwrap();
            assert_eq!(earlier.0.values(all()).unwrap(), earlier.1);
            let (view, mut right) = (store.view().unwrap(), values(&model).into_iter());
            let mut found = view.iter(all()).unwrap().map(|it| it.unwrap().value);
            for _ in 0..=model.len() {
                match random.bool() {
                    true => assert_eq!(found.next(), right.next()),
                    false => assert_eq!(found.next_back(), right.next_back()),
                }
            }
        }
    }
}
