"""vLLM's `vllm.entrypoints.cli.main`, which its `vllm` command runs."""

import sys

from tokenmill.cli.main import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
