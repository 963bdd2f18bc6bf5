/* The kernel: from JPEG files to a batch of crops, with the same bytes as with_pillow.py gives.
 *
 *     markers.c                   reads the header
 *     weights.c                   plans the resize, and so finds which pixels it needs
 *     colour.c                    finds which blocks of the file hold those
 *     baseline.c, progressive.c   read the coefficients, as far down as the last such block
 *     idct.c                      turns those blocks, and no others, into samples
 *     colour.c                    turns the samples into RGB
 *     resize.c                    resizes and mirrors
 *     kernel.c                    stores the result in the batch's layout and type
 *
 * It needs only the C library, and keeps nothing between calls. */

#include <math.h>

#include "jpeg.h"
#include "kernel.h"
#include "resize.h"

typedef struct {
    Jpeg jpeg;
    Weights across, down;
    Buffer decoded, halfway, resized, scratch;
} Workspace;

/* Return the largest of 8, 4, 2 and 1 by which the box can shrink and still fill the target. */
static int reduction_for(const Jpeg *jpeg, const double box[4], const Target *target) {
    double width = ceil((double)jpeg->width * target->width / (box[2] - box[0]));
    double height = ceil((double)jpeg->height * target->height / (box[3] - box[1]));
    int reduction = target->exact ? 1 : 8;
    while (reduction > 1 && (width * reduction > jpeg->width || height * reduction > jpeg->height))
        reduction /= 2;
    return reduction;
}

/* Store one level of a channel as value number `at`. `bytes` is known when compiling. */
INLINE void put(uint8_t *out, size_t at, const uint8_t *values, int channel, int level, int bytes) {
    if (bytes == 1)
        out[at] = level;
    else
        memcpy(out + at * bytes, values + (channel * 256 + level) * bytes, bytes);
}

INLINE void store_as(uint8_t *restrict out, const Planes *pixels, const Target *target, int bytes) {
    const uint8_t *values = target->values;
    size_t width = pixels->width, height = pixels->height;
    for (size_t y = 0; y < height; y++) {
        const uint8_t *rows[3];
        for (int c = 0; c < 3; c++) rows[c] = row_of(pixels, c % pixels->channels, y);
        if (target->channels_first) {
            for (int c = 0; c < 3; c++)
                for (size_t x = 0; x < width; x++)
                    put(out, (c * height + y) * width + x, values, c, rows[c][x], bytes);
        } else {
            for (size_t x = 0; x < width; x++)
                for (int c = 0; c < 3; c++)
                    put(out, (y * width + x) * 3 + c, values, c, rows[c][x], bytes);
        }
    }
}

static void store(uint8_t *restrict out, const Planes *pixels, const Target *target) {
    switch (target->value_bytes) {
    case 1: store_as(out, pixels, target, 1); break;
    case 2: store_as(out, pixels, target, 2); break;
    case 4: store_as(out, pixels, target, 4); break;
    }
}

static bool decode(Workspace *work, uint8_t *out, const uint8_t *data, size_t size,
                   const double box[4], bool mirror, const Target *target) {
    Jpeg *jpeg = &work->jpeg;
    if (!read_header(jpeg, data, size)) return false;
    if (!(0 <= box[0] && box[0] < box[2] && box[2] <= jpeg->width)) return false;
    if (!(0 <= box[1] && box[1] < box[3] && box[3] <= jpeg->height)) return false;

    int by = reduction_for(jpeg, box, target);
    int width = divide_up(jpeg->width, by), height = divide_up(jpeg->height, by);
    Weights *across = &work->across, *down = &work->down;
    Planes pixels;
    bool decoded =
        weigh(across, target->filter, width, box[0] / by, box[2] / by, target->width, mirror) &&
        weigh(down, target->filter, height, box[1] / by, box[3] / by, target->height, false) &&
        choose_crop(jpeg, by, across->source, down->source) && read_scans(jpeg) &&
        convert_colour(jpeg, &pixels, &work->decoded);
    if (!decoded) return false;

    /* Each pass rounds, so their order shows in the result. This is Pillow's rule for it.
     * An exact box is a crop of the whole picture's resize, so that one's size decides. */
    double to_width = target->width, to_height = target->height;
    if (target->exact) {
        to_width = (long long)(MIN(to_width * width / (box[2] - box[0]), 1e9) + 0.5);
        to_height = (long long)(MIN(to_height * height / (box[3] - box[1]), 1e9) + 0.5);
    }
    bool down_first =
        target->may_go_down_first && height - to_height > MAX(2 * (width - to_width), 0);
    bool resized = down_first ? resize_down(&pixels, down, &work->halfway) &&
                                    resize_across(&pixels, across, &work->resized, &work->scratch)
                              : resize_across(&pixels, across, &work->halfway, &work->scratch) &&
                                    resize_down(&pixels, down, &work->resized);
    if (resized) store(out, &pixels, target);
    return resized;
}

static void release(Workspace *work) {
    for (int i = 0; i < 3; i++) {
        free(work->jpeg.components[i].sample_memory.data);
        free(work->jpeg.components[i].progressive_memory.data);
    }
    Buffer buffers[] = {
        work->jpeg.bit_memory, work->jpeg.row_memory, work->across.memory, work->down.memory,
        work->decoded,         work->halfway,         work->resized,       work->scratch,
    };
    for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++) free(buffers[i].data);
    free(work);
}

void decode_batch(uint8_t *out, size_t count, const uint8_t *const *files, const size_t *sizes,
                  double (*boxes)[4], const uint8_t *mirrored, const Target *target,
                  uint8_t *done) {
    Workspace *work = reserve(&(Buffer){0}, sizeof *work);
    if (!work) return;
    memset(work, 0, sizeof *work);
    size_t image_bytes = (size_t)target->height * target->width * 3 * target->value_bytes;
    for (size_t i = 0; i < count; i++, out += image_bytes)
        done[i] = decode(work, out, files[i], sizes[i], boxes[i], mirrored[i], target);
    release(work);
}

int has_avx2(void) {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
           __builtin_cpu_supports("bmi2");
#else
    return false;
#endif
}
