"""Measure a server that has OpenAI's API under load."""

import argparse

from tokenmill.cli.load import flags as load_flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", choices=["serve"], help="What to measure: a running server.")
    load_flags.add_flags(parser)


def run(flags: argparse.Namespace) -> None:
    from tokenmill.cli.load.benchmark import run_benchmark  # the other commands need not wait for its imports

    load_flags.settle(flags)
    run_benchmark(flags)
