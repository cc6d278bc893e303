// Runs a kernel's threads on one core, as fibres that each go on until they have to wait for others.
//
// The order is unkind on purpose, so that a missing barrier shows: one SIMD group reaches the threadgroup's
// barrier before the next starts, odd threadgroups run backwards, and threadgroup memory starts as NaN.
// Every load and store outside a thread's own memory is checked first, for its bounds and its alignment.
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include "metal_shim.h"

namespace shim {
namespace {
enum { MOST_THREADS = 1024, MOST_MEMORY = 32 << 10, STACK_BYTES = 64 << 10 };
enum State { READY, AT_SIMDGROUP, AT_THREADGROUP, FINISHED };

struct Fibre {
    Thread attributes;
    State state;
    int line; // at which it waits
    bool has_started;
    jmp_buf place;
};

struct Buffer {
    uintptr_t start, size;
    uint *last_readers; // the last SIMD group to load each byte, from 1; null unless loads are counted
    ulong fetched;      // bytes, each counted once for a SIMD group whose lanes load it
};

Fibre fibres[MOST_THREADS], *current;
char stacks[MOST_THREADS][STACK_BYTES];
jmp_buf scheduler;
Exchange offered, exchanged; // two, as a lane offers its next value before the others have read the last
const Kernel *kernel;
enum { MOST_BUFFERS = 31 };
uintptr_t addresses[MOST_BUFFERS];
Buffer *buffers, *buffers_end;
uint first_simdgroup; // of this threadgroup, counted through the dispatch
const char *fault;

// swapcontext would make a system call at every switch.
void pause(State state, int line) {
    current->state = state, current->line = line;
    if (!_setjmp(current->place)) _longjmp(scheduler, 1);
}

void run_kernels() {
    for (;;) kernel->run(addresses, current->attributes), pause(FINISHED, 0);
}

void resume(Fibre *fibre) {
    current = fibre;
    if (_setjmp(scheduler)) return;
    if (fibre->has_started) _longjmp(fibre->place, 1);
    fibre->has_started = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[fibre - fibres], context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, run_kernels, 0);
    setcontext(&context);
}

enum Release { NONE_WAITED, RELEASED, DIVERGED };

Release release(Fibre *group, uint size, State state) {
    const Fibre *first = nullptr;
    for (Fibre *fibre = group; fibre < group + size; fibre++) {
        if (fibre->state != state) continue;
        if (!first) first = fibre;
        if (fibre->line != first->line) return DIVERGED;
        fibre->state = READY;
    }
    return first ? RELEASED : NONE_WAITED;
}

// Until every lane has finished or is at the threadgroup's barrier. False if they diverged.
bool run_simdgroup(Fibre *lanes, uint size, bool backwards) {
    Release outcome;
    do {
        memset(offered.values, 0xff, sizeof offered.values), offered.present = 0;
        for (uint i = 0; i < size; i++) {
            Fibre *lane = lanes + (backwards ? size - 1 - i : i);
            if (lane->state == READY) resume(lane);
        }
        exchanged = offered;
    } while ((outcome = release(lanes, size, AT_SIMDGROUP)) == RELEASED);
    return outcome != DIVERGED;
}

bool run_threadgroup(uint size, bool backwards) {
    uint simdgroups = (size + LANES - 1) / LANES;
    Release outcome;
    do {
        for (uint i = 0; i < simdgroups; i++) {
            uint first = (backwards ? simdgroups - 1 - i : i) * LANES;
            if (!run_simdgroup(fibres + first, min<uint>(size - first, LANES), backwards)) return false;
        }
    } while ((outcome = release(fibres, size, AT_THREADGROUP)) == RELEASED);
    return outcome != DIVERGED;
}

bool lies_in(uintptr_t address, size_t size, uintptr_t start, uintptr_t end) {
    return address >= start && address <= end && size <= end - address;
}

bool is_mapped(uintptr_t address, size_t size, int space) {
    if (space == 3) return lies_in(address, size, uintptr_t(kernel->memory), uintptr_t(kernel->memory_end));
    for (Buffer *buffer = buffers; buffer < buffers_end; buffer++) {
        if (!lies_in(address, size, buffer->start, buffer->start + buffer->size)) continue;
        uint reader = first_simdgroup + current->attributes.simdgroup_index_in_threadgroup;
        for (size_t at = address - buffer->start; buffer->last_readers && size--; at++)
            buffer->fetched += buffer->last_readers[at] != reader, buffer->last_readers[at] = reader;
        return true;
    }
    return space == 2 && lies_in(address, size, uintptr_t(kernel->image), uintptr_t(kernel->image_end));
}

uint volume(uint3 box) { return box.x * box.y * box.z; }
uint3 position(uint i, uint3 box) { return {i % box.x, i / box.x % box.y, i / box.x / box.y}; }
} // namespace

