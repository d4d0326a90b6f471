//! The log on disk: batches, appended with one sync each.
//!
//! Each batch is a record that starts on a block of its own, so that a torn write cannot reach an
//! earlier one. Only the last record can be torn; a bad one with a good one after it is damage.
//! So that this holds for the last batch too, an empty record is put after it once it is synced.
//! Compaction writes what remains as the first record of the other file. Files are overwritten in
//! place, which spares the file system's journal, and a random salt tells old records from new.

use std::io;
use std::sync::Arc;

use crc_fast::crc32_iscsi;
use flashweave_proto::LogBatch;
use flashweave_proto::limits::BLOCK_BYTES;
use prost::Message;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{DurableFile, Error};

const MAGIC: [u8; 8] = *b"FWRAFTLG";
/// The format's version. Version 2 adds the empty record.
const VERSION: u32 = 2;
/// A file grows by zeros that are written ahead, so that few syncs have a new size to store.
const GROWTH_BYTES: u64 = 256 << 10;
/// The bytes of a header that its CRC does not cover.
const UNCOVERED_BYTES: usize = 16;

#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    version: U32,
    crc: U32,
    generation: U64,
    salt: U64,
    len: U64,
}

pub(crate) struct LogFile {
    files: [Arc<dyn DurableFile>; 2],
    /// How often the log has been rewritten. Its parity picks the file in use.
    generation: u64,
    salt: u64,
    end: u64,
    /// The sizes of the files. Asking would have Linux give the next write a time of its own, which its
    /// sync might then have to store.
    sizes: [u64; 2],
}

impl LogFile {
    /// Returns the batches in order. If there are none, the first write must be a [`LogFile::rewrite`].
    pub(crate) fn open(files: [Arc<dyn DurableFile>; 2]) -> Result<(Self, Vec<LogBatch>), Error> {
        let mut newest: Option<(Header, Vec<u8>)> = None;
        let mut was_used = false;
        for file in &files {
            // Sync first, because what a killed process wrote is about to be relied on.
            file.sync().map_err(Error::Log)?;
            let mut bytes = vec![0; file.size().map_err(Error::Log)? as usize];
            file.read(0, &mut bytes).map_err(Error::Log)?;
            was_used |= bytes.chunks(BLOCK_BYTES).skip(1).any(|block| block.starts_with(&MAGIC));
            if let Some((header, _)) = parse(&bytes)?
                && newest.as_ref().is_none_or(|(other, _)| other.generation < header.generation)
            {
                newest = Some((header, bytes));
            }
        }
        if was_used && newest.is_none() {
            return Err(Error::Damaged("the Raft log's first record is bad".into()));
        }
        let (first, bytes) = newest.unwrap_or_default();
        let size = |at: usize| files[at].size().map_err(Error::Log);
        let (sizes, generation, salt) =
            ([size(0)?, size(1)?], first.generation.get(), first.salt.get());
        let mut log = Self { files, generation, salt, end: 0, sizes };
        let mut batches = Vec::new();
        let mut offset = 0;
        while offset < bytes.len() {
            match parse(&bytes[offset..])
                .ok()
                .flatten()
                .filter(|(header, _)| header.salt == first.salt)
            {
                None => offset += BLOCK_BYTES,
                Some(_) if offset as u64 != log.end => {
                    return Err(Error::Damaged(format!(
                        "the Raft log has a bad record at byte {}",
                        log.end
                    )));
                }
                Some((_, [])) => offset += BLOCK_BYTES,
                Some((_, body)) => {
                    batches.push(
                        LogBatch::decode(body)
                            .map_err(|error| Error::Damaged(error.to_string()))?,
                    );
                    offset += (size_of::<Header>() + body.len()).next_multiple_of(BLOCK_BYTES);
                    log.end = offset as u64;
                }
            }
        }
        if !batches.is_empty() {
            log.retire_other().map_err(Error::Log)?;
        }
        Ok((log, batches))
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.end
    }

    pub(crate) fn append(&mut self, batch: &LogBatch) -> io::Result<()> {
        let mut record = self.record(Some(batch));
        record.resize(record.len().next_multiple_of(BLOCK_BYTES), 0);
        let file = &self.files[self.generation as usize % 2];
        let end = self.end + record.len() as u64;
        let size = &mut self.sizes[self.generation as usize % 2];
        if end >= *size {
            record.resize(((end + 1).next_multiple_of(GROWTH_BYTES) - self.end) as usize, 0);
        }
        file.write(self.end, &record)?;
        *size = (*size).max(self.end + record.len() as u64);
        self.end = end;
        file.sync()?;
        // The empty record needs no sync of its own, and the next batch takes its place.
        file.write(end, &self.record(None))
    }

