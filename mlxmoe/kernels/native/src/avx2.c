// AVX2 with FMA and F16C. portable.c says what each operation does.
#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
#include "vector_types.h"
#include "x86.h"

enum { BYTE_OFFSET = 128 };

INLINE words load_first(const void *from, size_t size) { return copy_first(from, size); }
INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE void sum_four(const floats v[4], float sums[4]) {
    __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
    _mm_storeu_ps(sums, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
}

INLINE floats load_bfloat16(const void *from) {
    return (floats)((words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)) << 16);
}

INLINE floats load_float16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE floats gather_float16(const uint8_t *from, size_t stride, ints order) {
    typedef uint16_t eight __attribute__((vector_size(16)));
    eight pairs = __builtin_convertvector(order * 0x0202 + 0x0100, eight); // of bytes
    return _mm256_cvtph_ps(_mm_shuffle_epi8(gather_eight(from, stride), (__m128i)pairs));
}

INLINE ints load_bytes(const void *from) { return (ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }

INLINE words join_units(const void *const from[2]) {
    if (IS_KNOWN(from[0] == from[1])) return (words)_mm256_broadcastsi128_si256(_mm_loadu_si128(from[0]));
    return (words)_mm256_loadu2_m128i(from[1], from[0]);
}

INLINE words look_up(words table, words index) {
    return (words)_mm256_shuffle_epi8((__m256i)table, (__m256i)index);
}

INLINE words negate_where(words v, words flags) {
    return (words)_mm256_sign_epi8((__m256i)v, (__m256i)((bytes)flags + 127));
}

INLINE void unzip(words a, words b, words *even, words *odd) {
    *even = (words)_mm256_shuffle_ps((floats)a, (floats)b, 0x88);
    *odd = (words)_mm256_shuffle_ps((floats)a, (floats)b, 0xdd);
}

INLINE ints add_halves(__m256i v) { return (ints)_mm256_madd_epi16(v, _mm256_set1_epi16(1)); }

// maddubs saturates at 16 bits, which codes up to 255 would reach. So centre those, and move their signs over
// to x. Narrow codes leave room to go on adding in 16 bits.
INLINE ints add_dot(ints sum, words w, words x, int bits) {
    __m256i centred = (__m256i)(w ^ 0x80808080);
    __m256i pairs =
        bits < 8 ? _mm256_maddubs_epi16((__m256i)w, (__m256i)x)
                 : _mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8((__m256i)x, centred));
    return bits < 7 ? (ints)((shorts)sum + (shorts)pairs) : sum + add_halves(pairs);
}

INLINE int dots_that_fit(int bits) { return bits < 7 ? 128 >> bits : 8; }
INLINE ints whole_sum(ints sum, int bits) { return bits < 7 ? add_halves((__m256i)sum) : sum; }

INLINE ints add_pairs(ints a, ints b, bool are_short) {
    if (are_short) return add_halves(_mm256_packs_epi32((__m256i)a, (__m256i)b));
    words even, odd;
    unzip((words)a, (words)b, &even, &odd);
    return (ints)(even + odd);
}

INLINE words pick_lanes(words v, ints index) {
    return (words)_mm256_permutevar8x32_epi32((__m256i)v, (__m256i)index);
}
INLINE shorts add_byte_pairs(words v) {
    return (shorts)_mm256_maddubs_epi16((__m256i)v, _mm256_set1_epi8(1));
}

// AVX2 cannot shift 16-bit lanes by different amounts. But this product takes the three bits that matter to
// a pair of indices, which find the power's low byte and its sign. A search of all multipliers found it.
INLINE shorts signed_powers(shorts x) {
    __m128i table = _mm_setr_epi8(0, 0, -1, 0, -4, 8, -1, 2, 0, 0, 0, 0, 4, -8, 1, -2);
    __m256i index = _mm256_mulhi_epu16((__m256i)(x | 0x73ff), _mm256_set1_epi16(0x250));
    return (shorts)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), index);
}

INLINE ints add_short_dot(ints sum, shorts a, shorts b) {
    return sum + (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

#include "all_kernels.h"
const instruction_set avx2_kernels = KERNELS_NAMED("avx2");

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
