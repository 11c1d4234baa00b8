"""Continue a prompt."""

import argparse
import sys

from tokenmill.api.local import LocalEngine
from tokenmill.api.prompts import PLAIN_TEXT
from tokenmill.cli import flags as shared
from tokenmill.cli.terminal import show, stream
from tokenmill.errors import ValidationError

DEFAULT_MAX_TOKENS = 128


def add_flags(parser: argparse.ArgumentParser) -> None:
    shared.add_shared_flags(parser)
    parser.add_argument("prompts", metavar="PROMPT", nargs="*", help="Text to continue. Unset: standard input.")


def run(flags: argparse.Namespace) -> None:
    if "model" in flags and flags.model_name is not None:  # with --model, every bare word is a prompt
        flags.prompts, flags.model_name = [flags.model_name, *flags.prompts], None
    args = shared.engine_args(flags)
    prompts = flags.prompts or [_read_prompt()]
    engine = LocalEngine(args)
    params = shared.sampling_params(flags, engine.config.generation.sampling_defaults, DEFAULT_MAX_TOKENS)
    for request in engine.intake.admit(prompts, [params] * len(prompts), [0] * len(prompts), PLAIN_TEXT):
        show(request.prompt or "")
        stream(engine, request, [])


def _read_prompt() -> str:
    if sys.stdin.isatty():
        raise ValidationError("No prompt was given. Put one after the model's name, or pipe it in.")
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValidationError("Standard input is not UTF-8 text. Save it as UTF-8.") from None
