// Scattered rows of a PLAIN matrix, a tile at a time. The processor cannot guess which rows come next,
// so each is asked for while the one before it is read.
#pragma once

#include "tiles.h"

typedef struct {
    const uint8_t *now[TILE_ROWS], *next[TILE_ROWS];
} scattered_tile;

INLINE scattered_tile scattered(const matrix *m, const int32_t *rows, size_t first, size_t count) {
    scattered_tile tile;
    for (size_t r = 0; r < TILE_ROWS; r++) {
        tile.now[r] = row_of(m->weight, rows[tile_row(first, r, count)]);
        tile.next[r] = row_of(m->weight, rows[tile_row(first + TILE_ROWS, r, count)]);
    }
    return tile;
}

INLINE floats load_scattered(const scattered_tile *tile, int r, float_type type, size_t at, size_t width) {
    if (at * float_size(type) % 64 == 0) prefetch(tile->next[r], at * float_size(type));
    return load_some(tile->now[r], type, at, width);
}

INLINE void dot_typed_rows(const matrix *m, float_type type, const int32_t *rows, size_t count,
                           const float *x, float *out) {
    for (size_t first = 0; first < count; first += TILE_ROWS) {
        scattered_tile tile = scattered(m, rows, first, count);
        floats sums[TILE_ROWS] = {0};
        for (size_t at = 0; at < m->columns; at += LANES) {
            floats input = load_some(x, FLOAT32, at, m->columns - at);
            UNROLLED for (int r = 0; r < TILE_ROWS; r++) sums[r] =
                multiply_add(load_scattered(&tile, r, type, at, m->columns - at), input, sums[r]);
        }
        store_sums(sums, out + first, count - first);
    }
}

static void dot_rows(const matrix *m, const int32_t *rows, size_t count, const float *x, float *out) {
    if (m->type == FLOAT32) dot_typed_rows(m, FLOAT32, rows, count, x, out);
    if (m->type == FLOAT16) dot_typed_rows(m, FLOAT16, rows, count, x, out);
    if (m->type == BFLOAT16) dot_typed_rows(m, BFLOAT16, rows, count, x, out);
}

INLINE void add_typed_rows(const matrix *m, float_type type, const int32_t *rows, size_t count,
                           const float *scales, float *y) {
    for (size_t first = 0; first < count; first += TILE_ROWS) {
        scattered_tile tile = scattered(m, rows, first, count);
        floats factors[TILE_ROWS];
        for (size_t r = 0; r < TILE_ROWS; r++) factors[r] = splat(first + r < count ? scales[first + r] : 0);
        for (size_t at = 0; at < m->columns; at += LANES) {
            floats sum = load_some(y, FLOAT32, at, m->columns - at);
            UNROLLED for (int r = 0; r < TILE_ROWS; r++) sum =
                multiply_add(load_scattered(&tile, r, type, at, m->columns - at), factors[r], sum);
            store_some(y + at, sum, m->columns - at);
        }
    }
}

static void add_rows(const matrix *m, const int32_t *rows, size_t count, const float *scales, float *y) {
    if (m->type == FLOAT32) add_typed_rows(m, FLOAT32, rows, count, scales, y);
    if (m->type == FLOAT16) add_typed_rows(m, FLOAT16, rows, count, scales, y);
    if (m->type == BFLOAT16) add_typed_rows(m, BFLOAT16, rows, count, scales, y);
}
