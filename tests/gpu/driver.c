/* A stand-in for the NVIDIA driver, with host memory in the GPU's place. Build it as libcuda.so.
 *
 * It is as strict as a GPU: work needs a context, and happens only when its stream is waited for.
 *
 *   GPU 0   its memory faults when the CPU or an RDMA adapter touches it
 *   GPU 1   an adapter can register its memory by address, as with nvidia-peermem
 *   GPU 2   as GPU 1, but its driver cannot load a kernel
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static __thread unsigned THREAD;
#define __kernel static
#define __global
#include "../../crates/gpu/src/crc32c.cl"

enum { OK = 0, INVALID = 1, NO_DEVICE = 101, NO_CONTEXT = 201, NO_COMPILER = 221, SLOTS = 256 };

struct memory { char *address, *bytes; size_t len; int gpu, fd; };
struct work { struct work *next; void *to; const void *from; size_t len; };
struct stream { struct work *first, **last; };

static struct memory device[SLOTS], pinned[SLOTS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread intptr_t context;
static _Atomic int busy_streams;
/* The most streams that have had work waiting at one time. Two means that copies overlap reads. */
_Atomic int most_busy_streams;

static struct memory *find(struct memory *all, uintptr_t address, size_t len) {
    for (struct memory *it = all; it < all + SLOTS; it++) {
        uintptr_t start = (uintptr_t)it->address;
        if (start && address >= start && address + len <= start + it->len) return it;
    }
    return NULL;
}

static int add(struct memory *all, struct memory new) {
    struct memory *it = all;
    pthread_mutex_lock(&lock);
    while (it->address) it++;
    *it = new;
    return pthread_mutex_unlock(&lock);
}

/* Where the stand-in itself can reach a range of GPU memory. */
static void *behind(uintptr_t address, size_t len) {
    struct memory *it = find(device, address, len);
    return it && it->gpu == context - 1 ? it->bytes + (address - (uintptr_t)it->address) : NULL;
}

static int queue(struct stream *stream, void *to, const void *from, size_t len) {
    if (!to || !from) return context ? INVALID : NO_CONTEXT;
    if (!stream->first && ++busy_streams > most_busy_streams) most_busy_streams = busy_streams;
    *stream->last = malloc(sizeof(struct work));
    **stream->last = (struct work){NULL, to, from, len};
    stream->last = &(*stream->last)->next;
    return OK;
}

int cuInit(unsigned flags) { return flags ? INVALID : OK; }
int cuDriverGetVersion(int *version) { return *version = 12040, OK; }
int cuGetErrorString(int error, const char **text) { return *text = error == NO_DEVICE ? "invalid device ordinal" : "refused", OK; }
int cuDeviceGet(int *gpu, int number) { return *gpu = number, number >= 0 && number < 3 ? OK : NO_DEVICE; }
int cuDeviceGetName(char *name, int len, int gpu) { return snprintf(name, len, "stand-in %d", gpu), OK; }
int cuDevicePrimaryCtxRetain(intptr_t *handle, int gpu) { return *handle = gpu + 1, OK; }
int cuCtxSynchronize(void) { return context ? OK : NO_CONTEXT; }

static __thread intptr_t outer[8];
static __thread int depth;
int cuCtxPushCurrent_v2(intptr_t handle) { return outer[depth++] = context, context = handle, OK; }
int cuCtxPopCurrent_v2(intptr_t *handle) { return *handle = context, context = outer[--depth], OK; }

int cuStreamCreate(struct stream **stream, unsigned flags) {
    *stream = calloc(1, sizeof **stream);
    (*stream)->last = &(*stream)->first;
    return !context ? NO_CONTEXT : flags > 1 ? INVALID : OK;
}

int cuStreamSynchronize(struct stream *stream) {
    busy_streams -= stream->first != NULL;
    for (struct work *work; (work = stream->first); free(work)) {
        memcpy(work->to, work->from, work->len);
        stream->first = work->next;
    }
    stream->last = &stream->first;
    return context ? OK : NO_CONTEXT;
}

int cuStreamDestroy_v2(struct stream *stream) {
    if (stream->first) abort();
    return free(stream), OK;
}

int cuMemAlloc_v2(char **address, size_t len) {
    int fd = memfd_create("gpu", MFD_CLOEXEC), all = PROT_READ | PROT_WRITE;
    if (!context || ftruncate(fd, len)) return NO_CONTEXT;
    *address = mmap(NULL, len, context == 1 ? PROT_NONE : all, MAP_SHARED, fd, 0);
    return add(device, (struct memory){*address, mmap(NULL, len, all, MAP_SHARED, fd, 0), len, context - 1, fd});
}

int cuMemFree_v2(uintptr_t address) {
    struct memory *it = find(device, address, 1);
    munmap(it->address, it->len), munmap(it->bytes, it->len), close(it->fd);
    return it->address = NULL, OK;
}

int cuMemHostRegister_v2(char *address, size_t len, unsigned flags) {
    return context && !flags ? add(pinned, (struct memory){.address = address, .len = len}) : NO_CONTEXT;
}

int cuMemHostUnregister(uintptr_t address) { return find(pinned, address, 1)->address = NULL, OK; }

int cuPointerGetAttribute(unsigned *value, int attribute, uintptr_t address) {
    struct memory *it = find(device, address, 1);
    if (!it || (attribute != 2 && attribute != 9)) return INVALID;
    return *value = attribute == 2 ? 2 : it->gpu, OK;
}

/* What it gives is no dma-buf, so an adapter refuses it. */
int cuMemGetHandleForAddressRange(int *fd, uintptr_t address, size_t len, int kind, uint64_t flags) {
    if (!context || address % getpagesize() || len % getpagesize() || kind != 1 || flags) abort();
    return *fd = dup(find(device, address, 1)->fd), OK;
}

int cuMemcpyHtoDAsync_v2(uintptr_t to, const void *from, size_t len, struct stream *stream) {
    int result = queue(stream, behind(to, len), from, len);
    /* A copy from memory that is not pinned is not asynchronous. */
    return result || find(pinned, (uintptr_t)from, len) ? result : cuStreamSynchronize(stream);
}

int cuMemcpyDtoHAsync_v2(void *to, uintptr_t from, size_t len, struct stream *stream) {
    return queue(stream, to, behind(from, len), len);
}

int cuModuleLoadData(const char **module, const char *text) { return *module = text, context == 3 ? NO_COMPILER : OK; }
int cuModuleUnload(const char *module) { return module ? OK : INVALID; }

int cuModuleGetFunction(const char **function, const char *module, const char *name) {
    char entry[64];
    snprintf(entry, sizeof entry, ".entry %s(", name);
    return (*function = strstr(module, entry)) ? OK : INVALID;
}

int cuLaunchKernel(const char *function, unsigned groups, unsigned y, unsigned z, unsigned threads, unsigned ty,
                   unsigned tz, unsigned shared, struct stream *stream, void **arguments, void **extra) {
    unsigned count = *(unsigned *)arguments[1];
    unsigned long *words = behind(*(uintptr_t *)arguments[0], count * sizeof *words);
    if (!function || !words || y * z * ty * tz != 1 || shared || extra) return INVALID;
    cuStreamSynchronize(stream);
    for (unsigned at = 0; at < count; at++) words[at] = (unsigned long)behind(words[at], 4096);
    for (THREAD = 0; THREAD < groups * threads; THREAD++) crc32c(words, count);
    return OK;
}
