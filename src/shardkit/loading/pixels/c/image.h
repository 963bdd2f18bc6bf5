/* What the steps of the kernel share. kernel.c says how they fit together.
 *
 * A function that returns bool returns false to give up on the image, which Pillow then gets. */

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || SIZE_MAX < UINT64_MAX
#error "The kernel needs a little-endian processor of 64 bits."
#endif

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

/* The bytes in the widest vector. Rows are padded to a multiple of it, so that no loop needs a slow
 * tail. What the padding holds never reaches a pixel. */
#define LANES 32

INLINE int divide_up(int value, int by) { return (value + by - 1) / by; }
INLINE size_t padded(size_t length) { return (length + LANES - 1) / LANES * LANES; }

/* Memory that is reused from one image to the next. */
typedef struct {
    void *data;
    size_t size;
} Buffer;

/* Return room for `size` bytes, aligned for vectors, or NULL. Earlier contents may be lost. */
INLINE void *reserve(Buffer *buffer, size_t size) {
    if (size > buffer->size) {
        free(buffer->data);
        if (posix_memalign(&buffer->data, 64, size)) buffer->data = NULL;
        buffer->size = buffer->data ? size : 0;
    }
    return buffer->data;
}

/* The numbers from `start` up to, but not including, `stop`. */
typedef struct {
    int start, stop;
} Span;

INLINE int length_of(Span span) { return span.stop - span.start; }
INLINE bool holds(Span span, int at) {
    return (unsigned)(at - span.start) < (unsigned)length_of(span);
}

/* Grey or RGB pixels. The channels follow each other, as if they were one tall grey picture. */
typedef struct {
    uint8_t *data;
    int channels, width, height;
    size_t stride;
} Planes;

INLINE uint8_t *row_of(const Planes *planes, int channel, int y) {
    return planes->data + ((size_t)channel * planes->height + y) * planes->stride;
}

/* The number of rows is padded too, for the steps that work on LANES rows at a time. */
INLINE bool make_planes(Planes *planes, Buffer *memory, int channels, int width, int height) {
    uint8_t *data = reserve(memory, padded(width) * padded(channels * height));
    *planes = (Planes){data, channels, width, height, padded(width)};
    return data != NULL;
}
