/* What the C library does with mistakes, a fork, and a GPU. */
#define _POSIX_C_SOURCE 200809L
#include <errno.h>
#include <flashweave.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define HOLDS(condition) \
    if (!(condition)) return printf("line %d; last error: %s\n", __LINE__, flashweave_last_error()), 1
#define SAYS(words) HOLDS(strstr(flashweave_last_error(), words))

int cuCtxPushCurrent_v2(intptr_t context), cuMemAlloc_v2(void **address, size_t len);

static void fail_at_exit(void) {
    if (flashweave_close(NULL) != -EINVAL || !*flashweave_last_error()) _exit(1);
    if (fork() == 0) _exit(0);
}

int main(void) {
    atexit(fail_at_exit);
    flashweave_client *client;
    flashweave_file *file;
    flashweave_info info;
    char text[8] = "";
    HOLDS(flashweave_connect("/no/such.toml", &client) < 0);
    SAYS("/no/such.toml");
    HOLDS(flashweave_connect(NULL, &client) == 0);
    HOLDS(flashweave_open(client, "fw:/missing", FLASHWEAVE_READ, &file) == -ENOENT);
    SAYS("fw:/missing");
    HOLDS(flashweave_open(client, NULL, 0, &file) == -EINVAL && flashweave_open(NULL, "/a", 0, &file) == -EINVAL);
    HOLDS(flashweave_open(client, "/a", 1 << 20, &file) == -EINVAL);

    HOLDS(flashweave_open(client, "/a", FLASHWEAVE_REPLACE, &file) == 0 && flashweave_write(file, "x", 1, 0) == 0);
    flashweave_abandon(file);
    HOLDS(flashweave_stat(client, "/a", &info) == -ENOENT);
    HOLDS(flashweave_open(client, "/a", FLASHWEAVE_APPEND | FLASHWEAVE_EXCLUSIVE, &file) == 0);
    HOLDS(flashweave_write(file, "ab", 2, 0) == 0 && flashweave_write(file, "c", 1, 0) == 0);
    HOLDS(flashweave_sync(file) == 0 && flashweave_size(file) == 3 && flashweave_close(file) == 0);
    HOLDS(flashweave_rename(client, "/a", "/b") == 0 && flashweave_open(client, "/b", 0, &file) == 0);
    HOLDS(flashweave_write(file, "x", 1, 0) == -EBADF && flashweave_read(file, NULL, 1, 0) == -EINVAL);
    HOLDS(flashweave_read(file, NULL, 0, 0) == 0 && flashweave_read(file, text, 1, UINT64_MAX) == 0);

    int status;
    if (fork() == 0) _exit(flashweave_read(file, text, 7, 0) != 3 || strcmp(text, "abc"));
    HOLDS(wait(&status) > 0 && status == 0);

    flashweave_request batch[] = {{NULL, "/missing", 0, text, 1, 0}, {file, NULL, 1, text + 1, 6, 0}};
    HOLDS(flashweave_read_batch(client, batch, 2) == -ENOENT);
    HOLDS(batch[0].result == -ENOENT && batch[1].result == 2 && !strcmp(text + 1, "bc"));

    void *gpu;
    flashweave_gpu_report report;
    HOLDS(cuCtxPushCurrent_v2(1) == 0 && cuMemAlloc_v2(&gpu, 3) == 0);
    HOLDS(flashweave_read_to_gpu(client, file, gpu, 3, 0, false, &report) == 0 && report.staged_bytes == 3);
    HOLDS(flashweave_read_to_gpu(client, file, gpu, 3, 0, true, NULL) == -EOPNOTSUPP);
    HOLDS(flashweave_read_to_gpu(client, file, text, 3, 0, false, NULL) == -EINVAL);
    SAYS("not all GPU memory");

    HOLDS(flashweave_close(file) == 0 && flashweave_remove(client, "/b") == 0);
    HOLDS(flashweave_remove(client, "/example") == -ENOTEMPTY);
    flashweave_disconnect(client);
    return puts("all held") < 0;
}
