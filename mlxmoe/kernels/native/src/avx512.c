// AVX-512 with VNNI. portable.c says what each operation does.
#if defined(__x86_64__)

// Tests define EMULATED_AVX512, and supply the intrinsics, on processors that lack them.
#if !defined(EMULATED_AVX512)
#include <immintrin.h>
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512vnni"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512vnni")
#endif
#endif

#define LANES 16
#include "vector_types.h"
#include "x86.h"

enum { BYTE_OFFSET = 0 };

INLINE words load_first(const void *from, size_t size) {
    return (words)_mm512_maskz_loadu_epi8(size < 64 ? (1ull << size) - 1 : ~0ull, from);
}

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE floats load_bfloat16(const void *from) {
    return (floats)((words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
}

INLINE floats load_float16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE floats gather_float16(const uint8_t *from, size_t stride, ints order) {
    __m256i halves = _mm256_set_m128i(gather_eight(from + 8 * stride, stride), gather_eight(from, stride));
    return _mm512_permutexvar_ps((__m512i)order, _mm512_cvtph_ps(halves));
}

INLINE ints load_bytes(const void *from) { return (ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }

INLINE words join_units(const void *const from[4]) {
    __m512i v = _mm512_broadcast_i32x4(_mm_loadu_si128(from[0]));
    if (IS_KNOWN(from[0] == from[1] && from[0] == from[2] && from[0] == from[3])) return (words)v;
    if (IS_KNOWN(from[0] == from[1] && from[2] == from[3]))
        return (words)_mm512_mask_broadcast_i32x4(v, 0xff00, _mm_loadu_si128(from[2]));
    if (IS_KNOWN(from[0] == from[2] && from[1] == from[3]))
        return (words)_mm512_mask_broadcast_i32x4(v, 0xf0f0, _mm_loadu_si128(from[1]));
    v = _mm512_inserti32x4(v, _mm_loadu_si128(from[1]), 1);
    v = _mm512_inserti32x4(v, _mm_loadu_si128(from[2]), 2);
    return (words)_mm512_inserti32x4(v, _mm_loadu_si128(from[3]), 3);
}

INLINE words look_up(words table, words index) {
    return (words)_mm512_shuffle_epi8((__m512i)table, (__m512i)index);
}

INLINE words negate_where(words v, words flags) {
    uint64_t is_set = _mm512_test_epi8_mask((__m512i)flags, (__m512i)flags);
    return (words)_mm512_mask_sub_epi8((__m512i)v, is_set, _mm512_setzero_si512(), (__m512i)v);
}

INLINE void unzip(words a, words b, words *even, words *odd) {
    *even = (words)_mm512_shuffle_ps((floats)a, (floats)b, 0x88);
    *odd = (words)_mm512_shuffle_ps((floats)a, (floats)b, 0xdd);
}

// The sums of neighbouring lanes: those of a, then those of b.
INLINE floats add_neighbours(floats a, floats b) {
    const ints even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return (floats)_mm512_permutex2var_ps(a, (__m512i)even, b) +
           (floats)_mm512_permutex2var_ps(a, (__m512i)(even + 1), b);
}

INLINE void sum_four(const floats v[4], float sums[4]) {
    floats quarters = add_neighbours(add_neighbours(v[0], v[1]), add_neighbours(v[2], v[3]));
    floats halves = add_neighbours(quarters, quarters);
    floats wholes = add_neighbours(halves, halves);
    memcpy(sums, &wholes, 4 * sizeof(float));
}

INLINE ints add_dot(ints sum, words w, words x, int bits) {
    return (ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x);
}

INLINE int dots_that_fit(int bits) { return 8; }
INLINE ints whole_sum(ints sum, int bits) { return sum; }

INLINE ints add_pairs(ints a, ints b, bool are_short) {
    words even, odd;
    unzip((words)a, (words)b, &even, &odd);
    return (ints)(even + odd);
}

INLINE words pick_lanes(words v, ints index) {
    return (words)_mm512_permutexvar_epi32((__m512i)index, (__m512i)v);
}
INLINE shorts add_byte_pairs(words v) {
    return (shorts)_mm512_maddubs_epi16((__m512i)v, _mm512_set1_epi8(1));
}

// The top six bits choose from two tables of 32.
INLINE shorts signed_powers(shorts x) {
    __m512i powers = _mm512_set1_epi64(0x0002000100080004);
    return (shorts)_mm512_permutex2var_epi16(powers, (__m512i)(x >> 10), (__m512i)(-(shorts)powers));
}

// Not VNNI's single instruction, as each would wait several cycles for the sum before it.
INLINE ints add_short_dot(ints sum, shorts a, shorts b) {
    return sum + (ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

#include "all_kernels.h"
const instruction_set avx512_kernels = KERNELS_NAMED("avx512");

#if defined(__clang__) && !defined(EMULATED_AVX512)
#pragma clang attribute pop
#endif
#endif
