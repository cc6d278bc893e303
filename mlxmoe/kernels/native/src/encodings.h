// Reads a row of any quantized encoding: first its scales, and then its codes, a step at a time.
// A new encoding needs a row in CODE_FORMATS and a case in `scale_row`, and gets every kernel.
#pragma once

#include "blocks.h"
#include "grid_blocks.h"
#include "tiles.h"

// MLX packs codes from the lowest bit up. This brings 16 of them to a byte each, for each unit.
INLINE words spread_bits(words packed, uint32_t bits) {
    words start = lane_in_unit() * bits; // in half bytes
    words four = look_up(packed, start / 2 * EVERY_BYTE(1) + 0x03020100) >> start % 2 * 4;
    uint32_t pair = (1 << 2 * bits) - 1, single = ((1 << bits) - 1) * 0x00010001;
    words pairs = (four & pair) | (four << (16 - 2 * bits) & pair << 16);
    return (pairs & single) | (pairs << (8 - bits) & single << 8);
}

INLINE codes affine_codes(const uint8_t *b, int bits) {
    if (bits == 4) return halved(load_words(b));
    codes packed = {LOAD_UNITS(0, b + 4 * bits * u), LOAD_UNITS(0, b + 4 * bits * u + 2 * bits)};
    return bits == 8 ? packed : (codes){spread_bits(packed.first, bits), spread_bits(packed.second, bits)};
}

// Name; the codes of the step that starts at `unit` of the block at `b`; weights and bytes in a block;
// their order; bytes that a step may read beyond itself.
// clang-format off
#define CODE_FORMATS(X)                                                          \
    X(AFFINE_2,   affine_codes(b, 2),                      32,   8, HALVES,    12) \
    X(AFFINE_3,   affine_codes(b, 3),                      32,  12, HALVES,    10) \
    X(AFFINE_4,   affine_codes(b, 4),                      32,  16, ALTERNATE,  0) \
    X(AFFINE_5,   affine_codes(b, 5),                      32,  20, HALVES,     6) \
    X(AFFINE_6,   affine_codes(b, 6),                      32,  24, HALVES,     4) \
    X(AFFINE_8,   affine_codes(b, 8),                      32,  32, HALVES,     0) \
    X(FP4,        levels(E2M1_CODES, affine_codes(b, 4)),  32,  16, ALTERNATE,  0) \
    X(FP4_BY_16,  levels(E2M1_CODES, affine_codes(b, 4)),  32,  16, ALTERNATE,  0) \
    X(Q4_0,       q4_0_codes(b, unit),                     32,  18, HALVES,     0) \
    X(Q4_1,       q4_1_codes(b, unit),                     32,  20, HALVES,     0) \
    X(Q5_0,       q5_0_codes(b, unit),                     32,  22, HALVES,     0) \
    X(Q5_1,       q5_1_codes(b, unit),                     32,  24, HALVES,     0) \
    X(Q8_0,       q8_0_codes(b, unit),                     32,  34, HALVES,     0) \
    X(Q2_K,       q2_k_codes(b, unit),                    256,  84, RUNS,       0) \
    X(Q3_K,       q3_k_codes(b, unit),                    256, 110, RUNS,       0) \
    X(Q4_K,       q4_k_codes(b, unit),                    256, 144, HALVES,     0) \
    X(Q5_K,       q5_k_codes(b, unit),                    256, 176, HALVES,     0) \
    X(Q6_K,       q6_k_codes(b, unit),                    256, 210, RUNS,       0) \
    X(IQ4_NL,     iq4_nl_codes(b, unit),                   32,  18, HALVES,     0) \
    X(IQ4_XS,     iq4_xs_codes(b, unit),                  256, 136, HALVES,     0) \
    X(GGUF_MXFP4, mxfp4_codes(b, unit),                    32,  17, HALVES,     0) \
    X(IQ1_S,      iq1_s_codes(b, unit, grid, indices),    256,  50, HALVES,     0) \
    X(IQ1_M,      iq1_m_codes(b, unit, grid, indices),    256,  56, RUNS,       0) \
    X(IQ2_XXS,    iq2_xxs_codes(b, unit, grid),           256,  66, HALVES,     0) \
    X(IQ2_XS,     iq2_xs_codes(b, unit, grid),            256,  74, RUNS,       0) \
    X(IQ2_S,      iq2_s_codes(b, unit, grid, indices),    256,  82, RUNS,       0) \
    X(IQ3_XXS,    iq3_xxs_codes(b, unit, grid),           256,  98, HALVES,     0) \
    X(IQ3_S,      iq3_s_codes(b, unit, grid, indices),    256, 110, HALVES,     0) \
    X(TQ1_0,      tq1_0_codes(b, unit),                   256,  54, HALVES,     0) \
    X(TQ2_0,      tq2_0_codes(b, unit),                   256,  66, HALVES,     0) \
    X(GGUF_NVFP4, nvfp4_codes(b, unit),                    64,  36, RUNS,       0) \
    X(Q1_0,       q1_0_codes(b, unit),                    128,  18, RUNS,       0) \
    X(Q2_0,       q2_0_codes(b, unit),                     64,  18, ALTERNATE,  0)
