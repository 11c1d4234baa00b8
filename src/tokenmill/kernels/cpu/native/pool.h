// A pool of threads that share out loops. The thread that calls it works too; one may call it at a time.
#pragma once

#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum { SCRATCH_BYTES = 320 << 10 };

typedef struct Pool Pool;

typedef struct {
    int index;      // less than pool_threads
    void *scratch;  // SCRATCH_BYTES of its own, aligned for any vector
} Thread;

typedef void Task(const void *context, int64_t item, Thread thread);

// Null if memory ran out. If the system refuses some of the threads, the pool makes do with the rest.
EXPORT Pool *pool_create(int64_t threads);
EXPORT void pool_destroy(Pool *pool);

// The caller brackets its loops with these two, which give it the same floating-point mode as the workers.
typedef uint64_t FloatMode;
FloatMode pool_enter(Pool *pool);
void pool_leave(FloatMode callers_mode);

int pool_threads(const Pool *pool);

// Returns when the task has run for every item below `count`. Neighbouring items tend to go to one thread, in order.
void parallel_for(Pool *pool, int64_t count, Task *task, const void *context);
