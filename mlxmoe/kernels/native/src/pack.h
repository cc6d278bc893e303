// Rounds activations to 8 bits, laid out to meet the weights' codes byte for byte (see codes.h).
//
// A block of them shares a scale. It is a unit; or half of one, if the weights' groups are so small.
// A packed row is its steps; then each block's scale; then the sum of its codes, which the bias multiplies.
// Each LANES blocks are in the order that adding up the lanes of their steps leaves them in.
#pragma once

#include "encodings.h"

// The base-2 logarithm of a block's size.
INLINE int block_shift(int format, const matrix *m) {
    return format >= AFFINE_2 || group_shift(format, m) > 4 ? 5 : 4;
}

INLINE size_t place_of_block(size_t block, int shift) {
    size_t unit = block % LANES >> (5 - shift), step = unit / UNITS;
    return block / LANES * LANES + unit % UNITS * 4 + (shift == 5 ? step : 2 * step + block % 2);
}

INLINE ints blocks_by_place(int shift) {
    ints unit = lane_numbers() / 4, lane = lane_numbers() % 4;
    return shift == 5 ? lane * UNITS + unit : (lane / 2 * UNITS + unit) * 2 + lane % 2;
}

INLINE size_t block_room(const matrix *m) { return round_up(step_count(m) * STEP / 16, LANES); }
INLINE float *block_scales(const matrix *m, const void *packed) {
    return (float *)((codes *)packed + step_count(m));
}

static size_t packed_size(const matrix *m) {
    return round_up(step_count(m) * sizeof(codes) + 2 * block_room(m) * sizeof(float), 64);
}

// Within each unit, lane i of v[j] becomes element 8 * i + j.
INLINE void transpose_eights(words v[8]) {
    UNROLLED for (int pass = 0; pass < 3; pass++) {
        words next[8];
        UNROLLED for (int i = 0; i < 4; i++) unzip(v[2 * i], v[2 * i + 1], &next[i], &next[4 + i]);
        UNROLLED for (int i = 0; i < 8; i++) v[i] = next[i];
    }
}

INLINE words join_bytes(words a, words b, words c, words d) {
    return (a & 255) | (b & 255) << 8 | (c & 255) << 16 | d << 24;
}

// Each lane gets that which is `distance` from it in its unit.
INLINE floats swapped(floats v, int distance) {
    return (floats)look_up((words)v, (lane_in_unit() ^ distance) * EVERY_BYTE(4) + 0x03020100);
}

// Returns the sum of each lane's block. A NaN or an infinity in it makes that NaN, and so the output.
INLINE floats pack_step(const float *x, int shift, lane_order order, codes *to, floats *scale) {
    words v[8];
    UNROLLED for (int j = 0; j < 8; j++) v[j] =
        LOAD_UNITS(0, x + 32 * u + (order == HALVES ? j / 2 * 4 + j % 2 * 16 : 4 * j));
    transpose_eights(v);
    floats largest = splat(1e-30f), sum = {0};
    UNROLLED for (int j = 0; j < 8; j++) largest = larger(absolute((floats)v[j]), largest);
    largest = larger(largest, swapped(largest, 1));
    if (shift == 5) largest = larger(largest, swapped(largest, 2));
    *scale = largest * (1 / 127.0f);
    floats inverse = 127 / largest;
    UNROLLED for (int j = 0; j < 8; j++) {
        floats rounded = (floats)v[j] * inverse + ROUNDER;
        sum += rounded - ROUNDER;
        v[j] = (words)rounded;
    }
    *to = order == ALTERNATE
              ? (codes){join_bytes(v[0], v[2], v[4], v[6]), join_bytes(v[1], v[3], v[5], v[7])}
              : (codes){join_bytes(v[0], v[1], v[2], v[3]), join_bytes(v[4], v[5], v[6], v[7])};
    sum += swapped(sum, 1);
    return shift == 5 ? sum + swapped(sum, 2) : sum;
}

INLINE void pack_as(int shift, const matrix *m, const float *x, void *packed) {
    float *scales = block_scales(m, packed), *sums = scales + block_room(m);
    memset(scales, 0, 2 * block_room(m) * sizeof(float));
    lane_order order = span_of(format_of(m)).order;
    for (size_t at = 0; at < m->columns; at += STEP) {
        const float *from = x + at;
        float padded[STEP];
        if (at + STEP > m->columns)
            from = memcpy(memset(padded, 0, sizeof padded), from, (m->columns - at) * sizeof(float));
        floats scale, sum = pack_step(from, shift, order, (codes *)packed + at / STEP, &scale);
        UNROLLED for (size_t i = 0; i < LANES; i += 1 << (shift - 3)) {
            size_t place = place_of_block((at + 8 * i) >> shift, shift);
            scales[place] = scale[i], sums[place] = sum[i];
        }
    }
}

static void pack(const matrix *m, const float *x, void *packed) {
    if (block_shift(format_of(m), m) == 5) pack_as(5, m, x, packed);
    else pack_as(4, m, x, packed);
}
