#include "processor.h"

#include <stdlib.h>

enum { ROWS_PER_TASK = 4 };

void *room_for(processor *cpu, buffer which, size_t size) {
    if (size > cpu->sizes[which] || !cpu->buffers[which]) {
        free(cpu->buffers[which]);
        if (posix_memalign(&cpu->buffers[which], 64, size + 1) != 0) cpu->buffers[which] = NULL;
        cpu->sizes[which] = size;
    }
    return cpu->buffers[which];
}

void free_buffers(processor *cpu) {
    for (size_t i = 0; i < BUFFER_COUNT; i++) free(cpu->buffers[i]), cpu->buffers[i] = NULL;
}

typedef struct {
    row_function *function;
    const void *context;
    size_t count;
} row_job;

static void row_task(void *context, size_t task, size_t thread) {
    const row_job *job = context;
    for (size_t row = task * ROWS_PER_TASK; row < smaller((task + 1) * ROWS_PER_TASK, job->count); row++)
        job->function(job->context, row, thread);
}

void for_each_row(processor *cpu, row_function *function, const void *context, size_t count) {
    row_job job = {function, context, count};
    pool_run(cpu->pool, row_task, &job, (count + ROWS_PER_TASK - 1) / ROWS_PER_TASK);
}

size_t owner_of(const size_t *ends, size_t count, size_t *task) {
    size_t low = 0, high = count - 1;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (ends[middle] > *task) high = middle;
        else low = middle + 1;
    }
    *task -= low ? ends[low - 1] : 0;
    return low;
}
