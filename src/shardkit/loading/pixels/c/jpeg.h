/* A JPEG file while it is decoded, and the steps that decode it.
 *
 * A JPEG holds one component (grey) or three (Y, Cb and Cr), of which the last two may have fewer
 * samples. Each is cut into blocks of 8 x 8 samples, and a block is stored as 64 coefficients in
 * zigzag order: one DC, its mean, and 63 AC. An MCU is the blocks of all components that cover the
 * same few pixels. A baseline file has one scan over all MCUs; a progressive file has several. */

#pragma once

#include "huffman.h"

/* A component along one axis: across or down. */
typedef struct {
    int per_mcu;  /* blocks */
    int blocks;   /* that hold part of the image */
    int samples;  /* in the whole image, at the reduced size */
    int stretch;  /* pixels for each sample */
    Span needed;  /* the samples that the crop needs */
    Span kept;    /* and the blocks that hold them */
} Axis;

enum { QUEUED = 16 };

/* Blocks that wait for the inverse DCT, which does several at once. */
typedef struct {
    /* The rows after the 64th take what a damaged block writes before it is refused. */
    _Alignas(64) int32_t coefficients[64 + 16][QUEUED];
    uint8_t *corners[QUEUED]; /* where each block's samples go */
    int count;
} Queue;

typedef struct {
    int id, quantiser;
    Axis x, y;
    int block_size; /* samples on a side of a decoded block: 8, or fewer at a reduced size */
    bool smooth;    /* whether it is stretched by interpolation, or by repeating samples */
    Queue queue;
    Planes samples; /* of the kept blocks */
    Buffer sample_memory;

    /* Only for a progressive file. */
    int8_t missing_bits[64];     /* of each coefficient; -1 before its first scan */
    uint64_t *nonzero;           /* a bit for each coefficient, down to the last kept row */
    int16_t (*coefficients)[64]; /* of the kept blocks */
    Buffer progressive_memory;
} Component;

typedef struct {
    int count;
    Component *components[3];
    Huffman *dc_tables[3], *ac_tables[3];
    int first, last;       /* the coefficients that it holds */
    int high_bit, low_bit; /* and which of their bits; a high_bit of 0 stands for all above */
    int across, down;      /* MCUs, which in a scan of one component are single blocks */
    Span rows;             /* of MCUs that the crop needs */
} Scan;

typedef struct {
    const uint8_t *at, *end; /* what is left of the file */
    int width, height, count;
    bool progressive, has_jfif;
    int adobe_transform;  /* -1 if the file names none */
    int restart_interval; /* in MCUs; 0 for none */
    int mcus_across, mcus_down;
    Span columns, rows; /* the crop, in pixels of the reduced size */
    Component components[3];
    uint32_t quantisers[4][64];
    bool has_quantiser[4];
    Huffman dc_tables[4], ac_tables[4];
    Buffer bit_memory, row_memory;
} Jpeg;

/* markers.c */
bool read_header(Jpeg *jpeg, const uint8_t *data, size_t size);
bool read_scans(Jpeg *jpeg);

/* baseline.c and progressive.c. `mcus` lie within one restart interval, and begin it. */
bool read_baseline(const Jpeg *jpeg, const Scan *scan, Bits bits, Span mcus);
bool begin_progressive(Component *component);
bool accept_progressive_scan(const Scan *scan);
bool read_progressive(const Scan *scan, Bits bits, Span mcus);
bool finish_progressive(const Jpeg *jpeg, Component *component);

/* idct.c */
void transform_queue(const Jpeg *jpeg, Component *component);

/* colour.c */
bool choose_crop(Jpeg *jpeg, int reduction, Span columns, Span rows);
bool convert_colour(Jpeg *jpeg, Planes *pixels, Buffer *memory);

INLINE bool is_kept(const Component *component, int column, int row) {
    return holds(component->x.kept, column) && holds(component->y.kept, row);
}

/* Queue a kept block, and return its coefficients to fill in. They are zero, and QUEUED apart. */
INLINE int32_t *queue_block(const Jpeg *jpeg, Component *component, int column, int row) {
    Queue *queue = &component->queue;
    if (queue->count == QUEUED) transform_queue(jpeg, component);
    int x = (column - component->x.kept.start) * component->block_size;
    int y = (row - component->y.kept.start) * component->block_size;
    queue->corners[queue->count] = row_of(&component->samples, 0, y) + x;
    return (int32_t *)queue->coefficients + queue->count++;
}
