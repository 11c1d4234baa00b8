// Runs one operation on a file that holds its struct, followed by the memory that the struct points to.
//
//     driver FILE OPERATION ROWS POINTER...
//
// Each POINTER numbers a field of the struct that holds an offset in the file, and must become an address.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "operations.h"

#define NAMED(name) {#name, op_##name}

static const struct {
    const char *name;
    Operation *operation;
} operations[] = {
    NAMED(pack),        NAMED(pack_codes),       NAMED(embed),  NAMED(fill_pending), NAMED(take_rows),
    NAMED(add),         NAMED(normalize),        NAMED(scale),  NAMED(linear),       NAMED(mask),
    NAMED(mix_experts), NAMED(rotate_and_store), NAMED(attend), NAMED(sample),       NAMED(multiply),
    NAMED(recur),       NAMED(log_softmax),      NAMED(rank),
};

int main(int argc, char **argv) {
    const int file = open(argv[1], O_RDWR);
    int64_t *fields = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (fields == MAP_FAILED) {
        perror(argv[1]);
        return 1;
    }
    for (int i = 4; i < argc; i++) fields[atoi(argv[i])] += (intptr_t)fields;

    for (size_t i = 0; i < sizeof operations / sizeof *operations; i++) {
        if (strcmp(argv[2], operations[i].name) != 0) continue;
        const Call call = {operations[i].operation, fields, atoll(argv[3])};
        Pool *pool = pool_create(THREADS);
        run_program(pool, &call, 1, call.rows);
        pool_destroy(pool);
        return 0;
    }
    fprintf(stderr, "no operation is called %s\n", argv[2]);
    return 1;
}
