"""The server's own arguments. Its flags, the keys of --config and docs/server-arguments.md all come from here."""

from dataclasses import dataclass
from typing import Any

from tokenmill.config import kinds
from tokenmill.config.arguments import Arguments, option
from tokenmill.config.lora_modules import LORA_MODULES, LoraModule
from tokenmill.config.vllm_server_options import VLLM_SERVER_OPTIONS
from tokenmill.logs import logger

# The keys of text/parsing/formats, which this room cannot import.
TOOL_CALL_PARSERS = (
    *("hermes", "qwen3_coder", "qwen3_xml", "llama3_json", "llama4_json"),
    *("mistral", "pythonic", "llama4_pythonic", "openai", "gemma4"),
)


@dataclass(init=False)
class ServerArgs(Arguments):
    description = "a server argument"
    vllm_options = VLLM_SERVER_OPTIONS

    host: str | None = option(kinds.TEXT_OR_EMPTY, None, "The address to listen on. Unset: every IPv4 interface.")
    port: int = option(kinds.integer(0, 65535), 8000, "The port to listen on. With 0, the system picks a free one.")
    uds: str | None = option(kinds.TEXT, None, "A Unix socket to listen on, in place of the host and port.")
    api_key: list[str] = option(
        kinds.KEYS,
        [],
        "Clients must send one of these as a bearer token. Unset: TOKENMILL_API_KEY, or else no key is asked for.",
        secret=True,
    )
    served_model_name: list[str] = option(
        kinds.NAMES, [], "The names that clients call the model by. Metrics use the first. Unset: the model, as given."
    )
    lora_modules: list[LoraModule] = option(
        LORA_MODULES, [], "Adapters to serve beside the model, each as name=path or as JSON. Needs enable_lora."
    )
    root_path: str | None = option(kinds.TEXT_OR_EMPTY, None, "The prefix under which a proxy shows the server.")
    middleware: list[str] = option(
        kinds.IMPORT_PATHS, [], "An ASGI class, or an async function of the request and call_next. May be repeated."
    )
    ssl_keyfile: str | None = option(kinds.TEXT, None, "The private key, if the certificate's file does not hold it.")
    ssl_certfile: str | None = option(kinds.TEXT, None, "A certificate in PEM form. It turns on HTTPS.")
    ssl_ca_certs: str | None = option(kinds.TEXT, None, "The authorities that clients' certificates must come from.")
    ssl_cert_reqs: int = option(
        kinds.integer(0, 2), 0, "A client's certificate is not asked for (0), optional (1) or required (2)."
    )
    ssl_ciphers: str | None = option(kinds.TEXT, None, "OpenSSL's cipher list, for TLS 1.2. Unset: Python's choice.")
    allow_credentials: bool = option(kinds.SWITCH, False, "Let pages of the allowed origins send cookies.")
    allowed_origins: list[str] = option(
        kinds.STRINGS, [], "The origins whose pages may call the server (CORS); * is all. Unset: none."
    )
    allowed_methods: list[str] = option(kinds.STRINGS, ["*"], "The methods that those pages may use.")
    allowed_headers: list[str] = option(kinds.STRINGS, ["*"], "The headers that those pages may send.")
    chat_template_content_format: str = option(
        kinds.choice("auto", "string", "openai"),
        "auto",
        "Whether the template gets a message's content as a string or as parts. With auto, the template decides.",
    )
    default_chat_template_kwargs: dict[str, Any] | None = option(
        kinds.MAPPING,
        None,
        "Variables for the chat template. A request's chat_template_kwargs replace them one by one.",
    )
    trust_request_chat_template: bool = option(kinds.SWITCH, False, "Let a request bring its own chat template.")
    tool_call_parser: str | None = option(
        kinds.nullable(kinds.choice(*TOOL_CALL_PARSERS)),
        None,
        "The format of the model's tool calls. Unset: it is recognised from the chat template.",
    )
    enable_auto_tool_choice: bool | None = option(
        kinds.SWITCH,
        None,
        "Let the model choose whether to call a tool; with no format known, the start fails. Unset: if one is known.",
    )
    exclude_tools_when_tool_choice_none: bool = option(
        kinds.SWITCH, False, "Leave a request's tools out of the prompt when its tool_choice is none."
    )
    response_role: str = option(kinds.TEXT, "assistant", "The role of a reply that begins a new message.")
    return_tokens_as_token_ids: bool = option(kinds.SWITCH, False, "Spell the tokens in logprobs as token_id:N.")
    enable_prompt_tokens_details: bool = option(
        kinds.SWITCH, False, "Say in usage how many of the prompt's tokens came from the cache."
    )
    enable_force_include_usage: bool = option(kinds.SWITCH, False, "Put usage in every stream, asked for or not.")
    enable_request_id_headers: bool = option(kinds.SWITCH, False, "Put X-Request-Id on every response.")
    disable_fastapi_docs: bool = option(kinds.SWITCH, False, "Serve no /openapi.json.")
    log_level: str | None = option(
        kinds.choice("debug", "info", "warning", "error", "critical"),
        None,
        "How much the server and its engine log. Unset: TOKENMILL_LOGGING_LEVEL, or else info.",
    )
    uvicorn_log_level: str = option(
        kinds.choice("trace", "debug", "info", "warning", "error", "critical"),
        "info",
        "How much the HTTP layer logs. From warning up there are no access lines.",
    )
    disable_uvicorn_access_log: bool = option(kinds.SWITCH, False, "Log no access lines.")
    disable_access_log_for_endpoints: list[str] = option(
        kinds.STRINGS, [], "Paths that leave no access line. Probes and scrapes never leave one."
    )
    disable_log_stats: bool = option(kinds.SWITCH, False, "Log no line of statistics under load.")
    enable_log_requests: bool = option(kinds.SWITCH, False, "Log each request, with its prompt.")
    enable_log_outputs: bool = option(kinds.SWITCH, False, "Log each reply, with its text.")
    max_log_len: int | None = option(
        kinds.integer(0), None, "The most characters or token ids of a prompt or reply in the log. Unset: all."
    )
    otlp_traces_endpoint: str | None = option(
        kinds.TEXT, None, "Send a trace of each request to this OpenTelemetry collector. Needs tokenmill[otel]."
    )
    max_num_queued_reqs: int = option(
        kinds.POSITIVE, 8192, "The most sequences that may wait or run. Past it, a request is turned away at once."
    )
    max_num_queued_tokens: int = option(kinds.SIZE, 16 * 2**20, "The same limit, on the tokens of their prompts.")
    shutdown_timeout: float = option(kinds.SECONDS, 30.0, "How long running requests have to finish after SIGTERM.")

    def report_idle(self) -> None:
        """A line for each argument that the others leave with no effect."""
        logs_text = self.enable_log_requests or self.enable_log_outputs
        for names, is_idle, reason in (
            ("host port", self.uds, "the server listens on uds"),
            ("allow_credentials allowed_methods allowed_headers", not self.allowed_origins, "allowed_origins is empty"),
            (
                "ssl_ca_certs",
                self.ssl_certfile and not self.ssl_cert_reqs,
                "with ssl_cert_reqs=0, no client is checked",
            ),
            ("max_log_len", not logs_text, "neither requests nor replies are logged"),
        ):
            for name in names.split():
                if is_idle and getattr(self, name) != self.options()[name].default:
                    logger.info("%s is ignored: %s.", name, reason)
