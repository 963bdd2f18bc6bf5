/* Lookup tables for a file's Huffman codes.
 *
 * An AC symbol holds a run of zeros in its high four bits, and in its low four the size in bits of
 * the value that follows the code. With a size of 0, a run of 15 is 16 zeros, and any other run
 * ends the block. */

#include "huffman.h"

#define ENTRIES (1 << LOOKUP_BITS)

void define_table(Huffman *table, const uint8_t *counts, const uint8_t *symbols, int total) {
    table->defined = true;
    if (!memcmp(table->counts, counts, 16) && !memcmp(table->symbols, symbols, total)) return;
    memcpy(table->counts, counts, 16);
    memcpy(table->symbols, symbols, total);
    table->has_codes = table->has_steps = false;
}

/* Codes are numbered consecutively, the shortest first, and none may be all ones. */
bool prepare_codes(Huffman *table) {
    if (!table->defined || table->has_codes) return table->defined;
    memset(table->codes, 0, sizeof table->codes);
    for (int length = 1, code = 0, place = 0; length <= 16; length++, code *= 2) {
        int count = table->counts[length - 1], spare = LOOKUP_BITS - length;
        if (code + count >= 1 << length) return false;
        table->offset[length] = place - code;
        table->limit[length] = (code + count) << (16 - length);
        for (; count--; code++, place++) {
            if (spare < 0) continue;
            for (int index = code << spare; index < (code + 1) << spare; index++) {
                table->codes[index].length = length;
                table->codes[index].symbol = table->symbols[place];
            }
        }
    }
    return table->has_codes = true;
}

/* Finish a step with one more code, which begins `length` bits and `at` places into it. */
INLINE Step ending_with(Step step, int length, int at, int code_length, int symbol) {
    int run = symbol >> 4, size = symbol & 15;
    bool ends_block = size == 0 && run != 15;
    step.length = length + code_length + size;
    step.last_at = at + (ends_block ? 1 : run + 1);
    step.last_mask = (1 << size) - 1;
    step.advance = ends_block ? END_OF_BLOCK : step.last_at;
    return step;
}

static Step step_for(const Huffman *table, unsigned index) {
    int length = table->codes[index].length, symbol = table->codes[index].symbol;
    if (!length) return (Step){.first_at = NO_STEP};
    Step one = ending_with((Step){.first_at = 1}, 0, 0, length, symbol);
    int spare = LOOKUP_BITS - one.length;
    if (spare <= 0 || one.advance == END_OF_BLOCK || one.last_mask > INT8_MAX) return one;

    unsigned rest = (index << one.length) % ENTRIES;
    length = table->codes[rest].length;
    if (!length || length > spare) return one;
    int value = signed_value(index >> spare & one.last_mask, one.last_mask);
    Step two = {.first_at = one.last_at, .first_value = value};
    return ending_with(two, one.length, one.last_at, length, table->codes[rest].symbol);
}

bool prepare_steps(Huffman *table) {
    if (!prepare_codes(table)) return false;
    if (!table->has_steps)
        for (unsigned index = 0; index < ENTRIES; index++)
            table->steps[index] = step_for(table, index);
    return table->has_steps = true;
}
