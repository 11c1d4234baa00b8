"""Every format of tool calls. A new one is a file here, and a line in FORMATS."""

from tokenmill.text.parsing.format import CallFormat
from tokenmill.text.parsing.formats.gemma4 import Gemma4
from tokenmill.text.parsing.formats.harmony import Harmony
from tokenmill.text.parsing.formats.hermes import Hermes
from tokenmill.text.parsing.formats.llama import LlamaJson, PlainJson
from tokenmill.text.parsing.formats.mistral import Mistral
from tokenmill.text.parsing.formats.pythonic import Pythonic
from tokenmill.text.parsing.formats.qwen3_coder import Qwen3Coder

# By the names of vLLM's parsers, which config/server_options.py lists too. A template is tried in this order.
FORMATS: dict[str, CallFormat] = {
    "openai": Harmony(),
    "gemma4": Gemma4(),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), Qwen3Coder()),
    "hermes": Hermes(),
    "mistral": Mistral(),
    **dict.fromkeys(("pythonic", "llama4_pythonic"), Pythonic()),
    **dict.fromkeys(("llama3_json", "llama4_json"), LlamaJson()),
}
FALLBACK = PlainJson()  # for forced calls from a model that has no format


def recognise_format(template: str) -> CallFormat | None:
    return next((each for each in FORMATS.values() if each.is_taught_by(template)), None)
