"""vLLM's ways to get a model's tokenizer and chat template without an engine."""

import os
from collections.abc import Sequence
from typing import Any

from tokenmill.config.files import locate
from tokenmill.config.options import EngineArgs
from tokenmill.config.tokenizer_folder import fetch_tokenizer
from tokenmill.text.chat import as_templates, choose_template
from tokenmill.text.public_tokenizer import public_tokenizer
from tokenmill.text.tokenizer import Tokenizer


def get_tokenizer(
    tokenizer_name: str | os.PathLike[str],
    *,
    tokenizer_mode: str = "auto",
    trust_remote_code: bool = False,
    revision: str | None = None,
    download_dir: str | None = None,
    **settings: Any,
) -> Any:
    """What `LLM.get_tokenizer` would return. `settings`, such as add_bos_token, go to transformers.

    As in the engine, a tokenizer's own code is never run, whatever `trust_remote_code` says.
    """
    args = EngineArgs(tokenizer_name, tokenizer_mode=tokenizer_mode, revision=revision, download_dir=download_dir)
    files = locate(
        args.model, revision=args.revision, download_dir=args.download_dir, token=settings.pop("token", None)
    )
    tokenizer = public_tokenizer(Tokenizer(fetch_tokenizer(files, files)), **settings)
    tokenizer.name_or_path = args.model  # programs name their results after it
    return tokenizer


def resolve_chat_template(
    tokenizer: Any, chat_template: str | None = None, tools: Sequence[Any] | None = None, *, model_config: object = None
) -> str | None:
    """The Jinja source for `apply_chat_template`, or None. `chat_template` is source, or one of the model's by name."""
    templates = as_templates(tokenizer.chat_template)
    if chat_template is None and "default" not in templates and not (tools and "tool_use" in templates):
        return None
    return choose_template(templates, chat_template, has_tools=bool(tools))
