// GGUF's IQ1, IQ2 and IQ3 formats, whose blocks of 256 weights hold indices into a grid (see kernels.h).
//
// A point of the grid is eight weights, or four in the IQ3 formats. Their signs are stored apart.
#pragma once

#include "blocks.h"

// The code of a weight of zero. Sizes below 32 take the smaller, which is quicker on some processors.
enum { LARGE_ZERO = 64, SMALL_ZERO = 32, IQ1_ZERO = 9 };

// The index of a step's point number `p`. Three formats have theirs whole in the block. The others store them
// in pieces, which are put together beforehand: a vector for each step, with an index in each lane or half
// lane.
INLINE size_t index_at(encoding kind, const uint8_t *indices, int p) {
    switch (kind) {
    case IQ2_XXS: return indices[p / 4 * 8 + p % 4];
    case IQ2_XS: return bits_at(indices + 2 * p) & 511;
    case IQ3_XXS: return indices[p];
    case IQ3_S: return bits_at(indices + 2 * p);
    default: return word_at(indices + 4 * p);
    }
}

// One half of each unit's points. Gathering instructions are slower than these loads.
INLINE words half_of_points(encoding kind, const uint8_t *grid, const uint8_t *indices, int half) {
    typedef uint64_t longs __attribute__((vector_size(VECTOR_BYTES)));
#define SHORT_POINT(u, i) word_at(grid + 4 * index_at(kind, indices, 8 * u + 4 * half + i))
#define LONG_POINT(u, i) long_at(grid + 8 * index_at(kind, indices, 4 * u + 2 * half + i))
#define SHORT_POINTS(u) SHORT_POINT(u, 0), SHORT_POINT(u, 1), SHORT_POINT(u, 2), SHORT_POINT(u, 3)
#define LONG_POINTS(u) LONG_POINT(u, 0), LONG_POINT(u, 1)
    if (kind == IQ3_XXS || kind == IQ3_S) return (words){EACH_UNIT(SHORT_POINTS)};
    return (words)(longs){EACH_UNIT(LONG_POINTS)};
}

INLINE codes points_at(encoding kind, const uint8_t *grid, const void *indices) {
    return (codes){half_of_points(kind, grid, indices, 0), half_of_points(kind, grid, indices, 1)};
}

// `which` says where in a unit of `signs` the byte for its first eight weights is. The others are `apart`.
INLINE words signed_half(words sizes, words signs, words which, int apart, int half, uint8_t zero) {
    words byte = which + (lane_in_unit() / 2 + 2 * half) * (uint32_t)apart;
    words bit = ((words){0} + 0x08040201) << lane_in_unit() % 2 * 4;
    return (words)((bytes)negate_where(sizes, look_up(signs, byte * EVERY_BYTE(1)) & bit) + zero);
}

// From a field with a bit for each weight.
INLINE codes with_signs(codes sizes, const uint8_t *field, int unit, uint8_t zero) {
    words signs = LOAD_UNITS(unit, field + u / 4 * 16), which = units_from(unit) % 4 * 4;
    return (codes){signed_half(sizes.first, signs, which, 1, 0, zero),
                   signed_half(sizes.second, signs, which, 1, 1, zero)};
}

