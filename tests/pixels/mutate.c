/* Feeds the kernel JPEG files, whole and damaged, with random crops. sanitize.py runs it.
 *
 *     mutate ROUNDS FILE...
 *
 * It prints a digest of all the pixels, by which to compare compilers and processors. */

#include <stdio.h>

#include "jpeg.h"
#include "kernel.h"

enum { MOST_IN_BATCH = 3 };

static uint64_t state = 1, digest;
static long tried, decoded;

static size_t below(size_t limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % limit;
}

/* Return a place that is often just behind a marker, where one byte changes the most. */
static size_t place_in(const Buffer *file) {
    const uint8_t *bytes = file->data;
    size_t at = below(below(2) ? file->size : MIN(file->size, 700));
    if (below(2)) return at;
    while (at + 1 < file->size && (bytes[at] != 0xFF || bytes[at + 1] == 0)) at++;
    return (at + below(20)) % file->size;
}

/* The copy has no spare bytes, so that the sanitizer sees any read past its end. */
static Buffer damaged(Buffer file) {
    static const uint8_t telling[] = {0, 1, 2, 3, 0x11, 0x12, 0x21, 0x22, 0x41, 0x3F, 0xF0, 0xFF};
    if (!below(16)) file.size = 1 + place_in(&file);
    uint8_t *bytes = memcpy(malloc(file.size), file.data, file.size);
    for (int faults = below(4); faults; faults--) {
        size_t at = place_in(&file), from = place_in(&file);
        size_t length = 1 + below(MIN(file.size - MAX(at, from), 200));
        switch (below(6)) {
        case 0: memmove(bytes + at, bytes + from, length); break;
        case 1: memset(bytes + at, below(256), length); break;
        case 2: bytes[at] = below(256); break;
        case 3: bytes[at] ^= 1 << below(8); break;
        default: bytes[at] = telling[below(sizeof telling)];
        }
    }
    return (Buffer){bytes, file.size};
}

static void choose_box(double box[4], Buffer file) {
    static Jpeg header;
    bool readable = read_header(&header, file.data, file.size);
    int sides[2] = {readable ? header.width : 8, readable ? header.height : 8};
    for (int axis = 0; axis < 2; axis++) {
        int parts = below(2) ? 1 : 1000, steps = sides[axis] * parts;
        int start = below(3) ? below(steps) : 0;
        int stop = below(3) ? start + 1 + (int)below(steps - start) : steps;
        box[axis] = (double)start / parts;
        box[axis + 2] = (double)stop / parts;
    }
}

static void run_batch(const Buffer *originals, int choices) {
    static const uint8_t values[3 * 256 * 4];
    Target target = {.values = values};
    target.height = 1 + below(below(2) ? 8 : 70);
    target.width = 1 + below(below(2) ? 8 : 70);
    target.filter = below(6);
    target.exact = !below(4);
    target.channels_first = below(2);
    target.may_go_down_first = below(2);
    target.value_bytes = below(4) ? 1 : 2 << below(2);

    /* Alone, an image gets memory of just its size. In a batch it inherits the last one's. */
    size_t count = below(2) ? 1 : MOST_IN_BATCH, sizes[MOST_IN_BATCH];
    const uint8_t *files[MOST_IN_BATCH];
    double boxes[MOST_IN_BATCH][4];
    uint8_t mirrored[MOST_IN_BATCH], done[MOST_IN_BATCH] = {0};
    for (size_t i = 0; i < count; i++) {
        Buffer file = damaged(originals[below(choices)]);
        files[i] = file.data;
        sizes[i] = file.size;
        mirrored[i] = below(2);
        choose_box(boxes[i], file);
    }
    size_t image_bytes = (size_t)target.height * target.width * 3 * target.value_bytes;
    uint8_t *out = malloc(count * image_bytes);
    decode_batch(out, count, files, sizes, boxes, mirrored, &target, done);
    for (size_t i = 0; i < count; i++) {
        for (size_t at = 0; done[i] && at < image_bytes; at++)
            digest = digest * 31 + out[i * image_bytes + at];
        tried++;
        decoded += done[i];
        free((void *)files[i]);
    }
    free(out);
}

int main(int argc, char **argv) {
    int count = argc - 2;
    Buffer *originals = calloc(count, sizeof *originals);
    for (int i = 0; i < count; i++) {
        FILE *file = fopen(argv[i + 2], "rb");
        if (!file || fseek(file, 0, SEEK_END)) return perror(argv[i + 2]), 1;
        void *data = reserve(&originals[i], ftell(file));
        rewind(file);
        if (!fread(data, originals[i].size, 1, file)) return perror(argv[i + 2]), 1;
        fclose(file);
    }
    for (long rounds = atol(argv[1]); rounds > 0; rounds--) run_batch(originals, count);
    printf("%ld files, of which the kernel took %ld; digest %016llx\n", tried, decoded,
           (unsigned long long)digest);
    for (int i = 0; i < count; i++) free(originals[i].data);
    free(originals);
    return decoded < tried / 10; /* or the files would test little but the header */
}
