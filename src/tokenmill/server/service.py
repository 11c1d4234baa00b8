"""What every route shares: the engine, its names, and the rules for letting work in."""

import time
from collections.abc import Sequence

from tokenmill.api.adapters import LoadedAdapter
from tokenmill.api.intake import Request
from tokenmill.api.remote import RemoteEngine
from tokenmill.api.stream import Stream
from tokenmill.config.server_options import ServerArgs
from tokenmill.errors import ValidationError
from tokenmill.server.adapters import ServedAdapters
from tokenmill.server.errors import ApiError
from tokenmill.server.protocol.responses.store import ResponseStore
from tokenmill.text.parsing.format import CallFormat
from tokenmill.text.parsing.formats import FORMATS, recognise_format
from tokenmill.text.thinking import CHANNELS, GEMMA, recognise_thinking


class Service:
    def __init__(self, engine: RemoteEngine, args: ServerArgs, *, is_paced: bool = False) -> None:
        """With `is_paced`, the caller holds work back by itself, so a full queue turns none away."""
        self.engine = engine
        self.args = args
        self.model_names = args.served_model_name or [engine.config.args.model]  # replies carry the first
        self.adapters = ServedAdapters(engine, self.model_names)
        self.responses = ResponseStore()
        self.takes_images = engine.config.vision is not None
        self.created = int(time.time())
        self.num_generating = 0  # HTTP requests
        self.is_draining = False
        self._is_paced = is_paced
        self._tool_call_parser = args.tool_call_parser
        templates = engine.chat_templates.values()
        self.known_thinking = engine.intake.thinking or recognise_thinking(templates)  # named, or else recognised
        self.chat_thinking = engine.intake.thinking  # chat completions part it from the answer only when asked
        if self.known_thinking == GEMMA:  # its tags are special tokens, so unparted it would pass for the answer
            self.chat_thinking = GEMMA
        if args.tool_call_parser == "openai" or CHANNELS in (self.known_thinking, recognise_thinking(templates)):
            self._use_channels()
        if args.enable_auto_tool_choice and not self._tool_call_parser and not any(map(recognise_format, templates)):
            raise ValidationError(
                "--enable-auto-tool-choice needs a format of calls, and the chat template has no known one; "
                "add --tool-call-parser.",
                parameter="enable_auto_tool_choice",
            )

    def _use_channels(self) -> None:
        """They hold the thinking, the calls and the answer alike, so no reply can be read without both parsers."""
        if self.chat_thinking not in (None, CHANNELS) or self._tool_call_parser not in (None, "openai"):
            raise ValidationError(
                "gpt-oss's channels go only with --reasoning-parser openai_gptoss and --tool-call-parser openai; "
                "name those two, or neither.",
                parameter="tool_call_parser" if self.chat_thinking in (None, CHANNELS) else "reasoning_parser",
            )
        self.known_thinking = self.chat_thinking = CHANNELS
        self._tool_call_parser = "openai"

    @property
    def is_healthy(self) -> bool:
        return self.engine.failure is None and not self.is_draining

    def call_format(self, template: str) -> CallFormat | None:
        return FORMATS[self._tool_call_parser] if self._tool_call_parser else recognise_format(template)

    def check_model(self, name: str | None) -> LoadedAdapter | None:
        """Returns the adapter of that name, or None for the model itself."""
        if not name or name in self.model_names:
            return None
        adapters = self.adapters.by_name
        if name not in adapters:
            others = ", and the adapters in /v1/models" if adapters else ""
            message = f"The model `{name}` does not exist. This server has `{self.model_names[0]}`{others}."
            raise ApiError(404, message, parameter="model")
        return adapters[name]

    def model_name_of(self, request: Request) -> str:
        """As its reply has it."""
        return request.lora_request.lora_name if request.lora_request else self.model_names[0]

    def check_room(self, num_jobs: int = 1, num_tokens: int = 1) -> None:
        """With no arguments it is cheap enough to ask before a body is read."""
        if not self.is_healthy:
            raise ApiError(503, "The server is shutting down. Try another, or again later.")
        engine, args = self.engine, self.args
        for what, flag, asked, taken, limit in (
            ("sequences", "--max-num-queued-reqs", num_jobs, engine.num_jobs, args.max_num_queued_reqs),
            (
                "prompt tokens",
                "--max-num-queued-tokens",
                num_tokens,
                engine.num_prompt_tokens,
                args.max_num_queued_tokens,
            ),
        ):
            if asked > limit:
                holds = f"and the queue holds {limit} ({flag})."
                if engine.config.model.pooler is not None:
                    raise ApiError(400, f"The request has {asked} {what}, {holds} Send fewer inputs.")
                message = f"The request has {asked} {what} over all its choices, {holds}"
                raise ApiError(400, f"{message} Lower n, or send fewer prompts.", parameter="n")
            if asked + taken > limit and not self._is_paced:
                raise ApiError(429, f"The queue is full, at {limit} {what} ({flag}). Try again shortly.")

    def submit(self, requests: Sequence[Request], *, incremental: bool) -> Stream:
        jobs = [job for request in requests for job in request.jobs]
        self.check_room(len(jobs), sum(len(job.prompt_token_ids) for job in jobs))
        return self.engine.submit(requests, incremental=incremental)
