// Prints what the cores that it may run on can do: bytes read from memory, and floating-point operations, in a second.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16 };
#elif defined(__AVX__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
enum { BYTES = 512 << 20, HUGE_PAGE = 2 << 20, SUMS = 12, STEPS = 10 << 20, TRIALS = 5 };  // for each thread

typedef float floats __attribute__((vector_size(4 * LANES)));

typedef struct {
    floats *memory;
    int streams;  // read side by side; the best number differs between processors
    floats result;
} Work;

static void *read_memory(void *argument) {
    Work *work = argument;
    const long length = (BYTES / sizeof(floats) / work->streams - 1024 / work->streams) & ~3;  // staggered in the cache
    floats sums[4] = {0};
    for (long i = 0; i < length; i += 4)
        for (const floats *from = work->memory + i; from < work->memory + work->streams * length; from += length)
            _Pragma("GCC unroll 4") for (int k = 0; k < 4; k++) sums[k] += from[k];
    work->result = sums[0] + sums[1] + sums[2] + sums[3];
    return NULL;
}

#define REPEAT_ON_SUMS(step) \
    Work *work = argument; \
    const floats x = work->memory[SUMS]; \
    floats sums[SUMS]; \
    _Pragma("GCC unroll 12") for (int k = 0; k < SUMS; k++) sums[k] = work->memory[k]; \
    for (long i = 0; i < STEPS; i++) _Pragma("GCC unroll 12") for (int k = 0; k < SUMS; k++) sums[k] = step; \
    _Pragma("GCC unroll 12") for (int k = 0; k < SUMS; k++) work->result += sums[k]; \
    return NULL

static void *multiply_floats(void *argument) { REPEAT_ON_SUMS(sums[k] * x + x); }
#if defined(__AVX512BF16__)
static void *multiply_bfloat16(void *argument) { REPEAT_ON_SUMS(_mm512_dpbf16_ps(sums[k], (__m512bh)x, (__m512bh)x)); }
#endif

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

// The higher of `best` and the best trial's rate, where each thread does `amount`.
static double best_rate(double best, void *task(void *), double amount, Work *works, int count) {
    for (int trial = 0; trial < TRIALS; trial++) {
        pthread_t threads[count];
        const double began = now();
        for (int i = 0; i < count; i++)
            if (pthread_create(&threads[i], NULL, task, &works[i])) exit(1);
        for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
        const double rate = count * amount / (now() - began);
        if (rate > best) best = rate;
    }
    return best;
}

int main(void) {
    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    const int count = CPU_COUNT(&cores);
    Work works[count];
    for (int i = 0; i < count; i++) {
        works[i] = (Work){.memory = aligned_alloc(HUGE_PAGE, BYTES)};
        if (!works[i].memory) return 1;
        madvise(works[i].memory, BYTES, MADV_HUGEPAGE);
        memset(works[i].memory, 0x3c, BYTES);  // small normal numbers, as float32 and as bfloat16
    }
    double bytes = 0;
    for (int streams = 1; streams <= 8; streams *= 2) {
        for (int i = 0; i < count; i++) works[i].streams = streams;
        bytes = best_rate(bytes, read_memory, BYTES, works, count);
    }
    double operations = best_rate(0, multiply_floats, 2.0 * LANES * SUMS * STEPS, works, count);
#if defined(__AVX512BF16__)
    operations = best_rate(operations, multiply_bfloat16, 4.0 * LANES * SUMS * STEPS, works, count);
#endif
    printf("%g %g\n", bytes, operations);
}
