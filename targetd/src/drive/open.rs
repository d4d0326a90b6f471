//! Labelling a blank drive, and loading a labelled one.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use async_lock::Semaphore;
use flashweave_config::Size;
use flashweave_proto::limits::{BLOCK_BYTES, CLUSTER_BYTES};
use flashweave_proto::{Catalog, DriveInfo};
use flashweave_reactor::{Buffer, Disk, DiskOp, Handle, Pool};
use zerocopy::IntoBytes;

use super::format::{
    self, CATALOG_BYTES, CATALOG_OFFSETS, ENTRIES_PER_BLOCK, Label, MAP_OFFSET, MapEntry,
};
use super::{ClusterMap, Contents, Drive, Volume};
use crate::DriveError;

const READ_BYTES: usize = CLUSTER_BYTES as usize;
/// Beside its two ends, a device is looked at in this many places before it counts as blank.
const SAMPLES: u64 = 256;

impl Drive {
    /// Loads a drive of `bytes` bytes, labelling it for `cluster` if it is blank.
    ///
    /// `info` gives its name, path and pool. The rest comes from the label.
    pub async fn open(
        handle: Handle,
        disk: Rc<dyn Disk>,
        bytes: u64,
        cluster: String,
        info: DriveInfo,
    ) -> Result<Self, DriveError> {
        let usable = format::clusters_for(bytes)?;
        // What the last process left in the drive's cache must not be read now and lost later.
        disk.run(0, DiskOp::Sync).await?;
        let mut reader = Reader { disk, buffer: None };
        let first = reader.read(0, BLOCK_BYTES).await?;
        let label = if format::is_labelled(first) {
            Label::decode(first, &cluster)?
        } else {
            reader.check_blank(bytes, format::data_offset(usable)).await?;
            let label = Label::new(handle.random_uuid(), usable, &cluster);
            reader.write_durably(0, label.as_bytes()).await?;
            label
        };
        let clusters = label.clusters.get();
        let data_offset = format::data_offset(clusters);
        let needed = data_offset + u64::from(clusters) * CLUSTER_BYTES;
        if bytes < needed {
            return Err(DriveError::TooSmall { actual: Size(bytes), needed: Size(needed) });
        }
        let (generation, catalog) = reader.catalog().await?;
        let volumes: Vec<_> =
            catalog.namespaces.iter().map(|entry| Arc::new(Volume::new(entry))).collect();
        let mut entries = reader.map(clusters).await?;
        for block in restore(&mut entries, &volumes, &catalog)? {
            let mut bytes = [0; BLOCK_BYTES];
            format::encode_map(
                entries.chunks(ENTRIES_PER_BLOCK).nth(block).unwrap_or_default(),
                &mut bytes,
            );
            reader.write_durably(MAP_OFFSET + (block * BLOCK_BYTES) as u64, &bytes).await?;
        }
        Ok(Self {
            info: DriveInfo { uuid: label.uuid.to_vec(), clusters: clusters.into(), ..info },
            data_offset,
            contents: Mutex::new(Contents { generation, catalog, volumes }),
            map: Mutex::new(ClusterMap::new(entries)),
            grace: Default::default(),
            failure: Default::default(),
            zeroing: Semaphore::new(1),
            flushing: Semaphore::new(1),
            flushes_started: Default::default(),
            flushes_finished: Default::default(),
        })
    }
}

/// Gives each volume its clusters. Returns the blocks of the map that had to be corrected.
fn restore(
    entries: &mut [MapEntry],
    volumes: &[Arc<Volume>],
    catalog: &Catalog,
) -> Result<Vec<usize>, DriveError> {
    let owners: BTreeMap<_, _> = volumes.iter().map(|volume| (volume.owner, volume)).collect();
    let mut corrected = Vec::new();
    for (cluster, entry) in entries.iter_mut().enumerate().filter(|(_, entry)| entry.owner != 0) {
        let address = entry.address.get();
        match owners.get(&entry.owner.get()) {
            None if entry.owner > catalog.last_owner => return Err(DriveError::Damaged("catalog")),
            Some(volume) if u64::from(address) >= volume.spec.clusters => {
                return Err(DriveError::Damaged("cluster map"));
            }
            Some(volume) if volume.cluster(address).is_none() => {
                volume.map(address, cluster as u32)
            }
            // The owner was deleted; or a crash cut short a flush that moved this address to
            // another cluster, and then the host was promised neither.
            _ => {
                *entry = MapEntry::default();
                corrected.push(cluster / ENTRIES_PER_BLOCK);
            }
        }
    }
    corrected.dedup();
    Ok(corrected)
}

struct Reader {
    disk: Rc<dyn Disk>,
    buffer: Option<Buffer>,
}

impl Reader {
    fn buffer(&mut self) -> Buffer {
        self.buffer.take().unwrap_or_else(|| Pool::new(0).take(READ_BYTES))
    }

    async fn read(&mut self, offset: u64, len: usize) -> Result<&[u8], DriveError> {
        let op = DiskOp::Read(self.buffer(), 0..len);
        self.buffer = self.disk.run(offset, op).await?;
        Ok(&self.buffer.as_deref().unwrap_or_default()[..len])
    }

    async fn write_durably(&mut self, offset: u64, bytes: &[u8]) -> Result<(), DriveError> {
        let mut buffer = self.buffer();
        buffer[..BLOCK_BYTES].fill(0);
        buffer[..bytes.len()].copy_from_slice(bytes);
        self.buffer = self.disk.run(offset, DiskOp::Write(buffer, 0..BLOCK_BYTES)).await?;
        self.disk.run(0, DiskOp::Sync).await?;
        Ok(())
    }

    /// File systems, RAID and partition tables all mark one of the two ends. The start is read as
    /// far as the map will reach, since an empty catalog and an empty map are zeros.
    async fn check_blank(&mut self, bytes: u64, data_offset: u64) -> Result<(), DriveError> {
        let blocks = bytes / BLOCK_BYTES as u64;
        let start = (0..data_offset).step_by(READ_BYTES).map(|offset| (offset, READ_BYTES));
        let end = (blocks * BLOCK_BYTES as u64 - READ_BYTES as u64, READ_BYTES);
        let samples =
            (0..SAMPLES).map(|n| (blocks * n / SAMPLES * BLOCK_BYTES as u64, BLOCK_BYTES));
        for (offset, len) in start.chain([end]).chain(samples) {
            if !format::is_blank(self.read(offset, len).await?) {
                return Err(DriveError::Foreign);
            }
        }
        Ok(())
    }

    async fn catalog(&mut self) -> Result<(u64, Catalog), DriveError> {
        let mut slots = Vec::new();
        for offset in CATALOG_OFFSETS {
            slots.extend(format::decode_catalog(self.read(offset, CATALOG_BYTES).await?));
        }
        slots
            .into_iter()
            .max_by_key(|(generation, _)| *generation)
            .ok_or(DriveError::Damaged("catalog"))
    }

    async fn map(&mut self, clusters: u32) -> Result<Vec<MapEntry>, DriveError> {
        let mut entries = vec![MapEntry::default(); clusters as usize];
        let parts = entries.chunks_mut(ENTRIES_PER_BLOCK * (READ_BYTES / BLOCK_BYTES));
        for (part, offset) in parts.zip((MAP_OFFSET..).step_by(READ_BYTES)) {
            format::decode_map(
                self.read(offset, format::map_bytes(part.len() as u32) as usize).await?,
                part,
            )?;
        }
        Ok(entries)
    }
}
