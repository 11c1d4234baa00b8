"""`python -m tokenmill.entrypoints.openai.api_server`, which is `tokenmill serve`."""

import sys

from tokenmill.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
