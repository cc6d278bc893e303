// GGUF's block formats. Each has a function for one block's scales and biases, and one for the codes
// of a step. d and m are float16; "halved" nibbles are a unit's first half in the low bits of its
// bytes and its second half in the high ones.
#pragma once

#include "codes.h"

INLINE uint16_t bits_at(const uint8_t *from) {
    uint16_t bits;
    memcpy(&bits, from, sizeof bits);
    return bits;
}

INLINE uint32_t word_at(const uint8_t *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word;
}

INLINE uint64_t long_at(const uint8_t *from) {
    uint64_t eight;
    memcpy(&eight, from, sizeof eight);
    return eight;
}

// The float16 there, in every lane.
INLINE floats half_at(const uint8_t *from) {
    typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
    halves repeated = (halves){0} + bits_at(from);
    return load_float16(&repeated);
}

INLINE codes halved(words both) { return (codes){both & EVERY_BYTE(15), both >> 4 & EVERY_BYTE(15)}; }

// 4 bytes whose bit i is the fifth bit of code i, then 16 of halved nibbles.
INLINE codes fives(const uint8_t *b, int size) {
    words bits = LOAD_UNITS(0, b + size * u), byte = lane_in_unit() / 2 * EVERY_BYTE(1);
    words bit = ((words){0} + 0x08040201) << lane_in_unit() % 2 * 4;
    codes low = halved(LOAD_UNITS(0, b + size * u + 4));
    words first = (words)((bytes)(look_up(bits, byte) & bit) == (bytes)bit);
    words second = (words)((bytes)(look_up(bits, byte + EVERY_BYTE(2)) & bit) == (bytes)bit);
    return (codes){low.first | (first & EVERY_BYTE(16)), low.second | (second & EVERY_BYTE(16))};
}

// The IQ4 formats' levels, plus 128.
static const uint8_t IQ4_CODES[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                      129, 141, 153, 166, 181, 197, 217, 241};

// The blocks of 32 weights all begin with their scales, which `small_block_scales` reads.

// d | 16 halved
INLINE codes q4_0_codes(const uint8_t *b, int unit) { return halved(LOAD_UNITS(unit, b + 18 * u + 2)); }
// d | m | 16 halved
INLINE codes q4_1_codes(const uint8_t *b, int unit) { return halved(LOAD_UNITS(unit, b + 20 * u + 4)); }
// d | 20 of fives
INLINE codes q5_0_codes(const uint8_t *b, int unit) { return fives(b + 22 * unit + 2, 22); }
// d | m | 20 of fives
INLINE codes q5_1_codes(const uint8_t *b, int unit) { return fives(b + 24 * unit + 4, 24); }
// d | 16 halved indices of levels
INLINE codes iq4_nl_codes(const uint8_t *b, int unit) { return levels(IQ4_CODES, q4_0_codes(b, unit)); }

// d | 32 signed bytes
INLINE codes q8_0_codes(const uint8_t *b, int unit) {
    return (codes){LOAD_UNITS(unit, b + 34 * u + 2) ^ EVERY_BYTE(128),
                   LOAD_UNITS(unit, b + 34 * u + 18) ^ EVERY_BYTE(128)};
}

// E8M0 scale | 16 halved E2M1 floats
INLINE codes mxfp4_codes(const uint8_t *b, int unit) {
    return levels(E2M1_CODES, halved(LOAD_UNITS(unit, b + 17 * u + 1)));
}

// 4 unsigned E4M3 scales | for each, 8 bytes of 16 halved E2M1 floats
INLINE codes nvfp4_codes(const uint8_t *b, int unit) {
    words both = LOAD_UNITS(unit, b + u / 2 * 36 + 4 + u % 2 * 16), shift = lane_in_unit() % 2 * 4;
    words first = lane_in_unit() / 2 * EVERY_BYTE(8) + 0x03020100;
    return levels(E2M1_CODES, (codes){look_up(both, first) >> shift & EVERY_BYTE(15),
                                      look_up(both, first + EVERY_BYTE(4)) >> shift & EVERY_BYTE(15)});
}

// d | 16 of one bit, from the lowest up. They become codes of 0 and 2.
INLINE codes q1_0_codes(const uint8_t *b, int unit) {
    words eight = unit_bytes(b + 2, 4, unit, lane_in_unit() * EVERY_BYTE(1));
    words low = (words){0} + 0x08040201, high = low << 4;
    return (codes){(words)((bytes)(eight & low) == (bytes)low) & EVERY_BYTE(2),
                   (words)((bytes)(eight & high) == (bytes)high) & EVERY_BYTE(2)};
}

