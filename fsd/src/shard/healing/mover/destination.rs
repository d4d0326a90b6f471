//! Who writes the data that is moved, and where to.

use std::rc::Rc;
use std::sync::Arc;

use flashweave_proto::{BlobPlace, ClusterMap, Failure, NewBlob, WriterId};
use flashweave_segment::{Appender, PooledBuffer, Writer};

/// One of this node's own writers.
pub(crate) struct Worker {
    pub(crate) id: WriterId,
    pub(crate) io: Rc<Writer>,
}

/// A worker's own segment, which it fills with data that is moved.
pub(crate) struct Destination<'a> {
    pub(crate) worker: &'a Worker,
    pub(crate) map: Arc<ClusterMap>,
    pub(crate) appender: Appender,
}

impl Destination<'_> {
    pub(crate) async fn write(
        &self,
        place: BlobPlace,
        data: PooledBuffer,
    ) -> Result<NewBlob, Failure> {
        let place =
            self.appender.write(&self.map, place, data.freeze(place.length as usize)).await?;
        Ok(NewBlob { place, epoch: self.appender.segment().epoch })
    }

    pub(crate) async fn flush(&self, blobs: impl Iterator<Item = &NewBlob>) -> Result<(), Failure> {
        let drives = blobs.flat_map(|blob| self.appender.drives(&blob.place)).collect();
        Ok(self.worker.io.flush(&self.map, &drives).await?)
    }
}
