/* What compiled.py calls. */

#pragma once

#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

/* The same as _Target in compiled.py. */
typedef struct {
    int32_t height, width, filter, exact, channels_first;
    int32_t may_go_down_first; /* whether the installed Pillow ever does that pass first */
    int32_t value_bytes;       /* 1, 2 or 4 */
    const void *values;        /* to store for each level, as [3][256]; not used for single bytes */
} Target;

/* Fill `count` images of `out`, and set `done` for each that is filled. */
EXPORT void decode_batch(uint8_t *out, size_t count, const uint8_t *const *files,
                         const size_t *sizes, double (*boxes)[4], const uint8_t *mirrored,
                         const Target *target, uint8_t *done);

/* Whether this processor can run the build that VARIANTS in build.py calls "avx2". */
EXPORT int has_avx2(void);
