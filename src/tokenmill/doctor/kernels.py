"""For the probe's child: the kernels that a start would choose. On a GPU, that compiles and runs a small one."""

from tokenmill.config.engine import resolve
from tokenmill.config.entries import Entries
from tokenmill.config.families.llama import llama
from tokenmill.config.options import BLOCK_SIZE_MULTIPLE, EngineArgs
from tokenmill.config.parallel import Seat, seat_of, uses_ray
from tokenmill.core.seating import take_seat
from tokenmill.doctor.findings import Finding, notices, problem
from tokenmill.kernels.choice import choose_cache_dtype, choose_dtype, choose_kernels
from tokenmill.kernels.operands import CacheKind

_TOPIC = "Kernels"


def check(args: EngineArgs, has_model: bool) -> list[Finding]:
    """With no model, for a Llama of the usual shape."""
    model = resolve(args).model if has_model else llama(Entries({"dtype": "bfloat16"}, "", ""))
    device = take_seat(args, Seat() if uses_ray(args) else seat_of(args, 0))
    dtype = choose_dtype(args.dtype, model, device)
    cache = CacheKind(args.block_size or BLOCK_SIZE_MULTIPLE, choose_cache_dtype(args.kv_cache_dtype, dtype))
    with notices(_TOPIC) as said:
        kernels = choose_kernels(device, dtype, model, cache)
    kernels.close()
    steps_down = [problem(_TOPIC, each.text) for each in said if each.level == "warning"]
    return steps_down or [Finding(_TOPIC, kernels.description)]
