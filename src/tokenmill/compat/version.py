"""`vllm.version`, under `tokenmill as-vllm`."""

from tokenmill.config.vllm_table import VLLM_RELEASE

__version__ = VLLM_RELEASE
__version_tuple__ = tuple(map(int, VLLM_RELEASE.split(".")))
