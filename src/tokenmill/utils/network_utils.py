"""vLLM's `vllm.utils.network_utils`."""

from tokenmill.compat.helpers import get_ip, get_open_port

__all__ = ["get_ip", "get_open_port"]
