"""Tokenizers whose rules are not known here. transformers builds their pipeline, and is imported only for that."""

import importlib.util
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer as Pipeline

from tokenmill.checks import one_line
from tokenmill.errors import ModelError
from tokenmill.logs import logger
from tokenmill.text.tokenizer_classes import CLASSES
from tokenmill.text.tokenizer_settings import AS_STORED

INSTALL = "`pip install tokenmill[transformers]`"


def is_installed() -> bool:
    return importlib.util.find_spec("transformers") is not None


def load_if_possible(folder: Path, settings: dict[str, Any]) -> tuple[Pipeline, dict[str, Any]] | None:
    """For a tokenizer that has a tokenizer.json, which must do otherwise."""
    name, why = settings["tokenizer_class"], f"for them, run {INSTALL}"
    if settings.get("auto_map"):
        why = "a repository's own code is not run"
    elif is_installed():
        try:
            return load(folder, settings)
        except ModelError:
            why = "transformers cannot build that class"
    if name not in (*CLASSES, AS_STORED, ""):
        logger.warning("tokenizer.json is used as it is, without any rules that %s adds; %s.", name, why)
    return None


def load(folder: Path, settings: dict[str, Any]) -> tuple[Pipeline, dict[str, Any]]:
    if not is_installed():
        raise ModelError(
            f"The tokenizer in {folder} has no tokenizer.json, and only transformers can convert its files. "
            f"Run {INSTALL}, or set tokenizer to a repository or folder that has one."
        )
    try:
        auto = importlib.import_module("transformers").AutoTokenizer
        theirs = auto.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
        pipeline: Pipeline = theirs.backend_tokenizer
    except Exception as error:  # each class fails in its own way, and one written in Python alone has no pipeline
        raise ModelError(
            f"transformers cannot convert the tokenizer in {folder} ({one_line(error)[:300]}). "
            f"Run {INSTALL} for what it lacks, or set tokenizer to a repository or folder with a tokenizer.json."
        ) from None
    return pipeline, settings | theirs.special_tokens_map | {"tokenizer_class": AS_STORED}
