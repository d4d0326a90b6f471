//! Each of `fuser`'s calls.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::time::SystemTime;

use flashweave_client::FileType;
use flashweave_client::vfs::{AttributeChange, LockOwner, NewNode, Usage};
use fuser::{
    BsdFileFlags, CopyFileRangeFlags, Errno, FileHandle, Filesystem, FopenFlags, Forget, INodeNo,
    InitFlags, KernelConfig, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData,
    ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyLock, ReplyLseek, ReplyOpen,
    ReplyStatfs, ReplyWrite, ReplyXattr, Request, RequestId, TimeOrNow, WriteFlags,
};

use super::{Dispatcher, caller};
use crate::fuse::convert;
use crate::fuse::reply::{GENERATION, attributes, created, done, entry, opened, sized};
use crate::server::{Caller, LockRequest, Op, Read, SetAttr, Write, absent_xattr};
use crate::stat::Entry;

const MAX_WRITE_BYTES: u32 = 1 << 20;
/// Read-ahead and asynchronous requests that may be outstanding. The kernel's own limit is 12.
const MAX_BACKGROUND: u16 = 128;
const BLOCK_BYTES: u32 = 4096;
const MAX_NAME_BYTES: u32 = 255;

fn new_node(file_type: FileType, mode: u32, Owner { uid, gid }: Owner) -> NewNode {
    NewNode { file_type, mode, uid, gid, device: None, symlink_target: None }
}

impl Filesystem for Dispatcher {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // The write-back cache stays off: it writes whole pages, over other nodes' bytes in them.
        let wanted = InitFlags::FUSE_POSIX_LOCKS
            | InitFlags::FUSE_FLOCK_LOCKS
            | InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_READDIRPLUS_AUTO
            | InitFlags::FUSE_ASYNC_DIO
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_CACHE_SYMLINKS
            | InitFlags::FUSE_HANDLE_KILLPRIV_V2
            | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP;
        let refused = |what: &str| io::Error::other(format!("FUSE refuses our {what}"));
        config.add_capabilities(wanted & config.capabilities()).map_err(|_| refused("features"))?;
        config.set_max_write(MAX_WRITE_BYTES).map_err(|_| refused("size of a write"))?;
        config.set_max_background(MAX_BACKGROUND).map_err(|_| refused("depth"))?;
        Ok(())
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> Result<(), Errno> {
        self.runner.spawn(async move |server| server.waits().interrupt(request.0));
        Ok(())
    }

    fn forget(&self, _: &Request, node: INodeNo, lookups: u64) {
        let inode = self.root.inode(node);
        self.runner.spawn(async move |server| server.kernel().forget(inode, lookups));
    }

    fn batch_forget(&self, _: &Request, nodes: &[Forget]) {
        let nodes: Vec<_> =
            nodes.iter().map(|it| (self.root.inode(it.ino()), it.nlookup())).collect();
        self.runner.spawn(async move |server| {
            nodes.into_iter().for_each(|(inode, lookups)| server.kernel().forget(inode, lookups));
        });
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let name = name.to_owned();
        let directory = self.root.inode(parent);
        answer!(self, request, reply, |server| server.lookup((directory, &name)), entry(self.root));
    }

    fn getattr(
        &self,
        request: &Request,
        node: INodeNo,
        handle: Option<FileHandle>,
        reply: ReplyAttr,
    ) {
        let (thread, handle) = (request.pid(), handle.map(|it| it.0));
        let inode = self.root.inode(node);
        answer!(
            self,
            request,
            reply,
            |server| server.stat(thread, inode, handle),
            attributes(self.root)
        );
    }

