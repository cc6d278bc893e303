// Threads that live as long as a model, and share out numbered tasks.
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct pool pool;

// `thread` is below the pool's size, and no two running tasks have the same one.
typedef void task_function(void *context, size_t task, size_t thread);

// The calling thread counts as one of `threads`. Returns NULL if they cannot be started.
pool *pool_start(size_t threads);
void pool_stop(pool *p);
size_t pool_size(const pool *p);
void pool_poll_briefly(pool *p, bool briefly);

// Returns when all tasks are done. One caller at a time.
void pool_run(pool *p, task_function *function, void *context, size_t tasks);
