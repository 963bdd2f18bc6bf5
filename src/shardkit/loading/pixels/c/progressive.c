/* The scans of a progressive JPEG.
 *
 * A first scan gives the high bits of some coefficients, and each refining scan one more bit. To
 * read a refining scan one must know which coefficients are not zero so far, so that is noted for
 * every block down to the crop's last row. The values are stored only within the crop. */

#include "jpeg.h"

static size_t kept_blocks(const Component *component) {
    return (size_t)length_of(component->x.kept) * length_of(component->y.kept);
}

bool begin_progressive(Component *component) {
    size_t noted = (size_t)component->x.blocks * component->y.kept.stop;
    size_t size = noted * sizeof(uint64_t) + kept_blocks(component) * sizeof(int16_t[64]);
    component->nonzero = reserve(&component->progressive_memory, size);
    if (!component->nonzero) return false;
    memset(component->nonzero, 0, size);
    component->coefficients = (void *)(component->nonzero + noted);
    memset(component->missing_bits, -1, sizeof component->missing_bits);
    return true;
}

/* Note which bits the scan brings. They must be the ones that come next. */
bool accept_progressive_scan(const Scan *scan) {
    bool is_dc = scan->first == 0, refines = scan->high_bit != 0;
    if (is_dc ? scan->last != 0 : scan->first > scan->last || scan->last > 63 || scan->count != 1)
        return false;
    if (scan->low_bit > 13 || (refines && scan->low_bit != scan->high_bit - 1)) return false;
    for (int i = 0; i < scan->count; i++) {
        int8_t *missing = scan->components[i]->missing_bits;
        for (int k = scan->first; k <= scan->last; k++) {
            if (missing[k] != (refines ? scan->high_bit : -1)) return false;
            missing[k] = scan->low_bit;
        }
        if (is_dc && refines) continue; /* plain bits, with no codes */
        if (!prepare_codes(is_dc ? scan->dc_tables[i] : scan->ac_tables[i])) return false;
    }
    return true;
}

/* Return a block's coefficients, or NULL outside the crop. */
INLINE int16_t *block_at(const Component *component, int column, int row) {
    if (!is_kept(component, column, row)) return NULL;
    size_t above = (size_t)(row - component->y.kept.start) * length_of(component->x.kept);
    return component->coefficients[above + column - component->x.kept.start];
}

static bool read_dc_scan(const Scan *scan, Bits bits, Span mcus) {
    int16_t dc[3] = {0};
    for (int mcu = mcus.start; mcu < mcus.stop; mcu++) {
        int mcu_x = mcu % scan->across, mcu_y = mcu / scan->across;
        for (int i = 0; i < scan->count; i++) {
            const Component *component = scan->components[i];
            int across = scan->count == 1 ? 1 : component->x.per_mcu;
            int down = scan->count == 1 ? 1 : component->y.per_mcu;
            for (int row = mcu_y * down; row < (mcu_y + 1) * down; row++) {
                for (int column = mcu_x * across; column < (mcu_x + 1) * across; column++) {
                    if (scan->high_bit) {
                        refill(&bits);
                        dc[i] = take(&bits, 1);
                    } else if (!take_dc(&bits, scan->dc_tables[i], &dc[i])) {
                        return false;
                    }
                    int16_t *block = block_at(component, column, row);
                    if (block) block[0] |= (int16_t)(dc[i] * (1 << scan->low_bit));
                }
            }
        }
        if (overran(&bits)) return false;
    }
    return true;
}

/* One symbol can end many blocks. Return how many, the present one included. */
INLINE int take_ended(Bits *bits, int run) { return (1 << run) + take(bits, run); }

INLINE bool read_first_ac(const Scan *scan, Bits *bits, int *ended, uint64_t *nonzero,
                          int16_t *block) {
    for (int k = scan->first; !*ended && k <= scan->last; k++) {
        refill(bits);
        int symbol = take_symbol(bits, scan->ac_tables[0]), run = symbol >> 4, size = symbol & 15;
        if (symbol < 0) return false;
        if (size == 0 && run != 15) {
            *ended = take_ended(bits, run);
            break;
        }
        k += run;
        if (k > scan->last || size + scan->low_bit > 15) return false;
        int value = take_value(bits, size);
        *nonzero |= (uint64_t)(size != 0) << k;
        if (block) block[k] = value * (1 << scan->low_bit);
    }
    return true;
}

/* Read one more bit for each of these coefficients, which are not zero. */
INLINE void refine(Bits *bits, uint64_t coefficients, int16_t *block, int bit) {
    for (int left = __builtin_popcountll(coefficients), count; left; left -= count) {
        count = MIN(left, 32);
        refill(bits);
        uint32_t taken = take(bits, count);
        if (!block) continue;
        for (int place = count - 1; place >= 0; place--, coefficients &= coefficients - 1) {
            int16_t *value = &block[__builtin_ctzll(coefficients)];
            *value += (int)(taken >> place & 1) * (*value < 0 ? -bit : bit);
        }
    }
}

/* Here a run counts only coefficients that are still zero. The others that it passes get a bit. */
INLINE bool read_refining_ac(const Scan *scan, Bits *bits, int *ended, uint64_t *nonzero,
                             int16_t *block) {
    int bit = 1 << scan->low_bit;
    uint64_t ahead = UINT64_MAX << scan->first & UINT64_MAX >> (63 - scan->last);
    while (!*ended && ahead) {
        refill(bits);
        int symbol = take_symbol(bits, scan->ac_tables[0]), run = symbol >> 4, size = symbol & 15;
        if (symbol < 0 || size > 1) return false;
        if (size == 0 && run != 15) {
            *ended = take_ended(bits, run);
            break;
        }
        int value = take_value(bits, size) * bit;
        uint64_t zeros = ahead & ~*nonzero;
        while (run--) zeros &= zeros - 1;
        if (!zeros) return false;
        int k = __builtin_ctzll(zeros);
        uint64_t beyond = UINT64_MAX << k << 1;
        refine(bits, ahead & ~beyond & *nonzero, block, bit);
        ahead &= beyond;
        *nonzero |= (uint64_t)size << k;
        if (block) block[k] = value;
    }
    refine(bits, ahead & *nonzero, block, bit);
    return true;
}

bool read_progressive(const Scan *scan, Bits bits, Span mcus) {
    if (scan->first == 0) return read_dc_scan(scan, bits, mcus);
    const Component *component = scan->components[0];
    int ended = 0;
    for (int mcu = mcus.start; mcu < mcus.stop; mcu++) {
        int16_t *block = block_at(component, mcu % scan->across, mcu / scan->across);
        uint64_t nonzero = component->nonzero[mcu];
        bool sound = scan->high_bit ? read_refining_ac(scan, &bits, &ended, &nonzero, block)
                                    : read_first_ac(scan, &bits, &ended, &nonzero, block);
        if (!sound || overran(&bits)) return false;
        component->nonzero[mcu] = nonzero;
        if (ended) ended--;
    }
    return true;
}

/* Queue the kept blocks. If bits are missing, libjpeg blurs the picture, so leave that to it. */
bool finish_progressive(const Jpeg *jpeg, Component *component) {
    for (int k = 0; k < 64; k++)
        if (component->missing_bits[k]) return false;
    for (int row = component->y.kept.start; row < component->y.kept.stop; row++) {
        for (int column = component->x.kept.start; column < component->x.kept.stop; column++) {
            const int16_t *block = block_at(component, column, row);
            int32_t *queued = queue_block(jpeg, component, column, row);
            for (int k = 0; k < 64; k++) queued[k * QUEUED] = block[k];
        }
    }
    return true;
}
