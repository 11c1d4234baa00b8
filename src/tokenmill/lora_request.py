"""LoRARequest: how a request names its adapter."""

import os
from dataclasses import dataclass

from tokenmill import checks
from tokenmill.errors import ValidationError


@dataclass(frozen=True, init=False)
class LoRARequest:
    """The files at `lora_path`, a folder or a Hub repository, decide the weights. The name and the id are labels.

    Files that have changed are read again. `load_inplace` also asks the Hub for a newer revision.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str
    base_model_name: str | None
    load_inplace: bool

    def __init__(
        self,
        lora_name: str,
        lora_int_id: int,
        lora_path: str | os.PathLike[str] = "",
        base_model_name: str | None = None,
        *,
        load_inplace: bool = False,
        lora_local_path: str | os.PathLike[str] | None = None,  # the old name of lora_path
    ) -> None:
        if lora_path and lora_local_path and lora_path != lora_local_path:
            raise ValidationError("lora_local_path is the old name of lora_path. Pass only one.", parameter="lora_path")
        path = lora_path or lora_local_path
        if not path or not isinstance(path, str | os.PathLike):
            raise checks.refusal("lora_path", "the adapter's folder or repository", lora_path)
        vars(self).update(
            lora_name=checks.text("lora_name", lora_name),
            lora_int_id=checks.integer("lora_int_id", lora_int_id, 1, 2**64 - 1),
            lora_path=checks.text("lora_path", os.fspath(path)),
            base_model_name=None if base_model_name is None else checks.text("base_model_name", base_model_name),
            load_inplace=checks.switch("load_inplace", load_inplace),
        )

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path

    @property
    def lora_local_path(self) -> str:
        return self.lora_path
