// Reading a mapping past the end of a file that has been cut short raises SIGBUS, which ends the process.
// In a guarded mapping such reads give zeros instead. The engine looks at its files after each pass, and so
// reports the change before it believes anything that was computed from them.
#include "binding.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>

#define MOST_MAPPINGS 4096

typedef struct {
    _Atomic uintptr_t start, end; // both 0 if it is free; changed only under the GIL
} range;

static range guarded[MOST_MAPPINGS];
static struct sigaction earlier;

static void on_bus_error(int number, siginfo_t *info, void *context) {
    for (range *r = guarded; r < guarded + MOST_MAPPINGS; r++) {
        uintptr_t address = (uintptr_t)info->si_addr, start = r->start, end = r->end;
        if (start && start <= address && address < end &&
            mmap((void *)start, end - start, PROT_READ, MAP_FIXED | MAP_PRIVATE | MAP_ANON, -1, 0) != MAP_FAILED)
            return;
    }
    sigaction(SIGBUS, &earlier, NULL); // it is not ours
    raise(SIGBUS);
}

static void release(PyObject *capsule) {
    range *r = PyCapsule_GetPointer(capsule, NULL);
    r->start = 0, r->end = 0;
}

// The mapping is guarded for as long as the result lives.
PyObject *guard_mapping(PyObject *module, PyObject *mapping) {
    static bool is_installed;
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO};
    is_installed = is_installed || sigaction(SIGBUS, &action, &earlier) == 0;
    range *r = guarded;
    while (r < guarded + MOST_MAPPINGS && r->start) r++;
    Py_buffer view;
    if (!require(r < guarded + MOST_MAPPINGS, "too many files are mapped") ||
        PyObject_GetBuffer(mapping, &view, PyBUF_SIMPLE) < 0)
        return NULL;
    PyObject *capsule = PyCapsule_New(r, NULL, release);
    if (capsule) r->end = (uintptr_t)view.buf + view.len, r->start = (uintptr_t)view.buf;
    PyBuffer_Release(&view);
    return capsule;
}