// clang-format on

// The block formats keep their `encoding`; MLX's are told apart by their codes alone.
enum { FP4 = 100, FP4_BY_16, AFFINE_2, AFFINE_3, AFFINE_4, AFFINE_5, AFFINE_6, AFFINE_8 = 108 };

INLINE int format_of(const matrix *m) {
    if (has_blocks(m->encoding)) return m->encoding;
    return m->encoding == AFFINE ? FP4 + (int)m->bits : m->encoding == NVFP4 ? FP4_BY_16 : FP4;
}

// A span is the fewest whole steps that are also whole blocks.
typedef struct {
    int format, steps;
    size_t size, overreach;
    lane_order order;
} span;

enum { LARGEST_SPAN = 256 };

INLINE span span_of(int format) {
    switch (format) {
#define SPAN(name, reader, weights, size, order, beyond)                                                     \
    case name:                                                                                               \
        return weights < STEP ? (span){name, 1, size * STEP / weights, beyond, order}                        \
                              : (span){name, weights / STEP, size, beyond, order};
        CODE_FORMATS(SPAN)
    }
    __builtin_unreachable();
}

INLINE codes load_codes(int format, const matrix *m, const uint8_t *b, int unit, const words *indices) {
    const uint8_t *grid = m->scales.data;
    switch (format) {
#define LOAD(name, reader, ...)                                                                              \
    case name: return reader;
        CODE_FORMATS(LOAD)
    }
    __builtin_unreachable();
}

// From four to eight. Wider codes take more care on some processors.
INLINE int code_bits(int format) {
    // clang-format off
    switch (format) {
    case AFFINE_8: case Q8_0: case IQ4_NL: case IQ4_XS: return 8;
    case IQ2_XXS: case IQ2_XS: case IQ2_S: case IQ3_XXS: return 7;
    case AFFINE_6: case Q6_K: case IQ3_S: return 6;
    case AFFINE_5: case Q5_0: case Q5_1: case Q5_K: case IQ1_S: case IQ1_M:
    case FP4: case FP4_BY_16: case GGUF_MXFP4: case GGUF_NVFP4: return 5;
    default: return 4;
    }
    // clang-format on
}

INLINE size_t step_count(const matrix *m) { return (m->columns + STEP - 1) / STEP; }
INLINE size_t group_count(const matrix *m) { return m->columns >> __builtin_ctzll(m->group); }

// How many of a row's spans can be read where they lie. All but the last row may overreach into the next.
INLINE size_t whole_spans(span s, const matrix *m, size_t row) {
    size_t size = weight_size(m);
    if (size < s.overreach) return 0;
    return (row + 1 < m->rows && m->weight.stride >= size ? size : size - s.overreach) / s.size;
}

// The others are read from a copy that goes on with zeros.
static void copy_span(const matrix *m, const uint8_t *row, size_t start, size_t size, uint8_t *to) {
    memset(to, 0, LARGEST_SPAN);
    memcpy(to, row + start, smaller(size, weight_size(m) - start));
}

INLINE void widen(const void *from, float_type type, size_t count, float *to) {
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) store_floats(to + i, load_some(from, type, i, LANES));
    if (i < count) store_floats(to + i, load_some(from, type, i, count - i));
}

// The float16 at the start of each of `count` blocks, at most LANES, and then zeros; picked in `order`.
INLINE floats block_halves(const uint8_t *from, size_t size, size_t count, ints order) {
    if (count >= LANES) return gather_float16(from, size, order);
    uint16_t halves[LANES] = {0};
    for (size_t i = 0; i < count; i++) halves[i] = bits_at(from + i * size);
    return (floats)pick_lanes((words)load_float16(halves), order);
}

// MXFP4's E8M0 scales are halved, as its codes are doubled.
INLINE floats halved_powers(words exponents) {
    return 0.5f * larger((floats)(exponents << 23), splat(0x1p-127f));
}

