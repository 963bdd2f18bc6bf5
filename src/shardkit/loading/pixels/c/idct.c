/* The inverse DCT, from a block's coefficients to its samples.
 *
 * Each word of a vector holds another block. So the code is that for one block, and nothing is
 * shuffled between the two passes.
 *
 * The factors are sums of cosines, scaled by 2^13. They and the rounding are those of libjpeg's
 * accurate method, so the samples are the same as Pillow's. */

#include "jpeg.h"
#include "vectors.h"

/* The place in the file of each coefficient, by vertical and horizontal frequency. */
static const uint8_t ZIGZAG[8][8] = {
    {0, 1, 5, 6, 14, 15, 27, 28},     {2, 4, 7, 13, 16, 26, 29, 42},
    {3, 8, 12, 17, 25, 30, 41, 43},   {9, 11, 18, 24, 31, 40, 44, 53},
    {10, 19, 23, 32, 39, 45, 52, 54}, {20, 22, 33, 38, 46, 51, 55, 60},
    {21, 34, 37, 47, 50, 56, 59, 61}, {35, 36, 48, 49, 57, 58, 62, 63},
};

/* Turn 8 frequencies into `size` samples, and shift those right by `shift`, rounding. Samples that
 * mirror each other share their even frequencies, and have the odd ones with opposite signs. */
INLINE void transform(int size, const Words f[8], int shift, Words samples[8]) {
    Words even[4], odd[4], mean = f[0] << 13;
    int finer = size == 4 ? 1 : size == 2 ? 2 : 0; /* their factors have this many more bits */
    shift += finer;
    mean = (mean << finer) + (1u << (shift - 1));
    if (size == 8) {
        /* The factorisation of Loeffler, Ligtenberg and Moschytz: 12 products in place of 22. */
        Words shared = (f[2] + f[6]) * 4433;
        Words outer = shared + f[2] * 6270, inner = shared - f[6] * 15137;
        even[0] = mean + (f[4] << 13) + outer;
        even[1] = mean - (f[4] << 13) + inner;
        even[2] = mean - (f[4] << 13) - inner;
        even[3] = mean + (f[4] << 13) - outer;
        Words all = (f[1] + f[3] + f[5] + f[7]) * 9633;
        Words f15 = all - (f[1] + f[5]) * 3196, f37 = all - (f[3] + f[7]) * 16069;
        Words f17 = (f[1] + f[7]) * 7373, f35 = (f[3] + f[5]) * 20995;
        odd[0] = f[1] * 12299 + f15 - f17;
        odd[1] = f[3] * 25172 + f37 - f35;
        odd[2] = f[5] * 16819 + f15 - f35;
        odd[3] = f[7] * 2446 + f37 - f17;
    } else if (size == 4) {
        even[0] = mean + (f[2] * 15137 - f[6] * 6270);
        even[1] = mean - (f[2] * 15137 - f[6] * 6270);
        odd[0] = f[1] * 20995 + f[3] * 7373 - f[5] * 4926 - f[7] * 4176;
        odd[1] = f[1] * 8697 - f[3] * 17799 + f[5] * 11893 - f[7] * 1730;
    } else if (size == 1) {
        samples[0] = shifted(mean, shift);
    } else {
        even[0] = mean;
        odd[0] = f[1] * 29692 - f[3] * 10426 + f[5] * 6967 - f[7] * 5906;
    }
    for (int i = 0; i < size / 2; i++) {
        samples[i] = shifted(even[i] + odd[i], shift);
        samples[size - 1 - i] = shifted(even[i] - odd[i], shift);
    }
}

/* Transform the blocks in the queue from number `first` on, as many as a vector has words. */
INLINE void transform_blocks(int size, Queue *queue, int first, const uint32_t *steps,
                             size_t stride) {
    Words halfway[8][8]; /* with two bits after the point */
#pragma GCC unroll 8
    for (int u = 0; u < 8; u++) {
        Words frequencies[8], samples[8];
        for (int v = 0; v < 8; v++) {
            int32_t *coefficients = &queue->coefficients[ZIGZAG[v][u]][first];
            frequencies[v] = load_words(coefficients) * steps[ZIGZAG[v][u]];
            store_words(coefficients, (Words){0});
        }
        transform(size, frequencies, 11, samples);
        for (int y = 0; y < size; y++) halfway[y][u] = samples[y];
    }
    uint32_t rows[8][WORDS][2];
    for (int y = 0; y < size; y++) {
        Words samples[8] = {0};
        halfway[y][0] += 128 << 5; /* which adds 128 to every sample */
        transform(size, halfway[y], 18, samples);
        store_pairs(rows[y], to_bytes(samples), to_bytes(samples + 4));
    }
    for (int i = 0; i < MIN(WORDS, queue->count - first); i++) {
        uint8_t *corner = queue->corners[first + i];
        for (int y = 0; y < size; y++) memcpy(corner + y * stride, rows[y][i], size);
    }
}

/* Write the samples of the waiting blocks, and empty the queue. */
void transform_queue(const Jpeg *jpeg, Component *component) {
    Queue *queue = &component->queue;
    const uint32_t *steps = jpeg->quantisers[component->quantiser];
    size_t stride = component->samples.stride;
    for (int first = 0; first < queue->count; first += WORDS) {
        switch (component->block_size) {
        case 8: transform_blocks(8, queue, first, steps, stride); break;
        case 4: transform_blocks(4, queue, first, steps, stride); break;
        case 2: transform_blocks(2, queue, first, steps, stride); break;
        case 1: transform_blocks(1, queue, first, steps, stride); break;
        }
    }
    queue->count = 0;
}