// d | 16 of two bits, from the lowest up
INLINE codes q2_0_codes(const uint8_t *b, int unit) {
    words which = 0x80018000 + (units_from(unit) % 2 * 8 + lane_in_unit() * 2) * 0x00010001;
    words fours = look_up(LOAD_UNITS(unit, b + u / 2 * 18 + 2), which), twos = fours | fours << 4;
    return (codes){twos & EVERY_BYTE(3), twos >> 2 & EVERY_BYTE(3)};
}

// The blocks below hold 256 weights: eight units, each with a bit field in each of 32 bytes.
// It is moved from bit `from` to bit `to` of its byte. One of the two shifts is nearly always none.
INLINE words moved_field(words v, words from, uint32_t to, int bits) {
    words is_above = (words)(from > to);
    return v >> ((from - to) & is_above) << ((to - from) & ~is_above) & EVERY_BYTE(((1 << bits) - 1) << to);
}

#define FIELD(address, from, to, bits)                                                                       \
    (codes) {                                                                                                \
        moved_field(LOAD_UNITS(unit, address), from, to, bits),                                              \
            moved_field(LOAD_UNITS(unit, address + 16), from, to, bits)                                      \
    }

INLINE codes one_bit(const uint8_t *b, int unit, int to) { return FIELD(b, units_from(unit), to, 1); }
INLINE codes two_bits(const uint8_t *b, int unit, int to) {
    return FIELD(b + u / 4 * 32, units_from(unit) % 4 * 2, to, 2);
}
INLINE codes four_bits(const uint8_t *b, int unit) {
    return FIELD(b + u / 2 * 32, units_from(unit) % 2 * 4, 0, 4);
}

INLINE codes stacked(codes low, codes high) {
    return (codes){low.first | high.first, low.second | high.second};
}

// Bytes that are put together in a register. Loading 16 from an array that was written in pieces would stall.
typedef uint32_t four_words __attribute__((vector_size(16)));
typedef uint64_t two_longs __attribute__((vector_size(16)));

// to[g] = d * values[g], for signed bytes. Both must have room for whole vectors.
INLINE void scale_bytes(floats d, const void *values, int count, float *to) {
    UNROLLED for (int g = 0; g < count; g += LANES)
        store_floats(to + g, d * to_floats(load_bytes((const uint8_t *)values + g)));
}

// For groups whose weights are d * values[g] * (code - zero).
INLINE void set_centred(scaling to, floats d, const void *values, int count, int zero) {
    scale_bytes(d, values, count, to.scales);
    scale_bytes((float)-zero * d, values, count, to.biases);
}

// 16 bytes of a 4-bit scale and minimum | 64 of two bits | d | m
INLINE codes q2_k_codes(const uint8_t *b, int unit) { return in_runs(two_bits(b + 16, unit, 0)); }
INLINE void q2_k_scales(const uint8_t *b, scaling to) {
    UNROLLED for (int g = 0; g < 16; g += LANES) {
        ints both = load_bytes(b + g);
        store_floats(to.scales + g, half_at(b + 80) * to_floats(both & 15));
        store_floats(to.biases + g, -half_at(b + 82) * to_floats(both >> 4 & 15));
    }
}

// 32 of third bits | 64 of two bits | 8 of the scales' halved low bits | 4 of their top two | d
INLINE codes q3_k_codes(const uint8_t *b, int unit) {
    return in_runs(stacked(two_bits(b + 32, unit, 0), one_bit(b, unit, 2)));
}
INLINE void q3_k_scales(const uint8_t *b, scaling to) {
    uint32_t first = word_at(b + 96), second = word_at(b + 100);
    four_words low = (four_words){first, second, first, second} >> (four_words){0, 0, 4, 4} & EVERY_BYTE(15);
    four_words high = word_at(b + 104) >> (four_words){0, 2, 4, 6} & EVERY_BYTE(3);
    four_words values = ((low | high << 4) + EVERY_BYTE(96)) ^ EVERY_BYTE(128); // less 32, with no borrow
    set_centred(to, half_at(b + 108), &values, 16, 4);
}

