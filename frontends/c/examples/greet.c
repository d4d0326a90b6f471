/* Writes a file, lists its directory, and reads the file back in two parts at once.
 *
 *     cargo build --release
 *     cc frontends/c/examples/greet.c -Ifrontends/c/include -Ltarget/release -lflashweave -o greet
 *     LD_LIBRARY_PATH=target/release FLASHWEAVE_CLUSTER=lab/cluster.toml ./greet
 */
#include <flashweave.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static void check(int result) {
    if (result < 0) {
        fprintf(stderr, "%s\n", flashweave_last_error());
        exit(1);
    }
}

static int show(void *out, const char *name, const flashweave_info *info) {
    fprintf(out, "%s: %" PRIu64 " bytes\n", name, info->size);
    return 0;
}

int main(void) {
    flashweave_client *client;
    check(flashweave_connect(NULL, &client));
    check(flashweave_mkdirs(client, "/example"));

    flashweave_file *file;
    check(flashweave_open(client, "/example/greeting", FLASHWEAVE_REPLACE, &file));
    check(flashweave_write(file, "hello, world\n", 13, 0));
    check(flashweave_close(file)); /* Durable, and visible to everyone, from here on. */

    check(flashweave_list(client, "/example", show, stdout));

    char text[64] = "";
    flashweave_request parts[] = {
        {.path = "/example/greeting", .offset = 0, .buffer = text, .length = 5},
        {.path = "/example/greeting", .offset = 5, .buffer = text + 5, .length = 50},
    };
    check(flashweave_read_batch(client, parts, 2));
    fputs(text, stdout);

    flashweave_disconnect(client);
    return 0;
}
