/* Lookup tables for a file's Huffman codes.
 *
 * An AC symbol holds a run of zeros in its high four bits, and in its low four the size in bits of
 * the value that follows the code. With a size of 0, a run of 15 is 16 zeros, and any other run
 * ends the block. */

#include "huffman.h"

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

/* End a step with the code that `code_index` looks up, `length` bits and `at` places into it. */
INLINE void end_step(Huffman *table, unsigned index, unsigned code_index, int length, int at) {
    Steps *steps = &table->steps;
    int run = table->codes[code_index].symbol >> 4, size = table->codes[code_index].symbol & 15;
    bool ends_block = size == 0 && run != 15;
    steps->length[index] = length + table->codes[code_index].length + size;
    steps->last_at[index] = at + (ends_block ? 1 : run + 1);
    steps->last_mask[index] = (1 << size) - 1;
    steps->advance[index] = ends_block ? END_OF_BLOCK : steps->last_at[index];
    if (steps->length[index] > LONGEST_STEP) steps->first_at[index] = NO_STEP;
}

INLINE void prepare_step(Huffman *table, unsigned index) {
    Steps *steps = &table->steps;
    steps->first_at[index] = table->codes[index].length ? 1 : NO_STEP;
    steps->first_value[index] = 0;
    end_step(table, index, index, 0, 0);

    /* If the bits that are left over hold another code, the step takes that one too. */
    int length = steps->length[index], mask = steps->last_mask[index], spare = LOOKUP_BITS - length;
    if (!length || spare <= 0 || mask > INT8_MAX || steps->advance[index] == END_OF_BLOCK) return;
    unsigned rest = (index << length) % ENTRIES;
    if (!table->codes[rest].length || table->codes[rest].length > spare) return;
    steps->first_at[index] = steps->last_at[index];
    steps->first_value[index] = signed_value(index >> spare & mask, mask);
    end_step(table, index, rest, length, steps->first_at[index]);
}

bool prepare_steps(Huffman *table) {
    if (!prepare_codes(table)) return false;
    if (!table->has_steps)
        for (unsigned index = 0; index < ENTRIES; index++) prepare_step(table, index);
    return table->has_steps = true;
}
