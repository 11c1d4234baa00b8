"""One folder with a tokenizer's vocabulary, settings and chat templates."""

from pathlib import Path

from tokenmill.config.files import NAMED_TEMPLATES, ModelFiles
from tokenmill.config.text_files import plain_folder
from tokenmill.errors import ModelError

_VOCABULARIES = (
    *(("tokenizer.json",), ("vocab.json", "merges.txt"), ("vocab.txt",)),
    *(("tokenizer.model",), ("sentencepiece.bpe.model",), ("spiece.model",)),  # which transformers converts
)
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_MODEL_CONFIG = "config.json"  # its model_type picks the tokenizer's class when nothing else does


def vocabulary_files(files: ModelFiles) -> tuple[str, ...]:
    return next((names for names in _VOCABULARIES if files.names.issuperset(names)), ())


def fetch_tokenizer(files: ModelFiles, base: ModelFiles) -> Path:
    """`base` supplies a vocabulary that `files` lacks. Then the settings and templates of `files` still win."""
    home = files if vocabulary_files(files) else base
    vocabulary = vocabulary_files(home)
    if not vocabulary:
        raise ModelError(
            f"{home.source!r} has neither tokenizer.json nor vocab.json with merges.txt nor vocab.txt; "
            "set tokenizer to a repository or folder that has, or pass skip_tokenizer_init=True."
        )
    homes = dict.fromkeys([*vocabulary, *home.names & {_MODEL_CONFIG}], home)
    # tokenizer_config.json may hold a template, which one of the base's in a file of its own would displace.
    for each in [files] if "tokenizer_config.json" in files.names else [home, files]:
        homes |= dict.fromkeys(_settings_and_templates(each), each)
    paths = {name: each.fetch([name])[0] for name, each in homes.items()}
    return plain_folder(paths, home.folder)


def _settings_and_templates(files: ModelFiles) -> list[str]:
    return sorted(
        name for name in files.names if name in (*_SETTINGS, *_TEMPLATES) or name.startswith(f"{NAMED_TEMPLATES}/")
    )
