/* The structure of a JPEG file: its segments, and the restart intervals of its scans.
 *
 * Only plain files are taken: 8 bits, Huffman codes, grey or YCbCr, and nothing out of place. The
 * structure is followed to the end of the file even if the crop ends sooner, so a file that is cut
 * short is refused whatever the crop. */

#include "jpeg.h"

enum {
    BASELINE = 0xC0, EXTENDED = 0xC1, PROGRESSIVE = 0xC2, HUFFMAN = 0xC4, RESTART = 0xD0,
    START = 0xD8, END = 0xD9, SCAN = 0xDA, QUANTISERS = 0xDB, INTERVAL = 0xDD, JFIF = 0xE0,
    ADOBE = 0xEE, LAST_APPLICATION = 0xEF, COMMENT = 0xFE,
};
enum { MAX_SIDE = 65500, MAX_BLOCKS_IN_MCU = 10 }; /* libjpeg's limits */

typedef struct {
    const uint8_t *data;
    int size;
} Segment;

static int two_bytes(const uint8_t *at) { return at[0] << 8 | at[1]; }

/* Return the marker that comes next, or -1. Any number of 0xFF may stand before it. */
static int take_marker(Jpeg *jpeg) {
    const uint8_t *start = jpeg->at;
    while (jpeg->at < jpeg->end && *jpeg->at == 0xFF) jpeg->at++;
    return start < jpeg->at && jpeg->at < jpeg->end ? *jpeg->at++ : -1;
}

static bool take_segment(Jpeg *jpeg, Segment *segment) {
    if (jpeg->end - jpeg->at < 2) return false;
    int length = two_bytes(jpeg->at);
    if (length < 2 || length > jpeg->end - jpeg->at) return false;
    *segment = (Segment){jpeg->at + 2, length - 2};
    jpeg->at += length;
    return true;
}

static bool read_frame(Jpeg *jpeg, Segment segment) {
    const uint8_t *data = segment.data;
    if (jpeg->count || segment.size < 6 || data[0] != 8) return false;
    jpeg->height = two_bytes(data + 1);
    jpeg->width = two_bytes(data + 3);
    jpeg->count = data[5];
    if ((jpeg->count != 1 && jpeg->count != 3) || segment.size != 6 + 3 * jpeg->count) return false;
    if (MIN(jpeg->width, jpeg->height) < 1 || MAX(jpeg->width, jpeg->height) > MAX_SIDE)
        return false;

    const Component *luma = jpeg->components;
    int blocks_in_mcu = 0;
    for (int i = 0; i < jpeg->count; i++) {
        Component *component = &jpeg->components[i];
        const uint8_t *entry = data + 6 + 3 * i;
        int across = entry[1] >> 4, down = entry[1] & 15;
        if (MIN(across, down) < 1 || MAX(across, down) > 4 || entry[2] > 3) return false;
        if (jpeg->count == 1) across = down = 1;
        component->id = entry[0];
        component->quantiser = entry[2];
        component->x.per_mcu = across;
        component->y.per_mcu = down;
        if (luma->x.per_mcu % across || luma->y.per_mcu % down) return false;
        component->x.blocks = divide_up(jpeg->width * across, 8 * luma->x.per_mcu);
        component->y.blocks = divide_up(jpeg->height * down, 8 * luma->y.per_mcu);
        blocks_in_mcu += across * down;
    }
    jpeg->mcus_across = divide_up(jpeg->width, 8 * luma->x.per_mcu);
    jpeg->mcus_down = divide_up(jpeg->height, 8 * luma->y.per_mcu);
    /* A block takes at least a bit, so a few bytes cannot claim gigabytes of memory. */
    bool has_room = luma->x.blocks * luma->y.blocks / 8 <= jpeg->end - jpeg->at;
    return has_room && blocks_in_mcu <= MAX_BLOCKS_IN_MCU;
}

static bool read_quantisers(Jpeg *jpeg, Segment segment) {
    for (const uint8_t *at = segment.data, *end = at + segment.size; at < end;) {
        int bytes = (*at >> 4) + 1, number = *at & 15;
        at++;
        if (bytes > 2 || number > 3 || end - at < 64 * bytes) return false;
        for (int k = 0; k < 64; k++, at += bytes)
            jpeg->quantisers[number][k] = bytes == 1 ? *at : two_bytes(at);
        jpeg->has_quantiser[number] = true;
    }
    return true;
}

