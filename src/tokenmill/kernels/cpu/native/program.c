// The one entry from Python for a whole step.
#include "operations.h"
#include "vector.h"

void run_program(Pool *pool, const Call *calls, int64_t count, int64_t live_rows) {
    const FloatMode callers_mode = pool_enter(pool);
    for (const Call *call = calls; call < calls + count; call++) {
        const int64_t rows = min(call->rows, live_rows);
        if (rows > 0) call->operation(pool, call->arguments, rows);
    }
    pool_leave(callers_mode);
}
