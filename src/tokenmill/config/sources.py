"""Where each part of the engine's model comes from, when `model` may be an adapter with other files beside it."""

from dataclasses import dataclass
from fnmatch import filter as matching

from tokenmill.config.adapter import SETTINGS_FILE, WEIGHT_FILES, AdapterFiles, fetch_adapter
from tokenmill.config.adapter_names import parse_name
from tokenmill.config.adapter_settings import read_settings
from tokenmill.config.files import ModelFiles, locate
from tokenmill.config.options import ALREADY_MERGED, EngineArgs
from tokenmill.config.tensor_shapes import tensor_shapes
from tokenmill.config.tokenizer_folder import vocabulary_files
from tokenmill.errors import ModelError, ValidationError
from tokenmill.logs import logger

_FULL_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "pytorch_model.bin", "pytorch_model-*-of-*.bin")


@dataclass(frozen=True)
class Sources:
    named: ModelFiles  # what `model` names; its tokenizer and generation_config.json come first
    base: ModelFiles  # supplies those where `named` has none
    config: ModelFiles  # has config.json
    weights: ModelFiles
    adapter: AdapterFiles | None = None


def find_sources(files: ModelFiles, args: EngineArgs) -> Sources:
    alone = Sources(files, files, files, files)
    has_full_weights, has_adapter_weights = bool(_full_weights(files)), not files.names.isdisjoint(WEIGHT_FILES)
    if args.base_model == ALREADY_MERGED:
        if not has_full_weights:
            raise _bad_base_model(f"{files.source!r} has no full weights; name the adapter's base instead")
        return alone
    if SETTINGS_FILE not in files.names:
        if has_adapter_weights and not has_full_weights:
            raise ModelError(
                f"{files.source!r} has an adapter's weights but no {SETTINGS_FILE}; put that file beside them."
            )
        if args.base_model is not None:
            raise _bad_base_model(f"{files.source!r} is not an adapter (it has no {SETTINGS_FILE}); remove base_model")
        if has_adapter_weights:
            logger.warning("%s has no %s, so its full weights run without its adapter.", files.source, SETTINGS_FILE)
        return alone
    if weights_to_inspect(files, args):
        return _whole_model(files, args)

    base = _locate_base(files, args)
    if base is files:
        logger.warning(
            "%s has full weights and an adapter, which is applied to them. If they hold it already, pass "
            "base_model=%r.",
            files.source,
            ALREADY_MERGED,
        )
    elif has_full_weights:
        # They are either the base's or the merged ones. The named base gives the same model in both cases.
        logger.warning(
            "%s has full weights and an adapter. The adapter is applied to %s, and those weights are not read. "
            "To run them alone pass base_model=%r, or to apply the adapter to them, base_model=%r.",
            files.source,
            base.source,
            ALREADY_MERGED,
            files.source,
        )
    return Sources(files, base, base, base, fetch_adapter(files))


def weights_to_inspect(files: ModelFiles, args: EngineArgs) -> list[str]:
    """The full weights that `find_sources` fetches, since only their names tell whether they hold an adapter."""
    is_in_doubt = SETTINGS_FILE in files.names and files.names.isdisjoint(WEIGHT_FILES)
    return _full_weights(files) if is_in_doubt and args.base_model != ALREADY_MERGED else []


def _bad_base_model(problem: str) -> ValidationError:
    return ValidationError(f"base_model is set, but {problem}.", parameter="base_model")


def _full_weights(files: ModelFiles) -> list[str]:
    return next((names for pattern in _FULL_WEIGHTS if (names := sorted(matching(files.names, pattern)))), [])


def _whole_model(files: ModelFiles, args: EngineArgs) -> Sources:
    """Full weights beside adapter_config.json: a PEFT model's whole state, or a merged model and a left-over file."""
    paths = tuple(files.fetch(_full_weights(files)))
    adapter = None
    if any(parse_name(name).is_adapters_own for path in paths for name in tensor_shapes(path)):
        (settings_path,) = files.fetch([SETTINGS_FILE])
        adapter = AdapterFiles(files.source, settings_path, paths, is_whole_model=True)
        logger.warning(
            "%s holds a whole PEFT model, whose LoRA tensors are applied to its weights. If it was saved after "
            "merge_adapter(), they hold them already; save it after merge_and_unload() instead.",
            files.source,
        )
    else:
        logger.warning("%s has %s but no adapter's tensors; its full weights run alone.", files.source, SETTINGS_FILE)

    has_config = "config.json" in files.names
    has_tokenizer = args.skip_tokenizer_init or args.tokenizer not in (None, args.model) or vocabulary_files(files)
    if has_config and has_tokenizer:
        if args.base_model is not None:
            raise _bad_base_model(f"{files.source!r} holds a whole model, and needs no base; remove base_model")
        return Sources(files, files, files, files, adapter)
    base = _locate_base(files, args)
    return Sources(files, base, files if has_config else base, files, adapter)


def _locate_base(files: ModelFiles, args: EngineArgs) -> ModelFiles:
    (settings_path,) = files.fetch([SETTINGS_FILE])
    settings = read_settings(settings_path, files.source)
    source, revision = (args.base_model, None) if args.base_model else (settings.base, settings.base_revision)
    remedy = "set base_model to the repository or folder of the model that it was trained on"
    if _full_weights(files) and not files.names.isdisjoint(WEIGHT_FILES):
        remedy += f", to {files.source!r} if the full weights there are that model's, or to {ALREADY_MERGED!r} if not"
    if source is None:
        raise ModelError(f"The adapter {files.source!r} names no base; {remedy}.")
    try:
        base = files
        if source != files.source:  # which may be at another revision than its main one
            base = locate(source, revision=revision, download_dir=args.download_dir, token=args.hf_token)
    except ModelError as error:
        raise type(error)(f"The base of the adapter {files.source!r} cannot be opened; {remedy}. {error}") from None

    is_base = f"The base of the adapter {files.source!r} is {source!r}"
    if base.folder.resolve() == files.folder.resolve():
        if not _full_weights(files):
            raise ModelError(f"{is_base}, the adapter itself; {remedy}.")
        base = files
    elif not base.names.isdisjoint(WEIGHT_FILES):
        if not _full_weights(base):
            raise ModelError(f"{is_base}, an adapter too; merge that one with PEFT, and set base_model to the result.")
        logger.warning("The base %s has an adapter beside its full weights; only the full weights are read.", source)
    if "config.json" not in base.names:
        raise ModelError(f"{is_base}, which has no config.json; {remedy}.")
    return base
