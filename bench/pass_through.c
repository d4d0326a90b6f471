/* libfuse's passthrough_ll example, with the settings that it has no options for: replies that are
 * spliced from the page cache, and a deep queue. libfuse already asks for requests of 1 MiB. */

#define fuse_session_new tuned_session_new
#include "passthrough_ll.c"
#undef fuse_session_new

struct fuse_session *fuse_session_new(struct fuse_args *, const struct fuse_lowlevel_ops *, size_t, void *);

static void tuned_init(void *userdata, struct fuse_conn_info *conn)
{
	lo_init(userdata, conn);
	conn->want |= conn->capable & (FUSE_CAP_SPLICE_READ | FUSE_CAP_SPLICE_WRITE);
	conn->max_background = 128;
	conn->congestion_threshold = 128;
}

struct fuse_session *tuned_session_new(struct fuse_args *args, const struct fuse_lowlevel_ops *ops,
				       size_t size, void *userdata)
{
	struct fuse_lowlevel_ops tuned = *ops;

	tuned.init = tuned_init;
	return fuse_session_new(args, &tuned, size, userdata);
}