    fn setattr(
        &self,
        request: &Request,
        node: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        accessed: Option<TimeOrNow>,
        modified: Option<TimeOrNow>,
        _: Option<SystemTime>,
        handle: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        drop_privileges: bool,
        reply: ReplyAttr,
    ) {
        let (accessed, modified) = (accessed.map(convert::time), modified.map(convert::time));
        let change = AttributeChange { mode, uid, gid, accessed, modified };
        let (handle, caller_uid) = (handle.map(|it| it.0), request.uid());
        let set = SetAttr { change, size, handle, drop_privileges, caller_uid };
        let inode = self.root.inode(node);
        answer!(
            self,
            request,
            reply,
            |server| server.set_attributes(inode, set),
            attributes(self.root)
        );
    }

    fn readlink(&self, request: &Request, node: INodeNo, reply: ReplyData) {
        let send = |reply: ReplyData, target: Vec<u8>| reply.data(&target);
        let inode = self.root.inode(node);
        answer!(self, request, reply, |server| server.read_link(inode), send);
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        device: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        match convert::file_type(mode) {
            Ok(kind) => {
                let new = NewNode { device: Some(device), ..new_node(kind, mode, owner) };
                self.make(request, parent, name, new, reply);
            }
            Err(errno) => reply.error(convert::errno(errno)),
        }
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        self.make(request, parent, name, new_node(FileType::Directory, mode, owner), reply);
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let symlink_target = Some(target.to_owned());
        let new = NewNode { symlink_target, ..new_node(FileType::Symlink, 0o777, owner) };
        self.make(request, parent, name, new, reply);
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, parent, name, false, reply);
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, parent, name, true, reply);
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let (from, to) = (self.root.inode(parent), self.root.inode(new_parent));
        let (name, new_name) = (name.to_owned(), new_name.to_owned());
        answer!(
            self,
            request,
            reply,
            |server| async {
                server.rename((from, &name), (to, &new_name), convert::rename_mode(flags)?).await
            },
            done
        );
    }

    fn link(
        &self,
        request: &Request,
        node: INodeNo,
        parent: INodeNo,
        name: &OsStr,
        reply: ReplyEntry,
    ) {
        let (directory, name) = (self.root.inode(parent), name.to_owned());
        let inode = self.root.inode(node);
        answer!(
            self,
            request,
            reply,
            |server| server.link(inode, (directory, &name)),
            entry(self.root)
        );
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        flags: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        let (directory, name, new) =
            (self.root.inode(parent), name.to_owned(), new_node(FileType::File, mode, owner));
        let pid = request.pid();
        answer!(
            self,
            request,
            reply,
            |server| server.create(pid, (directory, &name), new, flags),
            created(self.root)
        );
    }

    fn tmpfile(
        &self,
        request: &Request,
        parent: INodeNo,
        mode: u32,
        _: u32,
        flags: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        let (directory, new) = (self.root.inode(parent), new_node(FileType::File, mode, owner));
        let pid = request.pid();
        answer!(
            self,
            request,
            reply,
            |server| server.create_unnamed(pid, directory, new, flags),
            created(self.root)
        );
    }

    fn open(&self, request: &Request, node: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let pid = request.pid();
        let inode = self.root.inode(node);
        answer!(self, request, reply, |server| server.open(pid, inode, flags.0), opened);
    }

    fn read(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        len: u32,
        flags: OpenFlags,
        owner: Option<fuser::LockOwner>,
        reply: ReplyData,
    ) {
        // The kernel names an owner only for reads and writes that go round its pages.
        let read =
            Read { handle: handle.0, offset, len: len as usize, into_pages: owner.is_none() };
        let send = |reply: ReplyData, data: flashweave_client::vfs::Data| {
            reply.data_vectored(&data.slices())
        };
        let caller = Caller { must_not_fail: flags.0 & libc::O_DIRECT == 0, ..caller(request) };
        answer!(
            self,
            Op::Read => reply,
            |server| server.waits().attend(caller, server.read(caller.pid, read)),
            send
        );
    }

    fn write(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        how: WriteFlags,
        flags: OpenFlags,
        owner: Option<fuser::LockOwner>,
        reply: ReplyWrite,
    ) {
        let from_pages = how.contains(WriteFlags::FUSE_WRITE_CACHE);
        let write = Write {
            handle: handle.0,
            offset,
            append: flags.0 & libc::O_APPEND != 0 && !from_pages,
            from_pages,
            through_pages: owner.is_none(),
            drop_privileges: how.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID),
            sync: flags.0 & libc::O_DSYNC != 0 && !from_pages,
        };
        let (caller, len) = (caller(request), data.len());
        let timing = self.shortcuts.timings().start(Op::Write);
        let send = move |reply: ReplyWrite, ()| {
            reply.written(len as u32);
            drop(timing);
        };
        let under_way = self.shortcuts.begin_page_write(write);
        match self.shortcuts.try_write(write, data) {
            Some(false) => send(reply, ()),
            Some(true) => {
                answer!(self, reply, |server| server.after_write(caller, write, len), send)
            }
            None => {
                let data = data.to_vec();
                answer!(
                    self,
                    reply,
                    |server| async {
                        let _under_way = under_way;
                        server.write(caller, write, &data).await
                    },
                    send
                );
            }
        }
    }

    fn flush(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: fuser::LockOwner,
        reply: ReplyEmpty,
    ) {
        if self.shortcuts.closes_quietly(handle.0) {
            return reply.ok();
        }
        let caller = Caller { must_not_fail: true, ..caller(request) };
        answer!(self, Op::Sync => reply, |server| server.waits().attend(caller, server.flush(handle.0, owner.0)), done);
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<fuser::LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.runner.spawn(async move |server| server.release(handle.0).await);
        reply.ok();
    }

    fn fsync(&self, request: &Request, _: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        let caller = caller(request);
        answer!(self, Op::Sync => reply, |server| server.waits().attend(caller, server.sync(handle.0)), done);
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        self.runner.spawn(async |server| {
            reply.opened(FileHandle(server.open_directory()), FopenFlags::empty())
        });
    }

    fn readdir(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        position: u64,
        mut reply: ReplyDirectory,
    ) {
        let root = self.root;
        let (listing, room) = ((root.inode(node), handle.0), (reply.remaining_capacity(), false));
        let send = |reply: ReplyDirectory, ()| reply.ok();
        answer!(
            self,
            request,
            reply,
            |server| server.list(listing, position, room, |name, it, next| {
                let attributes = convert::attributes(root, &it.attributes);
                reply.add(attributes.ino, next, attributes.kind, name)
            }),
            send
        );
    }

    fn readdirplus(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        position: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let root = self.root;
        let (listing, room) = ((root.inode(node), handle.0), (reply.remaining_capacity(), true));
        let send = |reply: ReplyDirectoryPlus, ()| reply.ok();
        answer!(
            self,
            request,
            reply,
            |server| server.list(listing, position, room, |name, it, next| {
                let Entry { attributes, attributes_for, name_for } = it;
                let attributes = &convert::attributes(root, attributes);
                reply.add_with_ttls(
                    attributes.ino,
                    next,
                    name,
                    attributes_for,
                    name_for,
                    attributes,
                    GENERATION,
                )
            }),
            send
        );
    }

    fn releasedir(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        self.runner.spawn(async move |server| server.close_directory(handle.0));
        reply.ok();
    }

    /// Commits the changes that the mount has shown early, in any directory.
    fn fsyncdir(&self, request: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        answer!(self, request, reply, |server| server.sync_directory(), done);
    }

    fn statfs(&self, request: &Request, node: INodeNo, reply: ReplyStatfs) {
        let send = |reply: ReplyStatfs, it: Usage| {
            let [blocks, free] = [it.capacity, it.free].map(|bytes| bytes / u64::from(BLOCK_BYTES));
            let free_inodes = it.max_inodes.saturating_sub(it.inodes);
            reply.statfs(
                blocks,
                free,
                free,
                it.max_inodes,
                free_inodes,
                BLOCK_BYTES,
                MAX_NAME_BYTES,
                BLOCK_BYTES,
            );
        };
        let inode = self.root.inode(node);
        answer!(self, request, reply, |server| server.usage(inode), send);
    }

    fn setxattr(
        &self,
        request: &Request,
        node: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        let (name, value) = (name.to_owned(), Some(value.to_vec()));
        let inode = self.root.inode(node);
        answer!(self, request, reply, |server| server.set_xattr(inode, &name, value, flags), done);
    }

    fn getxattr(
        &self,
        request: &Request,
        node: INodeNo,
        name: &OsStr,
        room: u32,
        reply: ReplyXattr,
    ) {
        if let Some(errno) = absent_xattr(name) {
            return reply.error(convert::errno(errno));
        }
        let name = name.to_owned();
        let inode = self.root.inode(node);
        answer!(self, request, reply, |server| server.xattr(inode, &name), sized(room));
    }

    fn listxattr(&self, request: &Request, node: INodeNo, room: u32, reply: ReplyXattr) {
        let is_root = request.uid() == Some(0);
        let inode = self.root.inode(node);
        answer!(self, request, reply, |server| server.xattr_names(inode, is_root), sized(room));
    }

    fn removexattr(&self, request: &Request, node: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = name.to_owned();
        let inode = self.root.inode(node);
        answer!(self, request, reply, |server| server.set_xattr(inode, &name, None, 0), done);
    }

    fn getlk(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: fuser::LockOwner,
        first: u64,
        last: u64,
        kind: i32,
        pid: u32,
        reply: ReplyLock,
    ) {
        let lock = LockRequest {
            handle: handle.0,
            owner: LockOwner::Posix(owner.0),
            kind,
            first,
            last,
            pid,
        };
        let send = |reply: ReplyLock, found: Option<flashweave_client::vfs::Lock>| match found {
            Some(it) => {
                let kind = if it.exclusive { libc::F_WRLCK } else { libc::F_RDLCK };
                reply.locked(it.range.start, it.range.end - 1, kind, it.pid);
            }
            None => reply.locked(0, 0, libc::F_UNLCK, 0),
        };
        answer!(self, request, reply, |server| server.test_lock(lock), send);
    }

    fn setlk(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: fuser::LockOwner,
        first: u64,
        last: u64,
        kind: i32,
        pid: u32,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        let (handle, owner) = (handle.0, LockOwner::Posix(owner.0));
        self.lock(request, LockRequest { handle, owner, kind, first, last, pid }, wait, reply);
    }

    fn flock(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: fuser::LockOwner,
        kind: i32,
        pid: u32,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        // The kernel's own name for the owner is used again before the release of its last user arrives.
        let (handle, owner) = (handle.0, LockOwner::Flock(handle.0));
        self.lock(
            request,
            LockRequest { handle, owner, kind, first: 0, last: u64::MAX, pid },
            wait,
            reply,
        );
    }

    fn fallocate(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        len: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let range = offset..offset.saturating_add(len);
        answer!(self, request, reply, |server| server.allocate(handle.0, range, mode), done);
    }

    fn lseek(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: i64,
        whence: i32,
        reply: ReplyLseek,
    ) {
        answer!(
            self,
            request,
            reply,
            |server| server.seek(handle.0, offset, whence),
            ReplyLseek::offset
        );
    }

    fn copy_file_range(
        &self,
        request: &Request,
        _: INodeNo,
        from: FileHandle,
        from_offset: u64,
        _: INodeNo,
        to: FileHandle,
        to_offset: u64,
        len: u64,
        _: CopyFileRangeFlags,
        reply: ReplyWrite,
    ) {
        let (from, to) = ((from.0, from_offset), (to.0, to_offset));
        answer!(self, request, reply, |server| server.copy(from, to, len), ReplyWrite::written);
    }
}
