/* The scan of a baseline JPEG. Most of the kernel's time goes here.
 *
 * Where a code begins is known only once the one before it is read, so the blocks above and beside
 * the crop must be read too, and the processor waits for each lookup in turn. Two things help: one
 * lookup usually gives two coefficients, and outside the crop nothing is worked out or stored. */

#include "jpeg.h"

/* Read the step at `index`, or else one coefficient, after coefficient `k`. Store it if `keep`,
 * which is known when compiling. Return the new `k`, which is past 63 for a code that is wrong. */
INLINE size_t read_step(Bits *bits, const Huffman *table, size_t index, size_t k, int32_t *block,
                        bool keep) {
    const Steps *steps = &table->steps;
    size_t first = k + steps->first_at[index];
    /* No second code follows the 63rd coefficient: then comes the next block. */
    if (__builtin_expect(first < 63, true)) {
        unsigned length = steps->length[index];
        if (keep) {
            uint32_t mask = steps->last_mask[index], raw = peek(bits, length) & mask;
            block[first * QUEUED] = steps->first_value[index];
            block[(k + steps->last_at[index]) * QUEUED] = signed_value(raw, mask);
        }
        drop(bits, length);
        return k + steps->advance[index];
    }
    refill(bits);
    int symbol = take_symbol(bits, table), run = symbol >> 4, size = symbol & 15;
    if (symbol < 0) return 64;
    if (size == 0 && run != 15) return END_OF_BLOCK;
    int value = take_value(bits, size);
    if (keep) block[(k + run + 1) * QUEUED] = value;
    refill(bits);
    return k + run + 1;
}

/* One refill lasts for two steps and the lookup after them, which so need not wait for the next. */
INLINE bool read_ac(Bits *bits, const Huffman *table, int32_t *block, bool keep) {
    _Static_assert(2 * LONGEST_STEP + LOOKUP_BITS <= 56, "a refill gives only 56 bits");
    size_t k = 0;
    do {
        size_t index = peek(bits, LOOKUP_BITS);
        refill(bits);
        k = read_step(bits, table, index, k, block, keep);
        if (k < 63) k = read_step(bits, table, peek(bits, LOOKUP_BITS), k, block, keep);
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
                int32_t *block = queue_block(jpeg, component, column, row);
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
