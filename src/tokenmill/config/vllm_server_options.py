"""The server flags of vLLM 0.4 to 0.35 that Tokenmill does not have, and the answer that each gets."""

from tokenmill.config.vllm_table import VllmTable

VLLM_SERVER_OPTIONS = VllmTable()
_refuse, _ignore = VLLM_SERVER_OPTIONS.refuse, VLLM_SERVER_OPTIONS.ignore

_refuse("only the built-in formats of tool calls are parsed", tool_parser_plugin="")
_refuse("tools are run by the client, never by the server", values="tool_server")
_refuse("of PEFT's methods, only LoRA is applied", lists="prompt_adapters")
_refuse(
    "the server speaks OpenAI's API over HTTP, with an engine of its own",
    switches="grpc headless tokens_only enable_scale_out",
    values="grpc_port headless_client_handshake_address",
)
_refuse("give a template its settings with chat_template_kwargs", values="reasoning_effort_map")
_refuse("name that file in TOKENMILL_LOGGING_CONFIG_PATH", values="log_config_file")
_refuse("certificates are read once, at the start", switches="enable_ssl_refresh")
_refuse("there is no /tokenizer_info route", switches="enable_tokenizer_info_endpoint")
_refuse("replies carry no timings (/metrics and traces have them)", switches="enable_per_request_metrics")
_refuse("replies carry no fingerprint", values="fingerprint_value")

_ignore(
    "one front process serves one engine process",
    switches="disable_frontend_multiprocessing",
    values="""data_parallel_supervisor_port dp_supervisor_probe_failure_threshold dp_supervisor_probe_interval_s
    dp_supervisor_probe_timeout_s""",
    api_server_count=1,
)
_ignore(
    "it tunes a route or a feature that this server does not have",
    switches="cohere_is_reasoning_model enable_flash_late_interaction enable_offline_docs",
    values="anthropic_disabled_thinking_effort cohere_format mm_tensor_refs_config tool_strict_level",
)
_ignore(
    "a request's mm_processor_kwargs are always taken, within the engine's limits", switches="trust_request_mm_kwargs"
)
_ignore(
    "the server has its own limits on the size of a request",
    values="h11_max_header_count h11_max_incomplete_event_size max_tokenize_tokens",
)
_ignore("a stream carries only its events, with no comments between them", sse_keep_alive_interval=0)
_ignore("replies carry no fingerprint", fingerprint_mode="none")
_ignore("/load always counts requests", switches="enable_server_load_tracking")
_ignore("a reply is logged whole, not piece by piece", switches="enable_log_deltas")
_ignore("a fault of the server is always logged with its traceback", switches="log_error_stack")
