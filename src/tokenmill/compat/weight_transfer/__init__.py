"""`vllm.distributed.weight_transfer`, which TRL imports even where its engine is in its own process."""

from typing import NoReturn

from tokenmill.errors import ValidationError


def refuse_transfer(*_: object, **__: object) -> NoReturn:
    raise ValidationError(
        "Tokenmill takes no weights over NCCL; keep the engine in the trainer's process (TRL's vllm_mode='colocate')."
    )
