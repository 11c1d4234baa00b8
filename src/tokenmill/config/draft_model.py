"""A draft model's arguments, and whether it suits its target."""

import filecmp
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenmill.config.json_file import read_json
from tokenmill.config.options import EngineArgs
from tokenmill.config.speculative_options import SpeculativeArgs
from tokenmill.config.tokenizer_folder import vocabulary_files
from tokenmill.errors import ModelError, ValidationError
from tokenmill.logs import logger

if TYPE_CHECKING:
    from tokenmill.config.engine import EngineConfig

_AS_THE_TARGET = ("download_dir", "hf_token", "trust_remote_code", "use_tqdm_on_load", "kv_cache_dtype")


def arguments(speculation: SpeculativeArgs, target: EngineArgs) -> EngineArgs:
    """It runs on the target's kernels, so the device and the dtypes are not its to choose."""
    return EngineArgs(
        speculation.model,
        revision=speculation.revision,
        quantization=speculation.quantization,
        enforce_eager=target.enforce_eager if speculation.enforce_eager is None else speculation.enforce_eager,
        load_format="dummy" if target.load_format == "dummy" else "auto",
        runner="generate",
        language_model_only=True,
        skip_tokenizer_init=True,
        generation_config="tokenmill",
        **{name: getattr(target, name) for name in _AS_THE_TARGET},
    )


def check(draft: "EngineConfig", target: "EngineConfig") -> None:
    name, ours, theirs = draft.args.model, draft.model.vocab_size, target.model.vocab_size
    if draft.adapter is not None:
        raise ModelError(f"The draft model {name!r} is an adapter; name its base, or a model that has it merged.")
    if draft.model.recurrent is not None:
        raise ValidationError(
            f"The draft model {name!r} has recurrent layers, which a draft model may not; "
            "choose one without, or set the method of speculative_config to 'ngram'.",
            parameter="speculative_config",
        )
    if ours != theirs:
        raise ValidationError(
            f"The draft model {name!r} has a vocabulary of {ours} tokens, and {target.args.model!r} one of {theirs}; "
            "choose a draft model with the same vocabulary, or set the method of speculative_config to 'ngram'.",
            parameter="speculative_config",
        )
    if target.tokenizer_folder is not None and _vocabularies_differ(draft, target.tokenizer_folder):
        logger.warning(
            "The draft model %s gives its tokens other ids than the model does, so few drafts will be accepted; "
            "choose one with the same tokenizer.",
            name,
        )


def _vocabularies_differ(draft: "EngineConfig", target_folder: Path) -> bool:
    """Added tokens do not count: a family's models often differ in a few."""
    ours = draft.files.fetch(vocabulary_files(draft.files)[:1])
    theirs = [path for name in ("tokenizer.json", "vocab.json") if (path := target_folder / name).is_file()]
    if not ours or ours[0].suffix != ".json" or not theirs or filecmp.cmp(ours[0], theirs[0], shallow=False):
        return False
    return bool(_vocabulary(ours[0]) != _vocabulary(theirs[0]))


def _vocabulary(path: Path) -> Any:
    content = read_json(path)
    if path.name == "vocab.json":
        return content
    return content["model"].get("vocab") if isinstance(content.get("model"), dict) else None
