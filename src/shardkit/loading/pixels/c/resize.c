/* The two passes of a resize.
 *
 * Downwards, a new row is a weighted sum of old rows, which vectorises as it stands. Across, each
 * pixel has weights of its own. So a strip of rows is transposed, resized downwards, and
 * transposed back, which costs much less than the sums that it lets us vectorise. */

#include "resize.h"
#include "vectors.h"

/* Make a row of `stride` pixels from `taps` rows of that length. */
INLINE void blend(uint8_t *to, const uint8_t *from, size_t stride, const int32_t *weights,
                  int taps) {
    for (size_t x = 0; x < stride; x += sizeof(Words)) {
        Words sums[4];
        for (int i = 0; i < 4; i++) sums[i] = (Words){0} + (1 << (WEIGHT_BITS - 1));
        for (int tap = 0; tap < taps; tap++) {
            Words pixels = load_words(from + tap * stride + x);
            for (int i = 0; i < 4; i++) sums[i] += byte_of(pixels, i) * (uint32_t)weights[tap];
        }
        for (int i = 0; i < 4; i++) sums[i] = shifted(sums[i], WEIGHT_BITS);
        store_words(to + x, to_bytes(sums));
    }
}

INLINE void blend_rows(uint8_t *restrict to, const uint8_t *from, size_t stride,
                       const Weights *weights, int taps) {
    const int32_t *values = weights->values;
    for (int y = 0; y < weights->count; y++, values += taps)
        blend(to + y * stride, from + weights->firsts[y] * stride, stride, values, taps);
}

/* The commonest numbers of taps get loops of their own, which the compiler unrolls. */
INLINE void resize_rows(uint8_t *to, const uint8_t *from, size_t stride, const Weights *weights) {
    switch (weights->taps) {
    case 2: blend_rows(to, from, stride, weights, 2); break;
    case 3: blend_rows(to, from, stride, weights, 3); break;
    case 4: blend_rows(to, from, stride, weights, 4); break;
    default: blend_rows(to, from, stride, weights, weights->taps);
    }
}

bool resize_down(Planes *pixels, const Weights *weights, Buffer *memory) {
    if (weights->copies) return true;
    Planes old = *pixels;
    if (!make_planes(pixels, memory, old.channels, old.width, weights->count)) return false;
    for (int channel = 0; channel < old.channels; channel++)
        resize_rows(row_of(pixels, channel, 0), row_of(&old, channel, 0), old.stride, weights);
    return true;
}

typedef uint8_t Sixteen __attribute__((vector_size(16)));
#define FIRST_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define SECOND_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31

/* Interleaving the top half of the rows with the bottom half, four times, transposes 16 x 16. */
INLINE void transpose_tile(uint8_t *to, size_t to_stride, const uint8_t *from, size_t from_stride) {
    Sixteen rows[16], mixed[16];
    for (int i = 0; i < 16; i++) memcpy(&rows[i], from + i * from_stride, 16);
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            mixed[2 * i] = SHUFFLE(Sixteen, rows[i], rows[i + 8], FIRST_HALVES);
            mixed[2 * i + 1] = SHUFFLE(Sixteen, rows[i], rows[i + 8], SECOND_HALVES);
        }
        for (int i = 0; i < 16; i++) rows[i] = mixed[i];
    }
    for (int i = 0; i < 16; i++) memcpy(to + i * to_stride, &rows[i], 16);
}

/* Both sides are multiples of 16, and the rows of each picture follow each other with no gap. */
static void transpose(uint8_t *to, const uint8_t *from, size_t width, size_t height) {
    for (size_t y = 0; y < height; y += 16)
        for (size_t x = 0; x < width; x += 16)
            transpose_tile(to + x * height + y, height, from + y * width + x, width);
}

bool resize_across(Planes *pixels, const Weights *weights, Buffer *memory, Buffer *scratch) {
    if (weights->copies) return true;
    Planes old = *pixels;
    if (!make_planes(pixels, memory, old.channels, weights->count, old.height)) return false;
    uint8_t *before = reserve(scratch, (old.stride + pixels->stride) * LANES);
    if (!before) return false;
    uint8_t *after = before + old.stride * LANES;
    for (int y = 0; y < old.channels * old.height; y += LANES) {
        transpose(before, row_of(&old, 0, y), old.stride, LANES);
        resize_rows(after, before, LANES, weights);
        transpose(row_of(pixels, 0, y), after, LANES, pixels->stride);
    }
    return true;
}
