"""The body of a request. A field that is not declared, such as cache_control or metadata, is ignored."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tokenmill.server import limits
from tokenmill.server.protocol.common import GenerationFields


class TextParam(Struct, tag="text"):
    text: str


class ImageSource(Struct):
    type: str
    data: str | None = None  # the media_type beside it is not needed, and is often wrong
    url: str | None = None


class ImageParam(Struct, tag="image"):
    source: ImageSource


class ImageUrlParam(Struct, tag="image_url"):
    """Gateways pass it on from chat completions."""

    image_url: str | dict[str, Any] | None = None


class AudioParam(Struct, tag="audio"):
    """Always refused, as are the next two."""


class InputAudioParam(Struct, tag="input_audio"):
    pass


class VideoParam(Struct, tag="video"):
    pass


MediaParam = ImageParam | ImageUrlParam | AudioParam | InputAudioParam | VideoParam


class Citations(Struct):
    enabled: bool = False


class DocumentSource(Struct):
    type: str
    data: str = ""
    content: str | list[TextParam | MediaParam] = ""


class DocumentParam(Struct, tag="document"):
    source: DocumentSource
    title: str | None = None
    context: str | None = None
    citations: Citations | None = None


class SearchResultParam(Struct, tag="search_result"):
    source: str
    title: str
    content: list[TextParam | MediaParam]
    citations: Citations | None = None


class ToolReferenceParam(Struct, tag="tool_reference"):
    tool_name: str


Readable = TextParam | MediaParam | DocumentParam | SearchResultParam | ToolReferenceParam


class ThinkingParam(Struct, tag="thinking"):
    thinking: str
    signature: str | None = None


class RedactedThinkingParam(Struct, tag="redacted_thinking"):
    """Only the server that sealed it can read it."""


class ToolUseParam(Struct, tag="tool_use"):
    id: str
    name: str
    input: Any = None


class ToolResultParam(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[Readable] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None


BlockParam = Readable | ThinkingParam | RedactedThinkingParam | ToolUseParam | ToolResultParam


class MessageParam(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[BlockParam] = ""
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: Any = None  # declared to be refused

    @property
    def blocks(self) -> list[BlockParam]:
        return [TextParam(self.content)] if isinstance(self.content, str) else self.content


class ToolParam(Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None


class ToolChoiceParam(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None
    task_budget: Any = None  # declared to be refused


class ContextEdit(Struct):
    type: str
    keep: Any = None


class ContextManagement(Struct):
    edits: list[ContextEdit] | None = None


class CountTokensRequest(GenerationFields, kw_only=True):
    messages: Annotated[list[MessageParam], Meta(min_length=1)]
    system: str | list[TextParam | MediaParam] | None = None
    tools: list[ToolParam] | None = None
    tool_choice: ToolChoiceParam | None = None
    thinking: ThinkingConfig | None = None
    stop_sequences: Annotated[list[str], Meta(max_length=limits.MAX_STOP_STRINGS)] | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older place of output_config.format
    context_management: ContextManagement | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    # These are declared so that they can be refused.
    container: Any = None
    mcp_servers: Any = None
    thread: Any = None
    compaction: Any = None
    resumption: Any = None
    chat_template: Any = None


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1)]
