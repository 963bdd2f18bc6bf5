/* The inverse DCT, from a block's coefficients to its samples.
 *
 * Each lane of a vector holds another block. So the code is that for one block, in a loop that any
 * compiler vectorises, and nothing is shuffled between the two passes.
 *
 * The factors are sums of cosines, scaled by 2^13. They and the rounding are those of libjpeg's
 * accurate method, so the samples are the same as Pillow's. Sums are unsigned so that those of a
 * damaged file wrap around, where signed ones would be undefined. */

#include "jpeg.h"

/* The place in the file of each coefficient, by vertical and horizontal frequency. */
static const uint8_t ZIGZAG[8][8] = {
    {0, 1, 5, 6, 14, 15, 27, 28},     {2, 4, 7, 13, 16, 26, 29, 42},
    {3, 8, 12, 17, 25, 30, 41, 43},   {9, 11, 18, 24, 31, 40, 44, 53},
    {10, 19, 23, 32, 39, 45, 52, 54}, {20, 22, 33, 38, 46, 51, 55, 60},
    {21, 34, 37, 47, 50, 56, 59, 61}, {35, 36, 48, 49, 57, 58, 62, 63},
};

/* Turn 8 frequencies into `size` samples, and shift those right by `shift`, rounding. Samples that
 * mirror each other share their even frequencies, and have the odd ones with opposite signs. */
INLINE void transform(int size, const uint32_t f[8], int shift, int32_t samples[8]) {
    uint32_t even[4], odd[4], mean = (f[0] << 13) * (8 / size);
    shift += __builtin_ctz(8 / size);
    mean += 1u << (shift - 1);
    if (size == 8) {
        /* The factorisation of Loeffler, Ligtenberg and Moschytz: 12 products in place of 22. */
        uint32_t shared = (f[2] + f[6]) * 4433;
        uint32_t outer = shared + f[2] * 6270, inner = shared - f[6] * 15137;
        even[0] = mean + (f[4] << 13) + outer;
        even[1] = mean - (f[4] << 13) + inner;
        even[2] = mean - (f[4] << 13) - inner;
        even[3] = mean + (f[4] << 13) - outer;
        uint32_t all = (f[1] + f[3] + f[5] + f[7]) * 9633;
        uint32_t f15 = all - (f[1] + f[5]) * 3196, f37 = all - (f[3] + f[7]) * 16069;
        uint32_t f17 = (f[1] + f[7]) * 7373, f35 = (f[3] + f[5]) * 20995;
        odd[0] = f[1] * 12299 + f15 - f17;
        odd[1] = f[3] * 25172 + f37 - f35;
        odd[2] = f[5] * 16819 + f15 - f35;
        odd[3] = f[7] * 2446 + f37 - f17;
    } else if (size == 4) {
        even[0] = mean + (f[2] * 15137 - f[6] * 6270);
        even[1] = mean - (f[2] * 15137 - f[6] * 6270);
        odd[0] = f[1] * 20995 + f[3] * 7373 - f[5] * 4926 - f[7] * 4176;
        odd[1] = f[1] * 8697 - f[3] * 17799 + f[5] * 11893 - f[7] * 1730;
    } else {
        even[0] = mean;
        odd[0] = f[1] * 29692 - f[3] * 10426 + f[5] * 6967 - f[7] * 5906;
    }
    for (int i = 0; i < size / 2; i++) {
        samples[i] = (int32_t)(even[i] + odd[i]) >> shift;
        samples[size - 1 - i] = (int32_t)(even[i] - odd[i]) >> shift;
    }
}

INLINE void transform_blocks(int size, const Queue *queue, const uint16_t *steps, size_t stride) {
    _Alignas(64) int32_t halfway[8][8][LANES]; /* with two bits after the point */
    for (int u = 0; u < 8; u++) {
        for (int lane = 0; lane < LANES; lane++) {
            uint32_t frequencies[8];
            int32_t samples[8];
            for (int v = 0; v < 8; v++) {
                int k = ZIGZAG[v][u];
                frequencies[v] = (int16_t)(queue->coefficients[k][lane] * (int16_t)steps[k]);
            }
            transform(size, frequencies, 11, samples);
            for (int y = 0; y < size; y++) halfway[y][u][lane] = samples[y];
        }
    }
    _Alignas(64) uint8_t rows[8][LANES * 8];
    for (int y = 0; y < size; y++) {
        for (int lane = 0; lane < LANES; lane++) {
            uint32_t frequencies[8];
            int32_t samples[8];
            for (int u = 0; u < 8; u++) frequencies[u] = halfway[y][u][lane];
            transform(size, frequencies, 18, samples);
            for (int x = 0; x < size; x++) rows[y][lane * size + x] = to_byte(samples[x] + 128);
        }
    }
    for (int lane = 0; lane < queue->count; lane++) {
        uint8_t *corner = queue->corners[lane];
        for (int y = 0; y < size; y++) memcpy(corner + y * stride, &rows[y][lane * size], size);
    }
}

/* Write the samples of the waiting blocks, and empty the queue. */
void transform_queue(const Jpeg *jpeg, Component *component) {
    Queue *queue = &component->queue;
    const uint16_t *steps = jpeg->quantisers[component->quantiser];
    size_t stride = component->samples.stride;
    switch (component->block_size) {
    case 8: transform_blocks(8, queue, steps, stride); break;
    case 4: transform_blocks(4, queue, steps, stride); break;
    case 2: transform_blocks(2, queue, steps, stride); break;
    default:
        for (int lane = 0; lane < queue->count; lane++) {
            int dc = (int16_t)(queue->coefficients[0][lane] * (int16_t)steps[0]);
            *queue->corners[lane] = to_byte(((dc + 4) >> 3) + 128);
        }
    }
    memset(queue->coefficients, 0, sizeof(int16_t[64][LANES]));
    queue->count = 0;
}
