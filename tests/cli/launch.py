"""Reads a launch line as `tokenmill serve` does, and starts nothing."""

import shlex

from tokenmill.cli import main, serve


def launch(line):
    return serve.arguments(main._parse(["serve", *shlex.split(line)]))
