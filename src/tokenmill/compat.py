"""Names that scripts import from vLLM, and that the rest of Tokenmill has no use for."""

import uuid
from dataclasses import dataclass


def random_uuid() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True)
class LoRARequest:
    """Many programs import this whether or not they use an adapter. A request that carries one is refused."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    lora_local_path: str | None = None  # the old name of lora_path
