// NEON with the dot product extension. portable.c says what each operation does.
#if defined(__aarch64__)
#include <arm_neon.h>

#define LANES 4
#include "vector_types.h"

enum { BYTE_OFFSET = 128 };

INLINE words load_first(const void *from, size_t size) { return copy_first(from, size); }
INLINE floats multiply_add(floats a, floats b, floats c) { return vfmaq_f32(c, a, b); }

INLINE void sum_four(const floats v[4], float sums[4]) {
    vst1q_f32(sums, vpaddq_f32(vpaddq_f32(v[0], v[1]), vpaddq_f32(v[2], v[3])));
}

INLINE floats load_bfloat16(const void *from) {
    return (floats)vshll_n_u16(vreinterpret_u16_u8(vld1_u8(from)), 16);
}

INLINE floats load_float16(const void *from) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))); }

INLINE floats gather_float16(const uint8_t *from, size_t stride, ints order) {
    uint16_t halves[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) memcpy(halves + i, from + order[i] * stride, 2);
    return load_float16(halves);
}

INLINE ints load_bytes(const void *from) {
    uint32_t four;
    memcpy(&four, from, sizeof four);
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(four))));
}

INLINE words join_units(const void *const from[1]) { return load_words(from[0]); }
INLINE words look_up(words table, words index) { return (words)vqtbl1q_u8((bytes)table, (bytes)index); }

INLINE words negate_where(words v, words flags) {
    return (words)vbslq_u8(vtstq_u8((bytes)flags, (bytes)flags), -(bytes)v, (bytes)v);
}

INLINE void unzip(words a, words b, words *even, words *odd) {
    *even = vuzp1q_u32(a, b);
    *odd = vuzp2q_u32(a, b);
}

// Assembly, because compilers disagree on how one file may turn the extension on.
INLINE ints add_dot(ints sum, words w, words x, int bits) {
    if (bits == 8) w ^= 0x80808080;
    __asm__(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(w), "w"(x));
    return sum;
}

INLINE int dots_that_fit(int bits) { return 8; }
INLINE ints whole_sum(ints sum, int bits) { return sum; }
INLINE ints add_pairs(ints a, ints b, bool are_short) { return vpaddq_s32(a, b); }

INLINE words pick_lanes(words v, ints index) { return look_up(v, (words)(index * 0x04040404 + 0x03020100)); }
INLINE shorts add_byte_pairs(words v) { return vpaddlq_u8((bytes)v); }
INLINE shorts signed_powers(shorts x) { return (-(x >> 15) | 1) << ((x >> 10 & 3) ^ 2); }

INLINE ints add_short_dot(ints sum, shorts a, shorts b) {
    int16x8_t w = (int16x8_t)a, x = (int16x8_t)b;
    return sum + vpaddq_s32(vmull_s16(vget_low_s16(w), vget_low_s16(x)), vmull_high_s16(w, x));
}

#include "all_kernels.h"
const instruction_set neon_kernels = KERNELS_NAMED("neon");
#endif