// Those of LANES blocks, in the order of `blocks_by_place`. A block has 17 bytes, so number b's is byte b of
// the b-th 16.
INLINE floats powers_by_place(const uint8_t *from) {
    words all = {0}, unit = units_from(0);
    UNROLLED for (uint32_t i = 0; i < 4; i++) {
        words byte = UNITS * i + unit, mask = (words)(byte / 4 == lane_in_unit()) & 255 << byte % 4 * 8;
        all |= load_words(from + i * VECTOR_BYTES) & mask;
    }
    return halved_powers(look_up(all, 0x80808000 + UNITS * lane_in_unit() + unit));
}

// Either kind, as `block_halves`.
INLINE floats leading_scales(const uint8_t *from, size_t size, size_t count, ints order) {
    if (size != 17) return block_halves(from, size, count, order);
    if (count >= LANES)
        return (floats)pick_lanes((words)powers_by_place(from),
                                  (order & (UNITS - 1)) * 4 + (ints)((words)order / UNITS));
    words exponents = {0};
    for (size_t i = 0; i < count; i++) exponents[i] = from[size * i];
    return select_where(order < (int)count, halved_powers(pick_lanes(exponents, order)), splat(0));
}

// For blocks of one unit whose weights are their leading scale * (code - zero). Otherwise 0.
INLINE int zero_of(int format) {
    // clang-format off
    switch (format) {
    case Q4_0: return 8;
    case GGUF_MXFP4: return 12;
    case Q5_0: return 16;
    case Q8_0: case IQ4_NL: return 128;
    default: return 0;
    }
    // clang-format on
}

INLINE void some_block_scales(const uint8_t *b, size_t size, int zero, size_t g, size_t count, scaling to) {
    b += g * size;
    floats d = leading_scales(b, size, count, lane_numbers());
    store_floats(to.scales + g, d);
    store_floats(to.biases + g, zero ? (float)-zero * d : block_halves(b + 2, size, count, lane_numbers()));
}

// d, then m if `zero` is 0; otherwise the weights are d * (code - zero).
INLINE void small_block_scales(const uint8_t *b, size_t size, int zero, size_t count, scaling to) {
    if (count < LANES) return some_block_scales(b, size, zero, 0, count, to);
    // A whole vector is quicker than a part, so the last overlaps the one before it.
    if (count % LANES) store_floats(to.scales + count, splat(0)), store_floats(to.biases + count, splat(0));
    for (size_t g = 0; g < count; g += LANES)
        some_block_scales(b, size, zero, smaller(g, count - LANES), LANES, to);
}

INLINE ints load_some_bytes(const uint8_t *from, size_t count) {
    if (count >= LANES) return load_bytes(from);
    words padded = load_first(from, count);
    return load_bytes(&padded);
}

INLINE void fp4_scales(const uint8_t *from, bool is_e8m0, size_t count, scaling to) {
    for (size_t g = 0; g < count; g += LANES) {
        ints byte = load_some_bytes(from + g, count - g);
        floats scales = 0.5f * (is_e8m0 ? from_e8m0(byte) : from_e4m3(byte));
        scales = select_where(lane_numbers() < (int)(count - g), scales, splat(0));
        store_floats(to.scales + g, scales);
        store_floats(to.biases + g, -12 * scales);
    }
}

// The indices of a row's points, for the formats that store them in pieces (see grid_blocks.h).
INLINE words *row_indices(const matrix *m, float *scratch) { return (words *)(scratch + 2 * group_room(m)); }