// From the low seven bits of each lane. The eighth is made such that an even number of weights are negative.
INLINE codes with_even_signs(codes sizes, words seven) {
    static const uint8_t is_odd[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
    words signs = seven ^ look_up(LOAD_UNITS(0, is_odd), (seven ^ seven >> 4) & 15);
    return (codes){signed_half(sizes.first, signs, (words){0}, 4, 0, LARGE_ZERO),
                   signed_half(sizes.second, signs, (words){0}, 4, 1, LARGE_ZERO)};
}

// From a unit's word of four times seven signs, under its 4-bit scale.
INLINE codes with_word_of_signs(codes sizes, words word) {
    return with_even_signs(sizes, word >> 7 * lane_in_unit());
}

// For groups `first` onwards, whose weights are d * (2 * step + 1) * (code - zero).
INLINE void set_odd_scales(scaling to, int first, floats d, words steps, int zero) {
    floats scales = d * to_floats((ints)(2 * steps + 1));
    store_floats(to.scales + first, scales);
    store_floats(to.biases + first, (float)-zero * scales);
}

// The same for `count` steps, which are the last nibbles before `end`.
INLINE void nibble_scales(const uint8_t *end, int count, floats d, int zero, scaling to) {
    UNROLLED for (int first = 0; first < count; first += LANES) {
        words g = (words)(lane_numbers() + first) % (uint32_t)count;
        words pair = look_up(LOAD_UNITS(0, end - 16), 0x80808010 - count / 2 + g / 2);
        set_odd_scales(to, first, d, pair >> g % 2 * 4 & 15, zero);
    }
}

// The same for eight steps, each on top of the last word of `size` bytes.
INLINE void word_scales(const uint8_t *from, int size, floats d, scaling to) {
    UNROLLED for (int first = 0; first < 8; first += LANES, from += LANES * size) {
        words last = 8 * size < VECTOR_BYTES ? load_first(from, 8 * size) : load_words(from);
        if (size == 8) {
            ints odd = (2 * lane_numbers() + 1) % LANES;
            words more = LANES > 8 ? last : load_words(from + VECTOR_BYTES);
            last = (words)select_where(lane_numbers() < LANES / 2, (floats)pick_lanes(last, odd),
                                       (floats)pick_lanes(more, odd));
        }
        set_odd_scales(to, first, d, last >> 28, LARGE_ZERO);
    }
}

// d | for each unit: 4 indices, and a word of signs and scale
INLINE codes iq2_xxs_codes(const uint8_t *b, int unit, const uint8_t *grid) {
    codes sizes = points_at(IQ2_XXS, grid, b + 2 + 8 * unit);
    return with_word_of_signs(sizes, unit_bytes(b + 2, 8, unit, (words){0} + 0x07060504));
}
INLINE void iq2_xxs_scales(const uint8_t *b, scaling to) { word_scales(b + 2, 8, half_at(b) / 8, to); }

// d | 32 times 16 bits: an index of nine under seven signs | 8 of 4-bit scales
INLINE codes iq2_xs_codes(const uint8_t *b, int unit, const uint8_t *grid) {
    codes sizes = points_at(IQ2_XS, grid, b + 2 + 8 * unit);
    words seven = unit_bytes(b + 2, 8, unit, 0x80808001 + 2 * lane_in_unit()) >> 1;
    return in_runs(with_even_signs(sizes, seven));
}
INLINE void iq2_xs_scales(const uint8_t *b, scaling to) {
    nibble_scales(b + 74, 16, half_at(b) / 8, LARGE_ZERO, to);
}

// d | 32 indices | 32 of signs | 8 of the indices' top two bits | 8 of 4-bit scales
INLINE words iq2_s_indices(const uint8_t *b, int unit) {
    words top = unit_bytes(b + 66, 1, unit, (words){0} + 0x80800080) >> 2 * lane_in_unit();
    return lane_bytes(b + 2, unit) | (top & 0x300);
}
INLINE codes iq2_s_codes(const uint8_t *b, int unit, const uint8_t *grid, const words *indices) {
    return in_runs(with_signs(points_at(IQ2_S, grid, indices), b + 34, unit, LARGE_ZERO));
}
INLINE void iq2_s_scales(const uint8_t *b, scaling to) {
    nibble_scales(b + 82, 16, half_at(b) / 8, LARGE_ZERO, to);
}

// d | 64 indices | for each unit, a word of signs and scale
INLINE codes iq3_xxs_codes(const uint8_t *b, int unit, const uint8_t *grid) {
    codes sizes = points_at(IQ3_XXS, grid, b + 2 + 8 * unit);
    return with_word_of_signs(sizes, unit_bytes(b + 66, 4, unit, (words){0} + 0x03020100));
}
INLINE void iq3_xxs_scales(const uint8_t *b, scaling to) { word_scales(b + 66, 4, half_at(b) / 4, to); }

// d | 64 indices | 8 of their ninth bits | 32 of signs | 4 of 4-bit scales
INLINE words iq3_s_indices(const uint8_t *b, int unit) {
    words low = unit_bytes(b + 2, 8, unit, 0x80018000 + lane_in_unit() * 0x00020002);
    words top = unit_bytes(b + 66, 1, unit, (words){0} + 0x80800080) >> 2 * lane_in_unit();
    return low | ((top | top << 15) & 0x01000100);
}
INLINE codes iq3_s_codes(const uint8_t *b, int unit, const uint8_t *grid, const words *indices) {
    return with_signs(points_at(IQ3_S, grid, indices), b + 74, unit, SMALL_ZERO);
}
INLINE void iq3_s_scales(const uint8_t *b, scaling to) {
    nibble_scales(b + 110, 8, half_at(b), SMALL_ZERO, to);
}

// The IQ1 formats' weights are -1, 0 or 1, and a point's are all shifted up or down by an eighth. Codes count
// eighths, and the grid has them as if shifted down.
INLINE codes shifted(codes points, words is_down) {
    words shift = ((is_down & 1) - 1) & EVERY_BYTE(2);
    return (codes){points.first | shift, points.second | shift};
}

// d | 32 indices | for each unit, 16 bits: the top three of four indices, a 3-bit scale, and the sign
INLINE words iq1_s_rest(const uint8_t *b, int unit) {
    return unit_bytes(b + 34, 2, unit, (words){0} + 0x80800100);
}
INLINE words iq1_s_indices(const uint8_t *b, int unit) {
    return lane_bytes(b + 2, unit) | (iq1_s_rest(b, unit) >> 3 * lane_in_unit() & 7) << 8;
}
INLINE codes iq1_s_codes(const uint8_t *b, int unit, const uint8_t *grid, const words *indices) {
    return shifted(points_at(IQ1_S, grid, indices), iq1_s_rest(b, unit) >> 15);
}
INLINE void iq1_s_scales(const uint8_t *b, scaling to) {
    UNROLLED for (int first = 0; first < 8; first += LANES) {
        words g = (words)(lane_numbers() + first) % 8;
        words steps = look_up(LOAD_UNITS(0, b + 34), 0x80808001 + 2 * g) >> 4 & 7;
        set_odd_scales(to, first, half_at(b) / 8, steps, IQ1_ZERO);
    }
}

// 32 indices | a nibble for each: its top three bits, and the sign | 4 times 16 bits: four 3-bit scales
// under a nibble of d
INLINE words iq1_m_rest(const uint8_t *b, int unit) {
    return unit_bytes(b + 32, 2, unit, (words){0} + 0x80800100) >> 4 * lane_in_unit();
}
INLINE words iq1_m_indices(const uint8_t *b, int unit) {
    return lane_bytes(b, unit) | (iq1_m_rest(b, unit) & 7) << 8;
}
INLINE codes iq1_m_codes(const uint8_t *b, int unit, const uint8_t *grid, const words *indices) {
    return shifted(in_runs(points_at(IQ1_M, grid, indices)), iq1_m_rest(b, unit) >> 3);
}
INLINE void iq1_m_scales(const uint8_t *b, scaling to) {
    uint16_t d = b[49] >> 4 | (b[51] & 0xf0) | b[53] >> 4 << 8 | b[55] >> 4 << 12;
    UNROLLED for (int first = 0; first < 16; first += LANES) {
        words g = (words)(lane_numbers() + first);
        words steps = look_up(LOAD_UNITS(0, b + 40), 0x80800908 + g / 4 * 0x0202) >> g % 4 * 3 & 7;
        set_odd_scales(to, first, half_at((const uint8_t *)&d) / 8, steps, IQ1_ZERO);
    }
}