static bool read_tables(Jpeg *jpeg, Segment segment) {
    for (const uint8_t *at = segment.data, *end = at + segment.size; at < end;) {
        int is_ac = *at >> 4, number = *at & 15, total = 0;
        if (is_ac > 1 || number > 3 || end - at < 17) return false;
        for (int length = 1; length <= 16; length++) total += at[length];
        if (total > 256 || end - at < 17 + total) return false;
        for (int i = 0; i < total; i++)
            if (!is_ac && at[17 + i] > 15) return false; /* a DC symbol is a size in bits */
        define_table(&(is_ac ? jpeg->ac_tables : jpeg->dc_tables)[number], at + 1, at + 17, total);
        at += 17 + total;
    }
    return true;
}

/* Read segments up to a scan or the end of the file. Return which it is, or -1. */
static int read_segments(Jpeg *jpeg, bool in_header) {
    for (;;) {
        int marker = take_marker(jpeg);
        if (marker == SCAN || marker == END) return marker;
        Segment segment;
        if (!take_segment(jpeg, &segment)) return -1;
        bool sound = marker == COMMENT || (marker >= JFIF && marker <= LAST_APPLICATION);
        if (marker == BASELINE || marker == EXTENDED || marker == PROGRESSIVE) {
            sound = read_frame(jpeg, segment);
            jpeg->progressive = marker == PROGRESSIVE;
        } else if (marker == QUANTISERS) {
            sound = in_header && read_quantisers(jpeg, segment);
        } else if (marker == HUFFMAN) {
            sound = read_tables(jpeg, segment);
        } else if (marker == INTERVAL && segment.size == 2) {
            sound = true;
            jpeg->restart_interval = two_bytes(segment.data);
        } else if (marker == JFIF && segment.size >= 14 && !memcmp(segment.data, "JFIF", 5)) {
            jpeg->has_jfif = true;
        } else if (marker == ADOBE && segment.size >= 12 && !memcmp(segment.data, "Adobe", 5)) {
            jpeg->adobe_transform = segment.data[11];
        }
        if (!sound) return -1;
    }
}

/* Whether libjpeg takes three components for YCbCr, and not for RGB. */
static bool is_ycbcr(const Jpeg *jpeg) {
    if (jpeg->has_jfif) return true;
    return jpeg->adobe_transform >= 0 ? jpeg->adobe_transform == 1 : jpeg->components[0].id != 'R';
}

bool read_header(Jpeg *jpeg, const uint8_t *data, size_t size) {
    if (size < 2 || data[0] != 0xFF || data[1] != START) return false;
    jpeg->at = data + 2;
    jpeg->end = data + size;
    jpeg->count = jpeg->restart_interval = 0;
    jpeg->has_jfif = false;
    jpeg->adobe_transform = -1;
    for (int i = 0; i < 4; i++)
        jpeg->has_quantiser[i] = jpeg->dc_tables[i].defined = jpeg->ac_tables[i].defined = false;

    if (read_segments(jpeg, true) != SCAN || !jpeg->count) return false;
    for (int i = 0; i < jpeg->count; i++) {
        const Component *component = &jpeg->components[i];
        if (!jpeg->has_quantiser[component->quantiser]) return false;
        for (int earlier = 0; earlier < i; earlier++)
            if (jpeg->components[earlier].id == component->id) return false;
    }
    return jpeg->count == 1 || is_ycbcr(jpeg);
}

