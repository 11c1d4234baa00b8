"""Talk with a model. Ctrl-C stops a reply, and Ctrl-D leaves."""

import argparse
import contextlib
import importlib
import io
import sys
from collections.abc import Iterator

from tokenmill.api.intake import required
from tokenmill.api.local import LocalEngine
from tokenmill.api.prompts import TEMPLATED_TEXT
from tokenmill.cli import flags as shared
from tokenmill.cli.terminal import stream
from tokenmill.errors import ValidationError
from tokenmill.logs import logger
from tokenmill.text.chat import ChatOptions, choose_template, render_chat

_CLEAR = "/clear"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system-prompt", metavar="TEXT", help="The conversation's system message.")
    shared.add_shared_flags(parser)


def run(flags: argparse.Namespace) -> None:
    engine = LocalEngine(shared.engine_args(flags))
    engine.intake.require_generation()
    tokenizer = required(engine.tokenizer, "chat")
    choose_template(engine.chat_templates, None, has_tools=False)  # fails now, not after the first message
    params = shared.sampling_params(flags, engine.config.generation.sampling_defaults, max_tokens=None)
    opening = [] if flags.system_prompt is None else [{"role": "system", "content": flags.system_prompt}]
    interactive = sys.stdin.isatty()

    conversation = opening
    for line in _lines(interactive):
        if line == _CLEAR:
            conversation = opening
            continue
        asked = [*conversation, {"role": "user", "content": line}]
        try:
            prompt = render_chat(asked, ChatOptions(), engine.chat_templates, tokenizer)
            (request,) = engine.intake.admit([prompt], [params], [0], TEMPLATED_TEXT)
        except ValidationError as error:
            if not interactive:
                raise
            logger.error("%s Type %s to start afresh.", error, _CLEAR)
            continue
        pieces: list[str] = []
        try:
            if stream(engine, request, pieces) == "length":
                logger.info("The reply was cut at %d tokens.", request.jobs[0].max_tokens)
        except KeyboardInterrupt:
            if not interactive:
                raise
        conversation = [*asked, {"role": "assistant", "content": "".join(pieces)}]


def _lines(interactive: bool) -> Iterator[str]:
    """The user's messages, one a line, until the input ends."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # broken bytes are then refused like any broken prompt
    if interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives input() line editing and a history
        logger.info("Ctrl-C stops a reply, %s forgets the conversation, and Ctrl-D leaves.", _CLEAR)
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except KeyboardInterrupt:
            if not interactive:
                raise
            print()
            continue
        except EOFError:
            if interactive:
                print()
            return
        if line:
            yield line
