/* The weights of a resize. A filter is centred on each new pixel, and when shrinking it is widened
 * by as much, which is the antialiasing. The arithmetic follows Pillow's, down to where it uses
 * single precision, since a weight that is rounded otherwise changes a pixel now and then. */

#include <math.h>

#include "resize.h"

static const double RADIUS[] = {
    [NEAREST] = 0, [BOX] = 0.5, [BILINEAR] = 1, [HAMMING] = 1, [BICUBIC] = 2, [LANCZOS] = 3,
};

static double sinc(double x) { return x == 0 ? 1 : sin(x * M_PI) / (x * M_PI); }

INLINE double height_at(Filter filter, double x) {
    double d = fabs(x);
    if (filter == BOX) return x > -0.5 && x <= 0.5;
    if (d >= RADIUS[filter]) return 0;
    if (filter == BILINEAR) return 1 - d;
    if (filter == HAMMING) return d == 0 ? 1 : sinc(d) * (0.54f + 0.46f * cos(d * M_PI));
    if (filter == LANCZOS) return sinc(d) * sinc(d / 3);
    return d < 1 ? (1.5 * d - 2.5) * d * d + 1 : (((d - 5) * d + 8) * d - 4) * -0.5;
}

/* Write the weights of the old pixels in `reach`. They add up to 1, as nearly as rounding lets. */
static void fill(int32_t *values, double *heights, Span reach, Filter filter, double centre,
                 double widening) {
    double total = 0, narrowing = 1 / widening;
    for (int i = 0; i < length_of(reach); i++)
        total += heights[i] = height_at(filter, (reach.start + i - centre + 0.5) * narrowing);
    for (int i = 0; i < length_of(reach); i++) {
        double share = total ? heights[i] / total : 0;
        values[i] = (int32_t)(share * (1 << WEIGHT_BITS) + copysign(0.5, share));
    }
}

bool weigh(Weights *weights, Filter filter, int size, float from, float to, int count,
           bool mirror) {
    double scale = (double)(to - from) / count, widening = MAX(scale, 1);
    double radius = RADIUS[filter] * widening;
    size_t most = 2 * (size_t)ceil(radius) + 1;
    size_t for_each = sizeof(Span) + (1 + most) * sizeof(int32_t);
    double *heights = reserve(&weights->memory, most * sizeof(double) + count * for_each);
    if (!heights) return false;
    Span *reaches = (Span *)(heights + most), source = {size, 0};
    int32_t *firsts = (int32_t *)(reaches + count), *values = firsts + count;

    int taps = 1;
    double nearest = from + scale * 0.5;
    for (int i = 0; i < count; i++, nearest += scale) {
        double centre = from + (i + 0.5) * scale;
        Span reach = {(int)(filter == NEAREST ? nearest : centre - radius + 0.5),
                      (int)(centre + radius + 0.5)};
        reach.start = MIN(MAX(reach.start, 0), size - 1);
        if (filter == NEAREST) reach.stop = 0;
        reach.stop = MIN(MAX(reach.stop, reach.start + 1), size);
        reaches[i] = reach;
        source = (Span){MIN(source.start, reach.start), MAX(source.stop, reach.stop)};
        taps = MAX(taps, length_of(reach));
    }
    weights->copies = !mirror && to - from == count && from == (int)from;
    if (weights->copies) source = (Span){from, from + count};

    /* All new pixels get as many taps, with zeros for those that have fewer, to spare a branch. */
    memset(values, 0, (size_t)count * taps * sizeof *values);
    for (int i = 0; i < count && !weights->copies; i++) {
        int place = mirror ? count - 1 - i : i, first = MIN(reaches[i].start, source.stop - taps);
        int32_t *own = values + (size_t)place * taps + reaches[i].start - first;
        firsts[place] = first - source.start;
        if (filter == NEAREST)
            *own = 1 << WEIGHT_BITS;
        else
            fill(own, heights, reaches[i], filter, from + (i + 0.5) * scale, widening);
    }
    weights->count = count;
    weights->taps = taps;
    weights->source = source;
    weights->firsts = firsts;
    weights->values = values;
    return true;
}