// Fills in a row's scales and biases, followed by zeros up to a whole vector; and any `row_indices`.
INLINE scaling scale_row(int format, const matrix *m, size_t row, float *scratch) {
    scaling to = {scratch, scratch + group_room(m)};
    const uint8_t *b = row_of(m->weight, row);
    size_t count = group_count(m);
#define EACH_BLOCK(function, groups)                                                                         \
    for (size_t g = 0; g < count; g += groups, b += span_of(format).size)                                    \
        function(b, (scaling){to.scales + g, to.biases + g});                                                \
    if (groups < LANES) store_floats(to.scales + count, splat(0)), store_floats(to.biases + count, splat(0))
#define EACH_STEP(function)                                                                                  \
    b = row_of(m->weight, row);                                                                              \
    for (size_t step = 0; step < step_count(m); step += 8 / UNITS, b += span_of(format).size)                \
    UNROLLED for (int i = 0; i < 8 / UNITS; i++) row_indices(m, scratch)[step + i] = function(b, i * UNITS)
    switch (format) {
    case Q4_0:
    case Q4_1:
    case Q5_0:
    case Q5_1:
    case Q8_0:
    case IQ4_NL:
    case GGUF_MXFP4: small_block_scales(b, span_of(format).size / UNITS, zero_of(format), count, to); break;
    case Q2_K: EACH_BLOCK(q2_k_scales, 16); break;
    case Q3_K: EACH_BLOCK(q3_k_scales, 16); break;
    case Q4_K:
    case Q5_K: EACH_BLOCK(k_scales, 8); break;
    case Q6_K: EACH_BLOCK(q6_k_scales, 16); break;
    case IQ4_XS: EACH_BLOCK(iq4_xs_scales, 8); break;
    case IQ1_S:
        EACH_BLOCK(iq1_s_scales, 8);
        EACH_STEP(iq1_s_indices);
        break;
    case IQ1_M:
        EACH_BLOCK(iq1_m_scales, 16);
        EACH_STEP(iq1_m_indices);
        break;
    case IQ2_XXS: EACH_BLOCK(iq2_xxs_scales, 8); break;
    case IQ2_XS: EACH_BLOCK(iq2_xs_scales, 16); break;
    case IQ2_S:
        EACH_BLOCK(iq2_s_scales, 16);
        EACH_STEP(iq2_s_indices);
        break;
    case IQ3_XXS: EACH_BLOCK(iq3_xxs_scales, 8); break;
    case IQ3_S:
        EACH_BLOCK(iq3_s_scales, 8);
        EACH_STEP(iq3_s_indices);
        break;
    case TQ1_0: small_block_scales(b + 52, 54, 1, count, to); break;
    case TQ2_0: small_block_scales(b + 64, 66, 1, count, to); break;
    case Q1_0:
    case Q2_0: small_block_scales(b, 18, 1, count, to); break;
    case GGUF_NVFP4: { // its scales have no sign, and NaN counts as zero
        uint8_t *gathered = (uint8_t *)(to.biases + round_up(count, LANES));
        for (size_t g = 0; g < count; g += 4) memcpy(gathered + g, b + 9 * g, 4);
        for (size_t g = 0; g < count; g++) gathered[g] = gathered[g] == 127 ? 0 : gathered[g] & 127;
        fp4_scales(gathered, false, count, to);
        break;
    }
    case FP4:
    case FP4_BY_16: fp4_scales(row_of(m->scales, row), m->encoding == MXFP4, count, to); break;
    default:
        prefetch(row_of(m->scales, row), PREFETCH_BYTES / 4);
        prefetch(row_of(m->biases, row), PREFETCH_BYTES / 4);
        widen(row_of(m->scales, row), m->type, count, to.scales);
        widen(row_of(m->biases, row), m->type, count, to.biases);
    }
    return to;
}

// The base-2 logarithm of the group size, as a constant where the format fixes it.
INLINE int group_shift(int format, const matrix *m) {
    switch (format) {
#define GROUP_SHIFT(name, weights, size, group)                                                              \
    case name: return __builtin_ctz(group);
        BLOCK_FORMATS(GROUP_SHIFT)
    case FP4: return 5;
    case FP4_BY_16: return 4;
    default: return __builtin_ctzll(m->group);
    }
}

INLINE scaling unpack_as(int format, const matrix *m, size_t row, float *scratch, codes *to) {
    span s = span_of(format);
    scaling scaled = scale_row(format, m, row, scratch);
    const uint8_t *start = row_of(m->weight, row);
    size_t whole = whole_spans(s, m, row), steps = step_count(m);
    uint8_t copy[LARGEST_SPAN];
    for (size_t n = 0; n * s.steps < steps; n++) {
        const uint8_t *b = start + n * s.size;
        prefetch_run(beyond(b, m->weight.stride), s.size);
        if (s.steps == 1 && n >= whole) copy_span(m, start, n * s.size, s.size, copy), b = copy;
        UNROLLED for (int i = 0; i < s.steps; i++) *to++ =
            load_codes(format, m, b, i * UNITS, row_indices(m, scratch) + n * s.steps + i);
    }
    return scaled;
}

// A whole row, for when it will be used more than once. It lies in `unpacked_floats` of scratch.
typedef struct {
    const codes *steps;
    scaling groups;
} unpacked_row;

static unpacked_row unpack_row(const matrix *m, size_t row, float *scratch) {
    codes *steps = (codes *)(scratch + 4 * group_room(m));
    switch (format_of(m)) {
#define UNPACK(name, ...)                                                                                    \
    case name: return (unpacked_row){steps, unpack_as(name, m, row, scratch, steps)};
        CODE_FORMATS(UNPACK)
    }
    __builtin_unreachable();
}
