"""vLLM's `vllm.utils.argparse_utils`."""

from tokenmill.cli.spelling import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
