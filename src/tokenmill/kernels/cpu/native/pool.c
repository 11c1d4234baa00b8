// Each thread has a share of a loop's items, claims them one by one, and then claims from the others' shares.
//
// A loop ends when its items are done, not when every thread has reported: a thread that is asleep, or that the
// system has set aside, delays nobody unless it holds an item.
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#define OWN_LINE _Alignas(128)  // some processors move cache lines in pairs

// A waiting thread spins through the gaps within a step, offers its core through the gap between steps, then sleeps.
enum { SPIN_NANOSECONDS = 30000, YIELD_NANOSECONDS = 1000000 };

// A count that only grows, and that threads can wait for.
typedef struct {
    OWN_LINE _Atomic int64_t value;
    _Atomic int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t grown;
} Counter;

typedef struct {
    // The end of its share in the high half, the next item in the low half. One atomic addition reads both, so a
    // claim is valid even if its thread last looked during an earlier loop.
    OWN_LINE _Atomic uint64_t share;
    Pool *pool;
    Thread thread;
    pthread_t handle;
} Worker;

struct Pool {
    Counter loops_begun, items_done;
    Task *task;  // of the current loop, which cannot end while a thread holds one of its items
    const void *context;
    _Atomic bool closing;
    pid_t process;
    int threads;
    char *scratch;
    Worker workers[];  // the first is the caller
};

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static void counter_init(Counter *counter) {
    pthread_mutex_init(&counter->mutex, NULL);
    pthread_cond_init(&counter->grown, NULL);
}

static void counter_destroy(Counter *counter) {
    pthread_mutex_destroy(&counter->mutex);
    pthread_cond_destroy(&counter->grown);
}

static void counter_add(Counter *counter, int64_t amount) {
    counter->value += amount;
    if (counter->sleepers == 0) return;
    pthread_mutex_lock(&counter->mutex);  // a sleeper is now either waiting, or yet to check the value
    pthread_mutex_unlock(&counter->mutex);
    pthread_cond_broadcast(&counter->grown);
}

static void counter_await(Counter *counter, int64_t target) {
    if (counter->value >= target) return;
    for (int64_t start = nanoseconds(), waited = 0; waited < YIELD_NANOSECONDS; waited = nanoseconds() - start) {
        if (waited > SPIN_NANOSECONDS) sched_yield();
        for (int spin = 0; spin < 16; spin++) {
            if (counter->value >= target) return;
            relax();
        }
    }
    pthread_mutex_lock(&counter->mutex);
    counter->sleepers++;
    while (counter->value < target) pthread_cond_wait(&counter->grown, &counter->mutex);
    counter->sleepers--;
    pthread_mutex_unlock(&counter->mutex);
}

static bool claim(Worker *owner, int64_t *item) {
    uint64_t share = owner->share;
    if ((uint32_t)share >= share >> 32) return false;
    share = owner->share++;
    *item = (uint32_t)share;
    return (uint32_t)share < share >> 32;
}

static void work(Worker *self) {
    Pool *pool = self->pool;
    int64_t done = 0;
    for (int i = 0; i < pool->threads; i++) {
        Worker *owner = &pool->workers[(self->thread.index + i) % pool->threads];
        for (int64_t item; claim(owner, &item); done++) pool->task(pool->context, item, self->thread);
    }
    if (done > 0) counter_add(&pool->items_done, done);
}

// Sets round-to-nearest and treats subnormals as zero, which on some processors cost a hundred cycles each.
static FloatMode set_float_mode(void) {
    FloatMode previous = 0;
#if defined(__x86_64__)
    previous = _mm_getcsr();
    _mm_setcsr(0x9fc0);
#elif defined(__aarch64__)
    __asm__ volatile("mrs %0, fpcr" : "=r"(previous));
    __asm__ volatile("msr fpcr, %0" : : "r"(UINT64_C(1) << 24));
#endif
    return previous;
}

static void *serve(void *worker) {
    Worker *self = worker;
    Counter *loops = &self->pool->loops_begun;
    set_float_mode();
    for (int64_t seen = 0;;) {
        counter_await(loops, seen + 1);
        seen = loops->value;
        if (self->pool->closing) return NULL;
        work(self);
    }
}

Pool *pool_create(int64_t threads) {
    const size_t size = sizeof(Pool) + threads * sizeof(Worker);
    Pool *pool = aligned_alloc(_Alignof(Pool), size);
    char *scratch = aligned_alloc(_Alignof(Pool), threads * SCRATCH_BYTES);
    if (!pool || !scratch) {
        free(pool);
        free(scratch);
        return NULL;
    }
    memset(pool, 0, size);
    counter_init(&pool->loops_begun);
    counter_init(&pool->items_done);
    pool->process = getpid();
    pool->scratch = scratch;

    // Workers inherit a mask that blocks every signal, so that Ctrl-C reaches a thread of Python's.
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    for (int i = 0; i < threads; i++, pool->threads++) {
        Worker *worker = &pool->workers[i];
        worker->pool = pool;
        worker->thread = (Thread){i, scratch + (size_t)i * SCRATCH_BYTES};
        if (i > 0 && pthread_create(&worker->handle, NULL, serve, worker) != 0) break;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return pool;
}

// The child of a fork has none of the workers, and must not touch locks that they may have held.
static bool forked(const Pool *pool) { return pool->process != getpid(); }

void pool_destroy(Pool *pool) {
    if (!forked(pool)) {
        pool->closing = true;
        counter_add(&pool->loops_begun, 1);
        for (int i = 1; i < pool->threads; i++) pthread_join(pool->workers[i].handle, NULL);
        counter_destroy(&pool->loops_begun);
        counter_destroy(&pool->items_done);
    }
    free(pool->scratch);
    free(pool);
}

FloatMode pool_enter(Pool *pool) {
    if (forked(pool)) pool->threads = 1;
    return set_float_mode();
}

void pool_leave(FloatMode callers_mode) {
#if defined(__x86_64__)
    _mm_setcsr((unsigned)callers_mode);
#elif defined(__aarch64__)
    __asm__ volatile("msr fpcr, %0" : : "r"(callers_mode));
#else
    (void)callers_mode;
#endif
}

int pool_threads(const Pool *pool) { return pool->threads; }

void parallel_for(Pool *pool, int64_t count, Task *task, const void *context) {
    Worker *caller = &pool->workers[0];
    if (count <= 1 || pool->threads == 1) {
        for (int64_t item = 0; item < count; item++) task(context, item, caller->thread);
        return;
    }
    const int64_t all_done = pool->items_done.value + count;
    pool->task = task;
    pool->context = context;
    for (int i = 0; i < pool->threads; i++) {
        const uint64_t first = count * i / pool->threads, end = count * (i + 1) / pool->threads;
        atomic_store_explicit(&pool->workers[i].share, end << 32 | first, memory_order_release);
    }
    counter_add(&pool->loops_begun, 1);
    work(caller);
    counter_await(&pool->items_done, all_done);
}
