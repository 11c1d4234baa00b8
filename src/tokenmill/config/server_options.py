"""The server's own arguments."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class ServerArgs:
    host: str | None = None
    port: int = 8000
    uds: str | None = None
    api_key: list[str] = field(default_factory=list, repr=False)
    served_model_name: list[str] = field(default_factory=list)
    root_path: str | None = None
    middleware: list[str] = field(default_factory=list)
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    ssl_ciphers: str | None = None
    allow_credentials: bool = False
    allowed_origins: list[str] = field(default_factory=list)
    allowed_methods: list[str] = field(default_factory=lambda: ["*"])
    allowed_headers: list[str] = field(default_factory=lambda: ["*"])
    chat_template_content_format: str = "auto"
    default_chat_template_kwargs: dict[str, Any] | None = None
    trust_request_chat_template: bool = False
    exclude_tools_when_tool_choice_none: bool = False
    response_role: str = "assistant"
    return_tokens_as_token_ids: bool = False
    enable_prompt_tokens_details: bool = False
    enable_force_include_usage: bool = False
    enable_request_id_headers: bool = False
    disable_fastapi_docs: bool = False
    uvicorn_log_level: str = "info"
    disable_uvicorn_access_log: bool = False
    disable_access_log_for_endpoints: list[str] = field(default_factory=list)
    disable_log_stats: bool = False
    enable_log_requests: bool = False
    enable_log_outputs: bool = False
    max_log_len: int | None = None
    otlp_traces_endpoint: str | None = None
    max_num_queued_reqs: int = 8192
    max_num_queued_tokens: int = 16 * 2**20
    shutdown_timeout: float = 30.0
