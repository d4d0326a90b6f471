//! The [`Server`] answers the kernel's requests on the client's thread, and knows no type of FUSE's.
//!
//! Its calls are in `names`, `attributes`, `xattrs`, `listing`, `files` and `locks`. The state that
//! they work on belongs to its parts: [`OpenFiles`], [`Listings`], [`Sizes`], [`Waits`], [`Jobs`], and
//! the [`Shortcuts`] that it shares with the kernel's threads.
//!
//! Nothing is awaited between getting an answer from the client, noting it in the [`Kernel`], and
//! replying. So no invalidation can fall between them.

mod attributes;
mod files;
mod growth;
mod jobs;
mod listing;
mod locks;
mod names;
mod open;
mod page_writes;
mod positions;
mod shortcuts;
mod timings;
mod waiting;
mod xattrs;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use flashweave_client::vfs::Vfs;

pub(crate) use self::attributes::SetAttr;
pub(crate) use self::files::{Opened, Read};
use self::growth::Sizes;
use self::jobs::Jobs;
use self::listing::Listings;
pub(crate) use self::locks::LockRequest;
use self::open::OpenFiles;
pub(crate) use self::shortcuts::{Shortcuts, Write};
pub(crate) use self::timings::Op;
pub(crate) use self::waiting::Caller;
use self::waiting::Waits;
pub(crate) use self::xattrs::absent_xattr;
use crate::kernel::Kernel;

pub(crate) struct Server {
    vfs: Rc<Vfs>,
    kernel: Rc<Kernel>,
    /// Files and directories draw their handles from one sequence.
    last_handle: Cell<u64>,
    files: Rc<OpenFiles>,
    shortcuts: Arc<Shortcuts>,
    listings: Listings,
    sizes: Sizes,
    waits: Waits,
    jobs: Jobs,
    is_closed: async_lock::Mutex<bool>,
}

impl Server {
    pub(crate) fn new(vfs: Rc<Vfs>, shortcuts: Arc<Shortcuts>) -> Self {
        let kernel = Kernel::new(&vfs);
        vfs.observe(kernel.clone());
        vfs.detach(waiting::log_outages(vfs.clone()));
        let files = Rc::new(OpenFiles::new(vfs.clone(), kernel.clone()));
        Self {
            sizes: Sizes::new(vfs.clone(), kernel.clone(), files.clone()),
            waits: Waits::new(vfs.clone()),
            jobs: Jobs::new(vfs.clone()),
            vfs,
            kernel,
            last_handle: Cell::new(0),
            files,
            shortcuts,
            listings: Listings::default(),
            is_closed: async_lock::Mutex::new(false),
        }
    }

    pub(crate) fn vfs(&self) -> &Rc<Vfs> {
        &self.vfs
    }

    pub(crate) fn kernel(&self) -> &Kernel {
        &self.kernel
    }

    pub(crate) fn waits(&self) -> &Waits {
        &self.waits
    }

    pub(crate) fn jobs(&self) -> &Jobs {
        &self.jobs
    }

    /// Checks that the cluster can be mounted, and returns the root's inode.
    pub(crate) async fn greet(&self) -> flashweave_client::Result<u64> {
        self.vfs.attributes(self.vfs.root()).await.map(|root| root.inode)
    }

    /// Commits what has been written, and ends the client's session. A second call does nothing.
    pub(crate) async fn close(&self) -> flashweave_client::Result<()> {
        let mut is_closed = self.is_closed.lock().await;
        if std::mem::replace(&mut *is_closed, true) {
            return Ok(());
        }
        self.files.write_all_back().await;
        self.vfs.close().await
    }

    fn new_handle(&self) -> u64 {
        self.last_handle.set(self.last_handle.get() + 1);
        self.last_handle.get()
    }
}
