//! Copying a file by sharing its blobs.

use std::rc::Rc;

use flashweave_proto::{
    CloneRange, Code, Create, CreateMode, Failure, FileKind, Inode, InodeId, Layout, SetLayout,
};

use super::{Engine, OpenFile, Result};

impl Engine {
    /// Gives `create.at` a file with the bytes and the layout of another in its fileset, in one step.
    pub async fn clone_file(self: &Rc<Self>, source: &Inode, create: Create) -> Result<()> {
        let to = create.at.clone();
        let create = Create { how: CreateMode::Stage.into(), mode: source.mode & 0o777, ..create };
        self.stage_clone(source, create).await?.0.commit(Some(to)).await
    }

    /// A clone that has no name yet, and goes when it is dropped without one.
    pub(super) async fn stage_clone(
        self: &Rc<Self>,
        source: &Inode,
        create: Create,
    ) -> Result<(Rc<OpenFile>, Inode)> {
        match source.kind() {
            FileKind::File => {}
            FileKind::Directory => return Err(Code::IsDirectory.into()),
            _ => return Err(Failure::new(Code::Invalid, "it is not a regular file")),
        }
        let file = OpenFile::create(self, create, false).await?;
        let mut clone = file.known.borrow().inode.clone();
        if clone.layout != source.layout {
            clone = self.set_whole_layout(clone.id, &source.layout).await?;
        }
        let (from, to) = (source.id, clone.id);
        while clone.size < source.size {
            let (offset, length) = (clone.size, source.size - clone.size);
            let step = CloneRange {
                from,
                from_offset: offset,
                to,
                to_offset: offset,
                length,
                locked_by: None,
            };
            let stepped = self.change(step).await?;
            // The source has been cut meanwhile.
            if stepped.bytes == 0 {
                break;
            }
            clone = stepped.inode;
        }
        Ok((file, clone))
    }

    pub(super) async fn set_whole_layout(&self, id: InodeId, layout: &Layout) -> Result<Inode> {
        self.change(SetLayout {
            at: id.into(),
            stripe_count: Some(layout.stripe_count),
            chunk_bytes: Some(layout.chunk_bytes),
            copies: Some(layout.copies()),
            pool: Some(layout.pool.clone()),
            migrating: Some(true),
        })
        .await
    }
}
