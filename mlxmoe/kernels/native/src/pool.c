#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

// A decoding model calls every few hundred microseconds, and waking a sleeper takes nearly as
// long. So an idle worker polls for this long, giving way to any other thread, before it sleeps.
// While experts are being read it polls only briefly, as the reads need a core.
enum { POLL_NANOSECONDS = 1000000, BRIEF_POLL_NANOSECONDS = 40000 };

// Each thread has a run of tasks, so that it reads memory in order, and helps the others afterwards.
typedef struct {
    _Alignas(128) atomic_size_t unclaimed;
    size_t end;
} share;

struct pool {
    size_t size;
    pthread_t *workers;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    atomic_size_t numbered, sleepers;
    atomic_bool stopping, polls_briefly;

    // The job. It stays put while any task is unfinished, so whoever claims one may read it.
    task_function *function;
    void *context;
    share *shares;
    size_t share_count;
    atomic_size_t unfinished, jobs;
};

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

// Tells the processor that this is a wait, so that it favours a thread that shares the core.
static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void run_tasks(pool *p, size_t thread) {
    size_t done = 0;
    for (size_t i = 0; i < p->share_count; i++) {
        share *s = &p->shares[(thread + i) % p->share_count];
        for (size_t left = s->unclaimed; left > 0; left = s->unclaimed) {
            if (!atomic_compare_exchange_weak(&s->unclaimed, &left, left - 1)) continue;
            p->function(p->context, s->end - left, thread);
            done++;
        }
    }
    if (done) p->unfinished -= done;
}

static bool has_news(pool *p, size_t seen) { return p->jobs != seen || p->stopping; }

static void wait_for_news(pool *p, size_t seen) {
    long long end = now() + (p->polls_briefly ? BRIEF_POLL_NANOSECONDS : POLL_NANOSECONDS);
    for (; now() < end; sched_yield())
        for (int i = 0; i < 64; i++, relax())
            if (has_news(p, seen)) return;
    pthread_mutex_lock(&p->lock);
    p->sleepers++;
    if (!has_news(p, seen)) pthread_cond_wait(&p->wake, &p->lock);
    p->sleepers--;
    pthread_mutex_unlock(&p->lock);
}

static void wake_sleepers(pool *p) {
    if (p->sleepers == 0) return;
    pthread_mutex_lock(&p->lock);
    pthread_cond_broadcast(&p->wake);
    pthread_mutex_unlock(&p->lock);
}

static void *work(void *argument) {
    pool *p = argument;
    size_t thread = ++p->numbered;
    while (!p->stopping) {
        size_t seen = p->jobs;
        run_tasks(p, thread);
        wait_for_news(p, seen);
    }
    return NULL;
}

pool *pool_start(size_t threads) {
    pool *p = calloc(1, sizeof *p);
    if (!p) return NULL;
    pthread_mutex_init(&p->lock, NULL);
    pthread_cond_init(&p->wake, NULL);
    p->workers = calloc(threads, sizeof *p->workers);
    p->shares = aligned_alloc(sizeof(share), threads * sizeof(share));
    if (!p->workers || !p->shares) {
        pool_stop(p);
        return NULL;
    }
    for (; p->share_count < threads; p->share_count++) atomic_init(&p->shares[p->share_count].unclaimed, 0);
    for (p->size = 1; p->size < threads; p->size++) {
        if (pthread_create(&p->workers[p->size], NULL, work, p) != 0) {
            pool_stop(p);
            return NULL;
        }
    }
    return p;
}

void pool_stop(pool *p) {
    p->stopping = true;
    wake_sleepers(p);
    for (size_t i = 1; i < p->size; i++) pthread_join(p->workers[i], NULL);
    pthread_cond_destroy(&p->wake);
    pthread_mutex_destroy(&p->lock);
    free(p->workers);
    free(p->shares);
    free(p);
}

size_t pool_size(const pool *p) { return p->size; }

void pool_poll_briefly(pool *p, bool briefly) { p->polls_briefly = briefly; }

void pool_run(pool *p, task_function *function, void *context, size_t tasks) {
    if (tasks <= 1) {
        if (tasks) function(context, 0, 0);
        return;
    }
    p->function = function;
    p->context = context;
    p->unfinished = tasks;
    for (size_t i = 0; i < p->size; i++) {
        p->shares[i].end = tasks * (i + 1) / p->size;
        p->shares[i].unclaimed = p->shares[i].end - tasks * i / p->size;
    }
    p->jobs++;
    wake_sleepers(p);
    run_tasks(p, 0);
    for (unsigned spins = 0; p->unfinished > 0; spins++, relax())
        if (spins > 2000) sched_yield(); // a worker has lost its core; offer this one
}
