"""The files of a PEFT adapter, in a folder or on the Hugging Face Hub."""

from dataclasses import dataclass
from pathlib import Path

from tokenmill.config.adapter_settings import read_settings
from tokenmill.config.files import ModelFiles, locate
from tokenmill.config.options import EngineArgs
from tokenmill.errors import ModelError

SETTINGS_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # in PEFT's order of preference


@dataclass(frozen=True)
class Base:
    """The model that an adapter is merged into."""

    source: str
    is_tied: bool  # its config.json ties lm_head to the token embedding
    is_beside_adapter: bool  # so LoRA tensors among its weights are this adapter's, and not another's


@dataclass(frozen=True)
class AdapterFiles:
    source: str  # the repository or folder, as the user named it
    settings_path: Path
    weight_paths: tuple[Path, ...]
    is_whole_model: bool = False  # the files hold the base's tensors too, and are read again as the checkpoint
    base: Base | None = None  # set where the adapter is the engine's model

    @property
    def paths(self) -> tuple[Path, ...]:
        """The files whose content makes the adapter."""
        return self.settings_path, *self.weight_paths


def locate_adapter(source: str, args: EngineArgs) -> AdapterFiles:
    """Downloads the adapter's weights once its settings have been accepted."""
    return fetch_adapter(locate(source, revision=None, download_dir=args.download_dir, token=args.hf_token))


def fetch_adapter(files: ModelFiles) -> AdapterFiles:
    if SETTINGS_FILE not in files.names:
        raise ModelError(f"{files.source!r} has no {SETTINGS_FILE}; name a folder or repository that PEFT saved.")
    (settings_path,) = files.fetch([SETTINGS_FILE])
    read_settings(settings_path, files.source)
    weights = next((name for name in WEIGHT_FILES if name in files.names), None)
    if weights is None:
        raise ModelError(f"{files.source!r} has no {' or '.join(WEIGHT_FILES)}; download or save the adapter again.")
    return AdapterFiles(files.source, settings_path, tuple(files.fetch([weights])))
