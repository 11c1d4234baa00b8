// Which instructions this processor and its operating system support. Python asks the baseline library.
#include <stdbool.h>
#include <string.h>

#include "pool.h"

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };

static bool cpuid_bit(unsigned leaf, unsigned subleaf, int word, int bit) {
    unsigned words[4];
    const bool known = __get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX]);
    return known && (words[word] >> bit & 1);
}

static bool system_saves(unsigned registers) {
    if (!cpuid_bit(1, 0, ECX, 27)) return false;  // OSXSAVE
    unsigned low, high;
    __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return (low & registers) == registers;
}

// The names are the compiler's.
EXPORT bool processor_has(const char *feature) {
    enum { YMM = 0x06, ZMM = 0xe6 };
    static const struct {
        const char *name;
        unsigned leaf, subleaf;
        int word, bit;
        unsigned registers;
    } features[] = {
        {"fma", 1, 0, ECX, 12, YMM},      {"f16c", 1, 0, ECX, 29, YMM},     {"avx2", 7, 0, EBX, 5, YMM},
        {"avx512f", 7, 0, EBX, 16, ZMM},  {"avx512dq", 7, 0, EBX, 17, ZMM}, {"avx512bw", 7, 0, EBX, 30, ZMM},
        {"avx512vl", 7, 0, EBX, 31, ZMM}, {"avx512bf16", 7, 1, EAX, 5, ZMM}, {"amxtile", 7, 0, EDX, 24, ZMM},
        {"avx512vnni", 7, 0, ECX, 11, ZMM},
    };
    for (size_t i = 0; i < sizeof features / sizeof *features; i++)
        if (strcmp(feature, features[i].name) == 0)
            return cpuid_bit(features[i].leaf, features[i].subleaf, features[i].word, features[i].bit) &&
                   system_saves(features[i].registers);
    return false;
}
#else
// No variant for another architecture needs an optional feature.
EXPORT bool processor_has(const char *feature) {
    (void)feature;
    return false;
}
#endif
