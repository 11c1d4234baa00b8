"""For the probe's child: whether the model is supported, and whether its weights are whole or can be downloaded."""

import shutil
from concurrent.futures import ThreadPoolExecutor

from tokenmill.config.engine import EngineConfig, resolve
from tokenmill.config.files import ModelFiles, locate
from tokenmill.config.hub import Snapshot
from tokenmill.config.options import EngineArgs
from tokenmill.config.quantisation import describe_quantisation
from tokenmill.config.sources import weights_to_inspect
from tokenmill.config.tensor_shapes import tensor_shapes
from tokenmill.doctor.findings import Finding, notices, problem
from tokenmill.errors import ModelError
from tokenmill.logs import amount
from tokenmill.text.chat import engine_templates
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.weights.selection import select_weight_files

_TOPIC = "Model"
_REQUESTS_AT_ONCE = 8


def check(args: EngineArgs) -> list[Finding]:
    files = locate(args.model, revision=args.revision, download_dir=args.download_dir, token=args.hf_token)
    if files.snapshot is not None and not all(map(files.on_disk, weights_to_inspect(files, args))):
        cause = f"Only the weights of {args.model!r} can tell whether they hold the adapter whose settings are there"
        return [problem(_TOPIC, f"{cause}; download them first, or pass --base-model already-merged if they do not.")]
    with notices(_TOPIC) as said:
        config = resolve(args)
        if config.tokenizer_folder is not None:
            templates = engine_templates(Tokenizer(config.tokenizer_folder), args.chat_template)
            if not templates and config.model.pooler is None:
                said.append(Finding(_TOPIC, "It has no chat template, so chats need --chat-template.", "note"))
    # Without its extra, the engine would start and then refuse every image.
    said = [problem(_TOPIC, each.text) if "pip install" in each.text else each for each in said]
    if config.model.borrowed is not None:
        text = "It runs transformers' layers, which is slower; only a start shows whether they give the right logits."
        said.append(Finding(_TOPIC, text, "warning"))
    return [Finding(_TOPIC, f"{args.model} is supported: {_traits(config)}"), *said]


def _traits(config: EngineConfig) -> str:
    model = config.model
    traits = [model.family, f"{model.num_layers} layers", f"a context of {model.context_length:,}"]
    others = [describe_quantisation(model), model.pooler and "pools", config.vision and "takes images"]
    return ", ".join([*traits, *(each for each in others if isinstance(each, str))])


def check_weights(args: EngineArgs) -> list[Finding]:
    config = resolve(args)
    stored = [each for each in (config, config.draft) if each is not None and each.args.load_format != "dummy"]
    findings, num_coming = [], 0
    for each in stored:
        files, names = each.files, select_weight_files(each.files, each.args.load_format).names
        absent = [name for name in names if not files.on_disk(name)] if files.snapshot else []
        if damaged := [name for name in names if name not in absent and not _is_whole(files, name)]:
            cause = f"{files.folder / damaged[0]} is cut off or damaged, or only points to the weights"
            findings.append(problem("Weights", f"{cause}; delete it, and download or copy it again."))
        elif absent and files.snapshot is not None:
            num_coming += (num_bytes := _bytes_of(files, absent))
            findings.append(_room_for(files.snapshot, num_bytes, num_coming))
        else:
            findings.append(Finding("Weights", f"{amount(_bytes_of(files, names))} in {files.folder}"))
    return findings


def stored_bytes(config: EngineConfig) -> int:
    """0 where `check_weights` says why that is not known."""
    try:
        return _bytes_of(config.files, select_weight_files(config.files, config.args.load_format).names)
    except (ModelError, OSError):
        return 0


def _is_whole(files: ModelFiles, name: str) -> bool:
    """A safetensors file has a header that gives its length."""
    return files.on_disk(name) and (not name.endswith(".safetensors") or bool(tensor_shapes(files.folder / name)))


def _bytes_of(files: ModelFiles, names: list[str]) -> int:
    def size_of(name: str) -> int:
        if files.snapshot is None or files.on_disk(name):
            return (files.folder / name).stat().st_size
        return files.snapshot.size_of(name)

    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return sum(pool.map(size_of, names))


def _room_for(snapshot: Snapshot, num_bytes: int, with_others: int) -> Finding:
    name, cache = snapshot.repository.name, snapshot.repository.cache
    free = shutil.disk_usage(cache).free
    text = f"{amount(num_bytes)} of {name} will be downloaded to {cache}, which has {amount(free)} free"
    if with_others > free:
        return problem("Weights", f"{text}; free {amount(with_others - free)} more, or set --download-dir or HF_HOME.")
    return Finding("Weights", text)
