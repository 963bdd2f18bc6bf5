/* Reading the bits of a scan, and the Huffman codes among them. */

#pragma once

#include "image.h"

/* A code of up to this many bits is found by one lookup. Larger tables were no faster. */
#define LOOKUP_BITS 10
#define ENTRIES (1 << LOOKUP_BITS)

/* Nothing here checks for the end of the data. Callers ask `overran` after each MCU, and this many
 * bytes behind the data are enough for the longest one: 10 blocks of 64 codes of 31 bits. */
#define OVERRUN_BYTES 4096

typedef struct {
    uint64_t window; /* the next bit is the highest */
    unsigned count;  /* of the bits in the window that are not read again from `next` */
    const uint8_t *next, *end;
} Bits;

/* A step is one or two AC coefficients of a baseline block, known from the next LOOKUP_BITS bits.
 * Places are counted from the coefficient before. A step of one coefficient has a zero as its
 * first. Each field has an array of its own, which takes a cycle off every lookup. */
typedef struct {
    uint8_t length[ENTRIES];     /* in bits, all told */
    uint8_t first_at[ENTRIES];   /* NO_STEP if the code or the step is too long */
    int8_t first_value[ENTRIES]; /* its bits are among those looked up */
    uint8_t last_at[ENTRIES];
    uint16_t last_mask[ENTRIES]; /* which of the step's final bits hold the last value */
    uint8_t advance[ENTRIES];    /* last_at, or END_OF_BLOCK */
} Steps;

enum { LONGEST_STEP = 22, NO_STEP = 255, END_OF_BLOCK = 128 };

typedef struct {
    uint8_t counts[16], symbols[256]; /* as the file gives them */
    bool defined;                     /* by the present file */
    bool has_codes, has_steps;        /* these outlive a file if the next has the same table */
    struct {
        uint8_t length, symbol; /* a length of 0 stands for a long code */
    } codes[ENTRIES];
    uint32_t limit[17]; /* for each length, the first 16 bits that begin no code that short */
    int32_t offset[17]; /* and what turns a code into its place among the symbols */
    Steps steps;
} Huffman;

void define_table(Huffman *table, const uint8_t *counts, const uint8_t *symbols, int total);
bool prepare_codes(Huffman *table);
bool prepare_steps(Huffman *table);

/* Bring the window to at least 56 bits, with no branch. */
INLINE void refill(Bits *bits) {
    uint64_t word;
    memcpy(&word, bits->next, sizeof word);
    bits->window |= __builtin_bswap64(word) >> bits->count;
    bits->next += (63 - bits->count) >> 3;
    bits->count |= 56;
}

INLINE bool overran(const Bits *bits) { return (bits->next - bits->end) * 8 > (int)bits->count; }

/* Return the next 1 to 32 bits. */
INLINE uint32_t peek(const Bits *bits, unsigned count) { return bits->window >> (64 - count); }

INLINE void drop(Bits *bits, unsigned count) {
    bits->window <<= count;
    bits->count -= count;
}

/* Read 0 to 32 bits. */
INLINE uint32_t take(Bits *bits, unsigned count) {
    uint32_t taken = bits->window >> 1 >> (63 - count);
    drop(bits, count);
    return taken;
}

/* JPEG writes -7 to -4 and 4 to 7 as the three bits 000 to 011 and 100 to 111, and so on. */
INLINE int signed_value(uint32_t raw, uint32_t mask) {
    return (int)raw - (int)(mask & -(uint32_t)(2 * raw < mask));
}

INLINE int take_value(Bits *bits, unsigned size) {
    return signed_value(take(bits, size), (1u << size) - 1);
}

/* Read a code and return its symbol, or -1 if the table has no such code. */
INLINE int take_symbol(Bits *bits, const Huffman *table) {
    unsigned index = peek(bits, LOOKUP_BITS), length = table->codes[index].length;
    if (length) {
        drop(bits, length);
        return table->codes[index].symbol;
    }
    uint32_t ahead = peek(bits, 16);
    if (ahead >= table->limit[16]) return -1;
    length = LOOKUP_BITS + 1;
    for (int shorter = LOOKUP_BITS + 1; shorter < 16; shorter++)
        length += ahead >= table->limit[shorter];
    return table->symbols[table->offset[length] + (int)take(bits, length)];
}

/* A DC coefficient is written as its difference from the one before. Add that to `dc`. */
INLINE bool take_dc(Bits *bits, const Huffman *table, int16_t *dc) {
    refill(bits);
    int size = take_symbol(bits, table);
    if (size < 0) return false;
    *dc = (int16_t)(*dc + take_value(bits, size));
    return true;
}
