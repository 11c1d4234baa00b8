"""The host's side of hopper.cuh."""

from functools import lru_cache

from cuda.bindings import driver
from torch import Tensor

from tokenmill.kernels.cuda.nvrtc import checked

BOX_COLUMNS = 64  # the 128 bytes that a swizzled row has
NO_MAP = driver.CUtensorMap()  # for an argument that the kernel does not read


def tensor_map(matrix: Tensor, box_rows: int) -> driver.CUtensorMap:
    """Describes contiguous 16-bit numbers to the copy engine, as rows of their last dimension."""
    columns = matrix.shape[-1]
    return _tensor_map(matrix.data_ptr(), matrix.numel() // columns, columns, box_rows)


@lru_cache(maxsize=4096)
def _tensor_map(address: int, rows: int, columns: int, box_rows: int) -> driver.CUtensorMap:
    return checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            2,
            address,
            [driver.cuuint64_t(columns), driver.cuuint64_t(rows)],
            [driver.cuuint64_t(2 * columns)],
            [driver.cuuint32_t(BOX_COLUMNS), driver.cuuint32_t(box_rows)],
            [driver.cuuint32_t(1)] * 2,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


def wgmma_source(columns: int) -> str:
    """`wgmma(sums, a, b)` adds a [64, 16] times a [columns, 16].T to the sums. PTX has each register spelt out.

    `a` is in shared memory, or is four registers. In that case it may also replace the sums, or transpose `b`.
    """
    count = columns // 2
    sums = ",".join(f"%{index}" for index in range(count))
    bindings = ",".join(f'"+f"(sums[{index}])' for index in range(count))
    start = f'asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32." TYPE "." TYPE " {{{sums}}},'
    more = [f"%{count + index}" for index in range(7)]
    return f"""
__device__ inline void wgmma(float (&sums)[{count}], u64 a, u64 b) {{
  {start} {more[0]}, {more[1]}, 1, 1, 1, 0, 0;" : {bindings} : "l"(a), "l"(b));
}}
template <int ADDS, int TRANSPOSES>
__device__ inline void wgmma(float (&sums)[{count}], const u32* a, u64 b) {{
  {start} {{{",".join(more[:4])}}}, {more[4]}, {more[5]}, 1, 1, {more[6]};" : {bindings}
    : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(ADDS), "n"(TRANSPOSES));
}}
"""
