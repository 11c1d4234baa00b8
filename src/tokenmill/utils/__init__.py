"""vLLM's `vllm.utils`."""

from tokenmill.cli.spelling import FlexibleArgumentParser
from tokenmill.compat.helpers import random_uuid

__all__ = ["FlexibleArgumentParser", "random_uuid"]
