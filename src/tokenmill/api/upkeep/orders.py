"""From a caller's arguments to the orders that an engine is to obey, one after another."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, cast

from tokenmill import checks, upkeep
from tokenmill.api.upkeep.likeness import alike_model
from tokenmill.config.adapter_names import is_vocabulary
from tokenmill.config.engine import EngineConfig
from tokenmill.errors import ValidationError
from tokenmill.logs import logger

WeightSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]
_SUMMED_COLUMNS = 8
_RELOAD_ARGUMENTS = ("weights_iterator", "weights_path", "is_checkpoint_format")
_NOTHING_GIVEN = "load_weights was given no tensors, so no weight has changed. An iterator can be used only once."


def to_sleep(level: object, mode: object) -> list[upkeep.Order]:
    if mode not in ("abort", "wait"):
        raise checks.refusal("mode", "'abort' or 'wait'", mode)
    return [upkeep.Sleep(checks.integer("level", level, 1, 2))]


def to_wake(tags: object) -> list[upkeep.Order]:
    """vLLM's "scheduling" names nothing here: an engine schedules once all of it is awake."""
    listed = ([] if tags is None else checks.items("tags", tags, of="tags")) or list(upkeep.TAGS)
    if strays := [tag for tag in listed if tag not in (*upkeep.TAGS, "scheduling")]:
        raise checks.refusal("tags", "made of 'weights' and 'kv_cache'", strays[0])
    return [upkeep.Wake([tag for tag in upkeep.TAGS if tag in listed])]


def to_load(source: object, config: EngineConfig) -> Iterable[upkeep.Order]:
    """An iterator may reuse its tensors' memory, so they are taken one by one. Any others are all checked first."""
    if isinstance(source, str | os.PathLike):
        other = alike_model(checks.text("source", os.fspath(source)), config)
        return [upkeep.LoadFolder(other.files, other.adapter, only_checks) for only_checks in (True, False)]
    if isinstance(source, bytes) or not isinstance(source, Iterable) or hasattr(source, "shape"):
        raise checks.refusal("source", "a folder, a model's name, or tensors with their names", type(source))
    if not isinstance(source, Mapping | Sequence):
        return _one_by_one(source)
    puts = [_put(pair) for pair in (source.items() if isinstance(source, Mapping) else source)]
    if not puts:
        logger.warning(_NOTHING_GIVEN)
    return [upkeep.CheckTensors(list(map(_header, puts)), begins=True), *puts, upkeep.Commit()]


def reloaded_source(
    method: object, timeout: object, args: Sequence[Any], kwargs: Mapping[str, Any] | None, config: EngineConfig
) -> WeightSource:
    """What vLLM's `collective_rpc("reload_weights", ...)` would load."""
    if method != "reload_weights":
        raise checks.refusal("method", "'reload_weights', since there are no vLLM workers to call", method)
    if timeout is not None:
        logger.info("timeout is ignored: a replacement is never cut short.")
    for name in kwargs or ():
        if name not in _RELOAD_ARGUMENTS:
            raise checks.unknown_name(name, "an argument of reload_weights", _RELOAD_ARGUMENTS)
    given = dict(zip(_RELOAD_ARGUMENTS, args, strict=False)) | dict(kwargs or {})
    if not given.get("is_checkpoint_format", True):
        raise ValidationError(
            "is_checkpoint_format=False is not supported; pass the tensors as transformers has them.",
            parameter="is_checkpoint_format",
        )
    if not isinstance(path := given.get("weights_path"), str | os.PathLike | None):
        raise checks.refusal("weights_path", "a folder or a model's name", path)
    choices = given.get("weights_iterator"), path, config.args.model
    return cast(WeightSource, next(each for each in choices if each is not None))


def _one_by_one(pairs: Iterable[object]) -> Iterator[upkeep.Order]:
    yield upkeep.CheckTensors([], begins=True)
    put = None
    for put in map(_put, pairs):
        yield upkeep.CheckTensors([_header(put)], begins=False)
        yield put
    if put is None:
        logger.warning(_NOTHING_GIVEN)
    yield upkeep.Commit()


def _put(pair: object) -> upkeep.Put:
    torch = sys.modules.get("torch")  # whoever has a tensor has imported it
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and torch and isinstance(pair[1], torch.Tensor)):
        raise checks.refusal("source", "made of pairs of a name and a torch tensor", pair)
    name, tensor = checks.text("A tensor's name", pair[0]), pair[1].detach()
    if hasattr(tensor, "full_tensor"):
        problem = "is sharded; pass its full_tensor()"
    elif tensor.is_meta or not tensor.numel() or tensor.layout != torch.strided:
        problem = "has no dense values; load or gather it first"
    elif not tensor.is_floating_point() or tensor.element_size() == 1:
        problem = f"is {tensor.dtype}; pass it unquantised, in floats of 16 bits or more"
    else:
        return upkeep.Put(name, tensor)
    raise ValidationError(f"The tensor {name!r} {problem}.", parameter="source")


def _header(put: upkeep.Put) -> upkeep.Header:
    tensor, sample = put.tensor, []
    if tensor.numel() <= upkeep.MAX_SAMPLE:
        sample = tensor.flatten().tolist()
    elif tensor.ndim == 2 and is_vocabulary(put.name.rpartition(".")[0]):
        sample = tensor[:, :_SUMMED_COLUMNS].cpu().double().sum(0).tolist()
    return upkeep.Header(put.name, tuple(tensor.shape), sample)
