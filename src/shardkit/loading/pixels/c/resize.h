/* Resizing, one axis at a time, to the same bytes as Pillow. */

#pragma once

#include "image.h"

/* In the order of INTERPOLATIONS in compiled.py. */
typedef enum { NEAREST, BOX, BILINEAR, HAMMING, BICUBIC, LANCZOS } Filter;

/* How each new pixel along one axis is made: as a weighted sum of `taps` neighbouring old ones. */
typedef struct {
    int count, taps;
    Span source;     /* all the old pixels that are read */
    int32_t *firsts; /* for each new pixel, counted from source.start */
    int32_t *values; /* `taps` for each new pixel */
    bool copies;     /* whether the new pixels are just the source */
    Buffer memory;
} Weights;

/* Plan `count` new pixels that cover `from` to `to`, on an axis of `size` old ones. */
bool weigh(Weights *weights, Filter filter, int size, float from, float to, int count, bool mirror);

/* Replace `pixels`, which hold the source along that axis, with new ones in `memory`. */
bool resize_down(Planes *pixels, const Weights *weights, Buffer *memory);
bool resize_across(Planes *pixels, const Weights *weights, Buffer *memory, Buffer *scratch);

#define WEIGHT_BITS 22
