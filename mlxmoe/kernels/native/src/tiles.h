// What both multiplications share: a tile is TILE_ROWS weight rows times a few activation rows.
#pragma once

#include "vector_math.h"

// Activation rows kept in the processor's cache while the weights pass by.
enum { INPUT_BLOCK = 48 };
enum { PREFETCH_BYTES = 2048 };

// A short last tile repeats its last row, so that one code path serves every row.
INLINE size_t tile_row(size_t first, size_t index, size_t end) { return smaller(first + index, end - 1); }

INLINE void store_sums(const floats sums[TILE_ROWS], float *out, size_t rows) {
    typedef float four __attribute__((vector_size(16)));
    four totals;
    sum_four(sums, (float *)&totals);
    if (rows >= TILE_ROWS) memcpy(out, &totals, sizeof totals);
    else memcpy(out, &totals, rows * sizeof(float));
}

// An address that may be past the end of its array, so it is only for prefetching.
INLINE const uint8_t *beyond(const uint8_t *now, size_t ahead) {
    return (const uint8_t *)((uintptr_t)now + ahead);
}
INLINE void prefetch(const uint8_t *now, size_t ahead) { __builtin_prefetch(beyond(now, ahead)); }

// Asks for later bytes, as the processor does not look beyond the page that it is reading.
// With AVX-512, bringing them to the outer caches first measured a few percent faster.
INLINE void prefetch_run(const uint8_t *now, size_t size) {
    UNROLLED for (size_t i = 0; i < size; i += 64) {
        prefetch(now + i, LANES == 16 ? PREFETCH_BYTES / 4 : PREFETCH_BYTES);
        if (LANES == 16) __builtin_prefetch(beyond(now + i, 4 * PREFETCH_BYTES), 0, 1);
    }
}