// d | m | 12 bytes of eight 6-bit scales and minimums. The first four of each are the low bits of
// bytes 0-3 and 4-7; the rest are the nibbles of bytes 8-11 under those bytes' top two bits.
INLINE void pick_k_scales(const uint8_t *b, words g, floats *scale, floats *bias) {
    words all = LOAD_UNITS(0, b), is_late = (words)(g > 3);
    words mask = 63 >> (is_late & 2), nothing = 0x80800000 | (~is_late & 0x8000);
    // In each lane, the byte with the low bits, and then any with the top two.
    words scales = look_up(all, nothing | g << 8 | (4 + g + (is_late & 4)));
    words minimums = look_up(all, nothing | (4 + g) << 8 | (8 + g));
    scales = (scales & mask) | (scales >> 10 & 48);
    minimums = (minimums >> (is_late & 4) & mask) | (minimums >> 10 & 48);
    *scale = half_at(b) * to_floats((ints)scales);
    *bias = -half_at(b + 2) * to_floats((ints)minimums);
}

INLINE void k_scales(const uint8_t *b, scaling to) {
    UNROLLED for (int first = 0; first < 8; first += LANES) {
        floats scale, bias;
        pick_k_scales(b, (words)(lane_numbers() + first) % 8, &scale, &bias);
        store_floats(to.scales + first, scale), store_floats(to.biases + first, bias);
    }
}

// 16 of scales | 128 of four bits
INLINE codes q4_k_codes(const uint8_t *b, int unit) { return four_bits(b + 16, unit); }

// 16 of scales | 32 of fifth bits | 128 of four bits
INLINE codes q5_k_codes(const uint8_t *b, int unit) {
    return stacked(four_bits(b + 48, unit), one_bit(b + 16, unit, 4));
}

// 128 of nibbles, halved in stretches of 128 weights | 64 of top two bits | 16 signed scales | d
INLINE codes q6_k_codes(const uint8_t *b, int unit) {
    codes low = FIELD(b + u / 4 * 64 + u % 2 * 32, units_from(unit) / 2 % 2 * 4, 0, 4);
    return in_runs(stacked(low, two_bits(b + 128, unit, 4)));
}
INLINE void q6_k_scales(const uint8_t *b, scaling to) { set_centred(to, half_at(b + 208), b + 192, 16, 32); }

// d | 2 of the scales' top two bits | 4 of their low four, in pairs | eight times 16 halved indices
INLINE codes iq4_xs_codes(const uint8_t *b, int unit) {
    return levels(IQ4_CODES, halved(LOAD_UNITS(unit, b + 8 + 16 * u)));
}
INLINE void iq4_xs_scales(const uint8_t *b, scaling to) {
    UNROLLED for (int first = 0; first < 8; first += LANES) {
        words g = (words)(lane_numbers() + first) % 8;
        words six = (word_at(b + 4) >> 4 * g & 15) | (word_at(b) >> (16 + 2 * g) & 3) << 4;
        floats scales = half_at(b) * to_floats((ints)six - 32);
        store_floats(to.scales + first, scales);
        store_floats(to.biases + first, -128 * scales);
    }
}

// 64 of two bits | d
INLINE codes tq2_0_codes(const uint8_t *b, int unit) { return two_bits(b, unit, 0); }

// A byte is a fraction of 256 in base 3. Multiplying it by 3^k brings digit k to the front.
INLINE words ternary_digits(words fractions, words powers) {
    shorts by = (shorts)(powers * 0x00010001);
    shorts even = (shorts)fractions * by & 255, odd = ((shorts)fractions >> 8) * by & 255;
    return (words)(even * 3 >> 8 | (odd * 3 & 0x300));
}

// 32 bytes whose five digits are five units | 16 whose five are half a unit each | 4 with four digits | d
INLINE words tq1_0_half(const uint8_t *b, int unit, int half) {
    static const uint8_t POWERS[16] = {1, 3, 9, 27, 81};
    words number = 2 * units_from(unit) + (uint32_t)half, lane = lane_in_unit();
    words is_early = (words)(number < 10), is_last = (words)(number == 15);
    words digit = (number / 2 & is_early) | (lane & is_last) | ((number - 10) & ~is_early & ~is_last);
    words powers = {0};
    UNROLLED for (int i = 0; i < LANES; i++) powers[i] = POWERS[digit[i]];
    words fractions = LOAD_UNITS(unit, b + (u < 5 ? 16 * half : 2 * u + half < 15 ? 32 : 36));
    if (half && unit + UNITS == 8) // the last four bytes serve all four lanes
        fractions = look_up(fractions, (lane | (is_last & 3)) * EVERY_BYTE(4) + 0x03020100);
    return ternary_digits(fractions, powers);
}
INLINE codes tq1_0_codes(const uint8_t *b, int unit) {
    return (codes){tq1_0_half(b, unit, 0), tq1_0_half(b, unit, 1)};
}