static bool read_scan_header(Jpeg *jpeg, Scan *scan) {
    Segment segment;
    if (!take_segment(jpeg, &segment) || segment.size < 1) return false;
    const uint8_t *at = segment.data;
    scan->count = *at++;
    if (scan->count < 1 || scan->count > jpeg->count || segment.size != 4 + 2 * scan->count)
        return false;
    for (int i = 0, next = 0; i < scan->count; i++, at += 2) {
        while (next < jpeg->count && jpeg->components[next].id != at[0]) next++;
        if (next == jpeg->count || at[1] >> 4 > 3 || (at[1] & 15) > 3) return false;
        scan->components[i] = &jpeg->components[next++];
        scan->dc_tables[i] = &jpeg->dc_tables[at[1] >> 4];
        scan->ac_tables[i] = &jpeg->ac_tables[at[1] & 15];
    }
    scan->first = at[0];
    scan->last = at[1];
    scan->high_bit = at[2] >> 4;
    scan->low_bit = at[2] & 15;

    bool alone = scan->count == 1;
    scan->across = alone ? scan->components[0]->x.blocks : jpeg->mcus_across;
    scan->down = alone ? scan->components[0]->y.blocks : jpeg->mcus_down;
    scan->rows = (Span){scan->down, 0};
    for (int i = 0; i < scan->count; i++) {
        const Axis *y = &scan->components[i]->y;
        int per_mcu = alone ? 1 : y->per_mcu;
        scan->rows.start = MIN(scan->rows.start, y->kept.start / per_mcu);
        scan->rows.stop = MAX(scan->rows.stop, divide_up(y->kept.stop, per_mcu));
    }
    return true;
}

static bool accept_baseline_scan(const Jpeg *jpeg, const Scan *scan) {
    if (scan->count != jpeg->count || scan->first != 0 || scan->last != 63) return false;
    for (int i = 0; i < scan->count; i++)
        if (!prepare_codes(scan->dc_tables[i]) || !prepare_steps(scan->ac_tables[i])) return false;
    return !scan->high_bit && !scan->low_bit;
}

/* Copy the data up to the next marker, without the zero that follows each 0xFF in it. That takes
 * little time, and spares the reader of bits a check on every byte. */
static bool take_interval(Jpeg *jpeg, Bits *bits) {
    uint8_t *start = jpeg->bit_memory.data, *to = start;
    for (;;) {
        const uint8_t *found = memchr(jpeg->at, 0xFF, jpeg->end - jpeg->at);
        if (!found || found + 1 == jpeg->end) return false;
        memcpy(to, jpeg->at, found - jpeg->at);
        to += found - jpeg->at;
        jpeg->at = found;
        if (found[1]) break;
        *to++ = 0xFF;
        jpeg->at += 2;
    }
    memset(to, 0, 16);
    *bits = (Bits){.next = start, .end = to};
    return true;
}

static bool read_scan(Jpeg *jpeg) {
    Scan scan;
    if (!read_scan_header(jpeg, &scan)) return false;
    if (!(jpeg->progressive ? accept_progressive_scan(&scan) : accept_baseline_scan(jpeg, &scan)))
        return false;
    int total = scan.across * scan.down;
    int interval = jpeg->restart_interval ? jpeg->restart_interval : total;
    /* A later progressive scan can be read only by one who knows all the earlier ones. */
    int first_needed = jpeg->progressive ? 0 : scan.rows.start * scan.across;

    for (int first = 0, number = 0; first < total; first += interval, number++) {
        if (first && take_marker(jpeg) != RESTART + (number - 1) % 8) return false;
        Bits bits;
        if (!take_interval(jpeg, &bits)) return false;
        Span mcus = {first, MIN(first + interval, scan.rows.stop * scan.across)};
        if (mcus.stop <= MAX(first, first_needed)) continue;
        bool sound = jpeg->progressive ? read_progressive(&scan, bits, mcus)
                                       : read_baseline(jpeg, &scan, bits, mcus);
        if (!sound) return false;
    }
    return true;
}

/* Fill each component's `samples`. */
bool read_scans(Jpeg *jpeg) {
    if (!reserve(&jpeg->bit_memory, jpeg->end - jpeg->at + OVERRUN_BYTES)) return false;
    for (int i = 0; i < jpeg->count; i++) {
        Component *component = &jpeg->components[i];
        memset(&component->queue, 0, sizeof component->queue);
        if (jpeg->progressive && !begin_progressive(component)) return false;
    }
    int marker;
    do {
        if (!read_scan(jpeg)) return false;
        marker = read_segments(jpeg, false);
    } while (marker == SCAN && jpeg->progressive);
    if (marker != END) return false;
    for (int i = 0; i < jpeg->count; i++) {
        if (jpeg->progressive && !finish_progressive(jpeg, &jpeg->components[i])) return false;
        transform_queue(jpeg, &jpeg->components[i]);
    }
    return true;
}
