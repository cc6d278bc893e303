// The small operations on one token's activations, between the steps that need several tokens or threads.
// Everything is float32, indices and truth values too. native/operations.py writes these as rows of int32.
#pragma once

#include <stddef.h>
#include <stdint.h>

// clang-format off
#define ELEMENTWISE(X)                                                                                       \
    X(COPY) X(NEGATIVE) X(ABS) X(SQUARE) X(SQRT) X(RSQRT) X(EXP) X(SIGMOID) X(TANH)                          \
    X(ADD) X(SUBTRACT) X(MULTIPLY) X(DIVIDE) X(MAXIMUM) X(MINIMUM) X(LESS) X(LESS_EQUAL) X(EQUAL) X(SELECT)  \
    X(LOG) X(LOG1P) X(EXPM1) X(ERF) X(SIN) X(COS) X(FLOOR) X(TRUNCATE) X(POWER)
// clang-format on

// The others have one more axis, of `reach` elements that are `stride` apart:
//
//   SUM, MAX   out = a, reduced along it
//   ARGSORT    out along it = the stable order of a along it; `stride` is 1
//   TAKE       out = a at index b of it
//   PUT        out at index b of it = a
#define OPERATION_NAME(name) DO_##name,
enum { ELEMENTWISE(OPERATION_NAME) DO_SUM, DO_MAX, DO_ARGSORT, DO_TAKE, DO_PUT, OPERATION_KINDS };

enum { CONSTANTS, SCRATCH, ROWS, SPACES };
enum { AXES = 4 };

// `width` floats in a space. In ROWS each token has that many, so the place begins at `start` times the
// number of tokens. Every space goes on for MAX_LANES floats after its last place.
typedef struct {
    int32_t start, width;
} place;

typedef struct {
    int32_t space;
    place place;
    int32_t offset, strides[AXES];
} operand;

typedef struct {
    int32_t kind, input_count, sizes[AXES], reach, stride;
    operand out, inputs[3];
} operation;

typedef struct {
    float *spaces[SPACES];
    size_t rows, row;
} row_memory;
