/* The scan of a baseline JPEG. Most of the kernel's time goes here.
 *
 * Where a code begins is known only once the one before it is read, so the blocks above and beside
 * the crop must be read too, and the processor waits for each lookup in turn. Two things help: one
 * lookup usually gives two coefficients, and outside the crop nothing is worked out or stored. */

#include "jpeg.h"

/* Read a block's AC coefficients, and store them if `keep`, which is known when compiling. */
INLINE bool read_ac(Bits *bits, const Huffman *table, int16_t *block, bool keep) {
    size_t k = 0;
    do {
        /* A step leaves enough bits for the next lookup, which so need not wait for the refill. */
        const Step *step = &table->steps[peek(bits, LOOKUP_BITS)];
        refill(bits);
        /* After the 63rd coefficient comes the next block, which has other codes. */
        if (__builtin_expect(k + step->first_at < 63, true)) {
            Step taken = *step;
            if (keep) {
                uint32_t raw = bits->window >> (64 - taken.length) & taken.last_mask;
                block[(k + taken.first_at) * LANES] = taken.first_value;
                block[(k + taken.last_at) * LANES] = signed_value(raw, taken.last_mask);
            }
            drop(bits, taken.length);
            k += taken.advance;
        } else {
            int symbol = take_symbol(bits, table), run = symbol >> 4, size = symbol & 15;
            if (symbol < 0) return false;
            if (size == 0 && run != 15) return true;
            int value = take_value(bits, size);
            k += run + 1;
            if (keep) block[k * LANES] = value;
        }
    } while (k < 63);
    return k == 63 || k >= END_OF_BLOCK;
}

/* One block of an MCU. */
typedef struct {
    Component *component;
    const Huffman *dc_table, *ac_table;
    int16_t *dc;
    int x, y;
} Place;

bool read_baseline(const Jpeg *jpeg, const Scan *scan, Bits bits, Span mcus) {
    int16_t dc[3] = {0};
    Place places[10], *end = places;
    for (int i = 0; i < scan->count; i++) {
        Component *component = scan->components[i];
        for (int y = 0; y < component->y.per_mcu; y++)
            for (int x = 0; x < component->x.per_mcu; x++)
                *end++ = (Place){component, scan->dc_tables[i], scan->ac_tables[i], &dc[i], x, y};
    }

    int mcu_x = mcus.start % scan->across, mcu_y = mcus.start / scan->across;
    for (int left = length_of(mcus); left; left--) {
        for (const Place *place = places; place < end; place++) {
            Component *component = place->component;
            int column = mcu_x * component->x.per_mcu + place->x;
            int row = mcu_y * component->y.per_mcu + place->y;
            if (!take_dc(&bits, place->dc_table, place->dc)) return false;
            if (is_kept(component, column, row)) {
                int16_t *block = queue_block(jpeg, component, column, row);
                block[0] = *place->dc;
                if (!read_ac(&bits, place->ac_table, block, true)) return false;
            } else if (!read_ac(&bits, place->ac_table, NULL, false)) {
                return false;
            }
        }
        if (overran(&bits)) return false;
        if (++mcu_x == scan->across) mcu_x = 0, mcu_y++;
    }
    return true;
}
