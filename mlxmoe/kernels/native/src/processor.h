// An instruction set, threads to run it, and memory to work in. One caller at a time.
#pragma once

#include "kernels.h"
#include "pool.h"

// The buffers that are kept between calls, since fresh memory costs a page fault for every page.
typedef enum {
    THREAD_SCRATCH,
    PRODUCTS,
    TASK_ENDS,
    WHICH,
    PLACES,
    SORTED,
    INPUT_ROWS,
    OUTPUT_ROWS,
    PACKED_A,
    PACKED_B,
    PACKED_C,
    PACKED_D,
    FLOATS_A,
    TRELLIS_PRODUCTS,
    TRELLIS_INPUT_BLOCKS,
    BUFFER_COUNT
} buffer;

typedef struct {
    const instruction_set *kernels;
    pool *pool;
    bool exact; // never round activations
    void *buffers[BUFFER_COUNT];
    size_t sizes[BUFFER_COUNT];
} processor;

// At least `size` aligned bytes, whose contents are lost if it grows. NULL if memory runs out.
void *room_for(processor *cpu, buffer which, size_t size);
void free_buffers(processor *cpu);

// Calls `function` for each of `count` rows, on several threads if there are many.
typedef void row_function(const void *context, size_t row, size_t thread);
void for_each_row(processor *cpu, row_function *function, const void *context, size_t count);

// For tasks that are numbered through several jobs, each of which `ends` somewhere: the job that has this
// task, which is then renumbered within it.
size_t owner_of(const size_t *ends, size_t count, size_t *task);
