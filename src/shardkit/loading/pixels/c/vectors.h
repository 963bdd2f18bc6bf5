/* Vectors of 32-bit words, as wide as the processor's. GCC and Clang apply C's operators to each
 * word, with SSE2, AVX2 or NEON instructions.
 *
 * Bytes are worked on as four vectors: the first byte of every word, then the second, and so on.
 * That takes only shifts and masks. Widening them in order takes shuffles, which cost more. */

#pragma once

#include "image.h"

#ifdef __AVX2__
#include <immintrin.h>
#define WORDS 8
#else
#define WORDS 4
#endif
#ifdef __aarch64__
#include <arm_neon.h>
#endif

/* Unsigned, so that the sums of a damaged file wrap around where signed ones would be undefined. */
typedef uint32_t Words __attribute__((vector_size(4 * WORDS)));
typedef int32_t SignedWords __attribute__((vector_size(4 * WORDS)));

/* Pick the elements of a new vector from those of two, which are numbered in one run. */
#ifdef __clang__
#define SHUFFLE(Type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(Type, a, b, ...) __builtin_shuffle(a, b, (Type){__VA_ARGS__})
#endif

INLINE Words load_words(const void *from) {
    Words words;
    memcpy(&words, from, sizeof words);
    return words;
}

INLINE void store_words(void *to, Words words) { memcpy(to, &words, sizeof words); }

/* Store the first word of each vector, then the second of each, and so on. */
INLINE void store_pairs(uint32_t to[WORDS][2], Words a, Words b) {
#if WORDS == 8
    store_words(to, SHUFFLE(Words, a, b, 0, 8, 1, 9, 2, 10, 3, 11));
    store_words(to + 4, SHUFFLE(Words, a, b, 4, 12, 5, 13, 6, 14, 7, 15));
#else
    store_words(to, SHUFFLE(Words, a, b, 0, 4, 1, 5));
    store_words(to + 2, SHUFFLE(Words, a, b, 2, 6, 3, 7));
#endif
}

INLINE Words byte_of(Words words, int place) { return words >> 8 * place & 0xFF; }

/* Divide signed numbers by 2 to the power of `shift`, rounding down. */
INLINE Words shifted(Words words, int shift) { return (Words)((SignedWords)words >> shift); }

/* Bring signed numbers within 0 to 255, and make bytes of them: the reverse of `byte_of`. C has no
 * operator for the instructions that do this, so they are named where we know them. */
INLINE Words to_bytes(const Words levels[4]) {
#ifdef __AVX2__
    __m256i low = _mm256_packs_epi32((__m256i)levels[0], (__m256i)levels[1]);
    __m256i high = _mm256_packs_epi32((__m256i)levels[2], (__m256i)levels[3]);
    __m128i order = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    __m256i bytes = _mm256_packus_epi16(low, high);
    return (Words)_mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(order));
#elif defined(__aarch64__)
    uint8x16_t order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    int16x8_t low = vqmovn_high_s32(vqmovn_s32((int32x4_t)levels[0]), (int32x4_t)levels[1]);
    int16x8_t high = vqmovn_high_s32(vqmovn_s32((int32x4_t)levels[2]), (int32x4_t)levels[3]);
    return (Words)vqtbl1q_u8(vqmovun_high_s16(vqmovun_s16(low), high), order);
#else
    Words bytes = {0};
    for (int place = 0; place < 4; place++) {
        Words level = levels[place] & ~shifted(levels[place], 31);
        bytes |= ((level | shifted(255 - level, 31)) & 0xFF) << 8 * place;
    }
    return bytes;
#endif
}