    fn record(&self, batch: Option<&LogBatch>) -> Vec<u8> {
        let header = Header {
            magic: MAGIC,
            version: VERSION.into(),
            crc: 0.into(),
            generation: self.generation.into(),
            salt: self.salt.into(),
            len: (batch.map_or(0, Message::encoded_len) as u64).into(),
        };
        let mut record = header.as_bytes().to_vec();
        batch.iter().for_each(|batch| batch.encode(&mut record).expect("a vector grows"));
        let crc = crc32_iscsi(&record[UNCOVERED_BYTES..]);
        record[UNCOVERED_BYTES - 4..UNCOVERED_BYTES].copy_from_slice(&crc.to_le_bytes());
        record
    }

    /// Replaces the whole log by one batch.
    pub(crate) fn rewrite(&mut self, batch: &LogBatch, salt: u64) -> io::Result<()> {
        (self.generation, self.salt, self.end) = (self.generation + 1, salt, 0);
        self.append(batch)?;
        self.retire_other()
    }

    /// Invalidates the file that is not in use, or damage to the other would silently bring the
    /// older log back.
    fn retire_other(&self) -> io::Result<()> {
        let other = &self.files[(self.generation as usize + 1) % 2];
        other.write(0, &[0; BLOCK_BYTES])?;
        other.sync()
    }
}

/// The record at the start of `bytes`, if there is a whole one.
fn parse(bytes: &[u8]) -> Result<Option<(Header, &[u8])>, Error> {
    let Some((header, rest)) =
        Header::read_from_prefix(bytes).ok().filter(|(header, _)| header.magic == MAGIC)
    else {
        return Ok(None);
    };
    if header.version > VERSION {
        return Err(Error::Newer(format!("the Raft log has format version {}", header.version)));
    }
    let body = rest.get(..header.len.get() as usize);
    Ok(body
        .filter(|body| {
            header.crc == crc32_iscsi(&bytes[UNCOVERED_BYTES..size_of::<Header>() + body.len()])
        })
        .map(|body| (header, body)))
}

#[cfg(test)]
mod tests {
    use flashweave_proto::LogBatch;

    use super::LogFile;
    use crate::{Error, GroupFiles};

    fn batch(term: u64) -> LogBatch {
        LogBatch { term, ..LogBatch::default() }
    }

    /// A log with the terms 1, 2 and 3, which lies in `logs[1]`.
    fn three_batches() -> GroupFiles {
        let files = GroupFiles::open(tempfile::tempdir().unwrap().path(), "group").unwrap();
        let (mut log, _) = LogFile::open(files.logs.clone()).unwrap();
        log.rewrite(&batch(1), 7).unwrap();
        log.append(&batch(2)).unwrap();
        log.append(&batch(3)).unwrap();
        files
    }

    fn terms(files: &GroupFiles) -> Result<Vec<u64>, Error> {
        Ok(LogFile::open(files.logs.clone())?.1.iter().map(|batch| batch.term).collect())
    }

    #[test]
    fn a_torn_last_record_is_dropped_and_written_over() {
        let files = three_batches();
        // Its sync never ended, so nothing follows it.
        files.logs[1].write(3 * 4096, &[0; 4096]).unwrap();
        files.logs[1].write(2 * 4096 + 41, &[0xff]).unwrap();
        assert_eq!(terms(&files).unwrap(), [1, 2]);
        LogFile::open(files.logs.clone()).unwrap().0.append(&batch(4)).unwrap();
        assert_eq!(terms(&files).unwrap(), [1, 2, 4]);
    }

    #[test]
    fn a_bad_record_that_was_synced_is_damage_even_if_it_is_the_last() {
        for record in 0..3 {
            let files = three_batches();
            files.logs[1].write(record * 4096 + 41, &[0xff]).unwrap();
            assert!(matches!(terms(&files), Err(Error::Damaged(_))));
        }
    }

    #[test]
    fn records_from_before_a_compaction_do_not_come_back() {
        let files = three_batches();
        let (mut log, _) = LogFile::open(files.logs.clone()).unwrap();
        log.rewrite(&batch(4), 8).unwrap();
        log.rewrite(&batch(5), 9).unwrap();
        assert_eq!(terms(&files).unwrap(), [5]);
        files.logs[1].write(41, &[0xff]).unwrap();
        assert!(matches!(terms(&files), Err(Error::Damaged(_))));
    }

    #[test]
    fn a_newer_format_is_refused() {
        let files = three_batches();
        files.logs[1].write(8, &[3]).unwrap();
        assert!(matches!(terms(&files), Err(Error::Newer(_))));
    }
}