const Thread &self() { return current->attributes; }

void wait_for_threadgroup(int line) { pause(AT_THREADGROUP, line); }

const Exchange &wait_for_simdgroup(const void *value, size_t size, int line) {
    uint lane = self().thread_index_in_simdgroup;
    memcpy(offered.values[lane], value, size), offered.present |= 1u << lane;
    pause(AT_SIMDGROUP, line);
    return exchanged;
}

// A thread that is at fault goes no further.
extern "C" void shim_access(uintptr_t address, size_t size, size_t alignment, int space) {
    if (!is_mapped(address, size, space)) fault = "a load or store is out of bounds";
    else if (address & (alignment - 1)) fault = "a load or store is misaligned";
    else return;
    pause(FINISHED, 0);
}

// Returns what went wrong, or null. The grid is in threads, and the threadgroups at its edges are cut short.
extern "C" const char *dispatch(const Kernel *chosen, Buffer *given, uint count, const uint sizes[6]) {
    kernel = chosen, buffers = given, buffers_end = given + count, fault = nullptr;
    for (uint i = 0; i < count; i++) addresses[i] = given[i].start;
    uint3 grid = {sizes[0], sizes[1], sizes[2]}, whole = {sizes[3], sizes[4], sizes[5]};
    uint3 groups = (grid + whole - 1) / whole;
    size_t memory = kernel->memory_end - kernel->memory;
    if (volume(whole) > MOST_THREADS) return "a threadgroup has more than 1024 threads";
    if (memory > MOST_MEMORY) return "a threadgroup has more than 32 KiB of memory";

    for (uint index = 0; index < volume(groups); index++) {
        uint3 group = position(index, groups), box = min(whole, grid - group * whole);
        for (uint i = 0; i < volume(box); i++) {
            fibres[i].state = READY;
            fibres[i].attributes = {
                .thread_position_in_grid = group * whole + position(i, box),
                .thread_position_in_threadgroup = position(i, box),
                .threadgroup_position_in_grid = group,
                .threads_per_grid = grid,
                .threads_per_threadgroup = box,
                .threadgroups_per_grid = groups,
                .thread_index_in_threadgroup = i,
                .thread_index_in_simdgroup = i % LANES,
                .simdgroup_index_in_threadgroup = i / LANES,
                .simdgroups_per_threadgroup = (volume(box) + LANES - 1) / LANES,
                .threads_per_simdgroup = LANES,
            };
        }
        if (memory) memset(kernel->memory, 0xff, memory);
        first_simdgroup = 1 + index * (MOST_THREADS / LANES);
        if (!run_threadgroup(volume(box), index % 2) || fault) {
            for (Fibre &fibre : fibres) fibre.has_started = false; // they are in the middle of this kernel
            return fault ? fault : "threads diverged, and wait at different barriers or SIMD operations";
        }
    }
    return nullptr;
}
} // namespace shim

// Clang calls this to round to bfloat, and libgcc has it only from version 13. The bits go back as a half,
// which uses the same register, because returning a bfloat would call this again.
extern "C" half __truncsfbf2(float x) {
    uint bits = as_type<uint>(x);
    return as_type<half>(ushort(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16));
}
