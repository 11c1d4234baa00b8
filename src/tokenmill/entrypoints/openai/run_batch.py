"""`python -m tokenmill.entrypoints.openai.run_batch`, which is `tokenmill run-batch`."""

import sys

from tokenmill.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["run-batch", *sys.argv[1:]]))
