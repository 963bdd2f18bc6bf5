/* From the samples of the components to the pixels of the crop, and which samples that takes.
 *
 * Cb and Cr are often stored at half the size. They are stretched and converted with libjpeg's
 * rules and rounding, so the pixels are the same as Pillow's. */

#include "jpeg.h"
#include "vectors.h"

static void measure(Axis *axis, const Axis *luma, int pixels, int reduction, int block_size) {
    axis->stretch = luma->per_mcu * (8 / reduction) / (axis->per_mcu * block_size);
    axis->samples = divide_up(pixels, reduction * axis->stretch);
}

static void keep(Axis *axis, Span pixels, bool smooth, int block_size) {
    int neighbour = smooth && axis->stretch == 2;
    axis->needed.start = MAX(pixels.start / axis->stretch - neighbour, 0);
    axis->needed.stop = MIN(divide_up(pixels.stop, axis->stretch) + neighbour, axis->samples);
    axis->kept = (Span){axis->needed.start / block_size, divide_up(axis->needed.stop, block_size)};
}

/* Decide which blocks to decode, for these pixels of the image at 1 / `reduction` of its size. */
bool choose_crop(Jpeg *jpeg, int reduction, Span columns, Span rows) {
    jpeg->columns = columns;
    jpeg->rows = rows;
    const Component *luma = jpeg->components;
    for (int i = 0; i < jpeg->count; i++) {
        Component *component = &jpeg->components[i];
        Axis *x = &component->x, *y = &component->y;
        /* Reducing a component less is better than reducing it and stretching it again. */
        int size = 8 / reduction;
        for (;; size *= 2) {
            measure(x, &luma->x, jpeg->width, reduction, size);
            measure(y, &luma->y, jpeg->height, reduction, size);
            if (size == 8 || x->stretch % 2 || y->stretch % 2) break;
        }
        component->block_size = size;
        component->smooth = reduction < 8 && MAX(x->stretch, y->stretch) == 2 &&
                            (x->stretch == 1 || x->samples > 2);
        keep(x, columns, component->smooth, size);
        keep(y, rows, component->smooth, size);
        /* The crop may begin within a block, and its rows are still read in whole vectors. */
        int width = length_of(x->kept) * size + LANES, height = length_of(y->kept) * size;
        if (!make_planes(&component->samples, &component->sample_memory, 1, width, height))
            return false;
    }
    return true;
}

/* Return the needed samples in one row of the component, or in the nearest row that exists. */
static const uint8_t *needed_samples(const Component *component, int y) {
    int size = component->block_size;
    y = MIN(MAX(y, 0), component->y.samples - 1) - component->y.kept.start * size;
    return row_of(&component->samples, 0, y) + component->x.needed.start % size;
}

/* Each pixel is 3/4 of the nearest sample and 1/4 of the next nearest, along each stretched axis.
 * Halves are rounded up and down in turn. */
static void interpolate(const Component *component, int y, uint8_t *restrict row,
                        uint16_t *restrict sums) {
    bool tall = component->y.stretch == 2;
    const uint8_t *near = needed_samples(component, tall ? y / 2 : y);
    const uint8_t *far = tall ? needed_samples(component, y / 2 + (y % 2 ? 1 : -1)) : near;
    size_t count = length_of(component->x.needed), length = padded(count);
    if (component->x.stretch == 1) {
        uint16_t half = 1 + y % 2;
        for (size_t i = 0; i < length; i++) row[i] = (uint16_t)(3 * near[i] + far[i] + half) >> 2;
        return;
    }
    for (size_t i = 0; i < length; i++) sums[i + 1] = 3 * near[i] + far[i];
    sums[0] = sums[1];
    sums[count + 1] = sums[count];
    uint16_t left_half = tall ? 8 : 4, right_half = tall ? 7 : 8;
    typedef uint16_t Sums __attribute__((vector_size(sizeof(Words))));
    for (size_t i = 0; i < length; i += sizeof(Sums) / sizeof *sums) {
        Sums nearest = 3 * (Sums)load_words(sums + i + 1);
        Sums left = (nearest + (Sums)load_words(sums + i) + left_half) >> 4;
        Sums right = (nearest + (Sums)load_words(sums + i + 2) + right_half) >> 4;
        store_words(row + 2 * i, (Words)(left | right << 8));
    }
}

/* Return a sample for each pixel in one row of the crop. They are put in `row` if need be. */
static const uint8_t *stretched(const Jpeg *jpeg, const Component *component, int y, uint8_t *row,
                                uint16_t *sums) {
    const Axis *x = &component->x;
    if (component->smooth) {
        interpolate(component, y, row, sums);
    } else {
        const uint8_t *samples = needed_samples(component, y / component->y.stretch);
        if (x->stretch == 1) return samples;
        for (int i = 0; i < length_of(x->needed); i++)
            for (int copy = 0; copy < x->stretch; copy++) row[i * x->stretch + copy] = samples[i];
    }
    return row + jpeg->columns.start - x->needed.start * x->stretch;
}

/* JFIF's factors, scaled by 2^16. */
static void to_rgb(const uint8_t *const from[3], uint8_t *restrict red, uint8_t *restrict green,
                   uint8_t *restrict blue, size_t length) {
    for (size_t x = 0; x < length; x += sizeof(Words)) {
        Words r[4], g[4], b[4];
        for (int i = 0; i < 4; i++) {
            Words luma = (byte_of(load_words(from[0] + x), i) << 16) + (1 << 15);
            Words cb = byte_of(load_words(from[1] + x), i) - 128;
            Words cr = byte_of(load_words(from[2] + x), i) - 128;
            r[i] = shifted(luma + 91881 * cr, 16);
            g[i] = shifted(luma - 22554 * cb - 46802 * cr, 16);
            b[i] = shifted(luma + 116130 * cb, 16);
        }
        store_words(red + x, to_bytes(r));
        store_words(green + x, to_bytes(g));
        store_words(blue + x, to_bytes(b));
    }
}

bool convert_colour(Jpeg *jpeg, Planes *pixels, Buffer *memory) {
    if (!make_planes(pixels, memory, jpeg->count, length_of(jpeg->columns), length_of(jpeg->rows)))
        return false;
    size_t room = pixels->stride + 3 * LANES; /* for a row that begins early and is padded twice */
    uint16_t *sums = reserve(&jpeg->row_memory, room * (sizeof *sums + 3));
    if (!sums) return false;
    uint8_t *rows = (uint8_t *)(sums + room);

    for (int y = 0; y < pixels->height; y++) {
        const uint8_t *from[3] = {0};
        for (int i = 0; i < jpeg->count; i++) {
            const Component *component = &jpeg->components[i];
            from[i] = stretched(jpeg, component, jpeg->rows.start + y, rows + i * room, sums);
        }
        if (jpeg->count == 1)
            memcpy(row_of(pixels, 0, y), from[0], pixels->stride);
        else
            to_rgb(from, row_of(pixels, 0, y), row_of(pixels, 1, y), row_of(pixels, 2, y),
                   pixels->stride);
    }
    return true;
}
