// Turns a row of any encoding into floats.
#pragma once

#include "encodings.h"

// Undoes RUNS or ALTERNATE for one half of each unit.
INLINE words half_in_order(codes c, lane_order order, int half) {
    words lane = lane_in_unit(), start = (lane / 2 + 2 * half) * 4, is_late = lane % 2;
    words index = order == RUNS ? start * EVERY_BYTE(1) + 0x03020100
                                : (start + 2 * is_late) * EVERY_BYTE(1) + 0x01010000;
    words from_second = order == RUNS ? -is_late : (words){0} + 0xff00ff00;
    return (look_up(c.first, index) & ~from_second) | (look_up(c.second, index) & from_second);
}

static void decode_codes(const matrix *m, unpacked_row row, float *out) {
    lane_order order = span_of(format_of(m)).order;
    int shift = __builtin_ctzll(m->group);
    for (size_t step = 0; step < step_count(m); step++) {
        codes c = row.steps[step];
        if (order != HALVES) c = (codes){half_in_order(c, order, 0), half_in_order(c, order, 1)};
        for (size_t i = 0, at = step * STEP; i < STEP && at < m->columns; i += LANES, at += LANES) {
            const uint8_t *half = (const uint8_t *)(i / 16 % 2 ? &c.second : &c.first);
            floats code = to_floats(load_bytes(half + i / 32 * 16 + i % 16) & 255);
            store_floats(out + at, code * row.groups.scales[at >> shift] + row.groups.biases[at >> shift]);
        }
    }
}

// `out` may be the start of `scratch`.
static void decode_row(const matrix *m, size_t row, float *out, void *scratch) {
    const uint8_t *weight = row_of(m->weight, row);
    if (m->encoding == PLAIN) {
        for (size_t i = 0; i < m->columns; i += LANES)
            store_some(out + i, load_some(weight, m->type, i, m->columns - i), m->columns - i);
    } else if (m->encoding == MXFP8) {
        for (size_t group = 0; group < m->columns; group += 32) {
            floats scale = from_e8m0((ints){0} + row_of(m->scales, row)[group / 32]);
            prefetch(weight + group, PREFETCH_BYTES);
            UNROLLED for (size_t i = group; i < group + 32; i += LANES)
                store_floats(out + i, from_e4m3(load_bytes(weight + i)) * scale);
        }
    } else {
        decode_codes(m, unpack_row(m, row, (float *)scratch + row_room(m)), out);
    }
}
