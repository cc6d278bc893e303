// The form in which every quantized weight is multiplied: weight = code * scale + bias, with an
// unsigned byte for a code.
//
// A unit is 32 weights, held in four lanes of two vectors, and a step is as many units as fill those
// vectors. Which eight weights of the unit share lane i is whatever costs its encoding least; the
// activations are laid out to match:
//
//                first             second
//   HALVES       4i + 0 1 2 3      4i + 16 17 18 19
//   RUNS         8i + 0 1 2 3      8i + 4 5 6 7        (for groups of 16)
//   ALTERNATE    8i + 0 2 4 6      8i + 1 3 5 7        (the low and the high halves of four bytes)
#pragma once

#include "vector_math.h"

enum { UNITS = LANES / 4, STEP = 32 * UNITS };
typedef enum { HALVES, RUNS, ALTERNATE } lane_order;

typedef struct {
    words first, second;
} codes;

// A number for each group of a row.
typedef struct {
    float *scales, *biases;
} scaling;

#define EVERY_BYTE(value) ((uint32_t)(value) * 0x01010101u)

#if LANES == 4
#define EACH_UNIT(X) X(0)
#elif LANES == 8
#define EACH_UNIT(X) X(0), X(1)
#else
#define EACH_UNIT(X) X(0), X(1), X(2), X(3)
#endif

// 16 bytes for each unit of a step, from an address that depends on the unit's number, `u`.
#define LOAD_UNITS(first_unit, address)                                                                      \
    ({                                                                                                       \
        const void *pieces[UNITS];                                                                           \
        UNROLLED for (int piece = 0; piece < UNITS; piece++) {                                               \
            __attribute__((unused)) int u = (first_unit) + piece;                                            \
            pieces[piece] = (address);                                                                       \
        }                                                                                                    \
        join_units(pieces);                                                                                  \
    })

INLINE words units_from(int first_unit) { return (words)lane_numbers() / 4 + (uint32_t)first_unit; }
INLINE words lane_in_unit(void) { return (words)lane_numbers() % 4; }

// Bytes of a field that has `size` of them for each unit: `which` numbers them as for `look_up`. The field is
// read in pieces of 16 bytes.
INLINE words unit_bytes(const uint8_t *field, int size, int unit, words which) {
    words start = units_from(unit) * (uint32_t)size % 16;
    return look_up(LOAD_UNITS(unit, field + u * size / 16 * 16), which + start * EVERY_BYTE(1));
}

// The same, for a byte in each lane.
INLINE words lane_bytes(const uint8_t *field, int unit) {
    return unit_bytes(field, 4, unit, 0x80808000 + lane_in_unit());
}

INLINE codes in_runs(codes halves) {
    codes runs;
    unzip(halves.first, halves.second, &runs.first, &runs.second);
    return runs;
}

INLINE codes levels(const uint8_t table[16], codes indices) {
    words repeated = LOAD_UNITS(0, table);
    return (codes){look_up(repeated, indices.first), look_up(repeated, indices.second)};
}

// Twice an E2M1 float is a whole number; these are that plus 12.
static const uint8_t E2M1_CODES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

// These two take a byte in the low bits of each lane.
INLINE floats from_e8m0(ints byte) {
    return select_where((byte & 255) == 0, splat(0x1p-127f), (floats)((byte & 255) << 23));
}

INLINE floats from_e4m3(ints byte) {
    floats normal = (floats)(((byte & 127) << 20) + (120 << 23));
    floats size = select_where((byte & 0x78) == 0, to_floats(byte & 7) * 0x1p-9f, normal);
    return (floats)((words)size | ((words)byte & 128) << 24);
}
