"""The door of a model that pools. A call may bring a million short texts, so little is done for each."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tokenizers import normalizers

from tokenmill import checks
from tokenmill.api.intake import TOO_LONG, blamed, check_vocabulary, refuse_hopeless, required
from tokenmill.api.pooling.framing import BARE, Frame
from tokenmill.api.prompts import PLAIN_TEXT, Prompt, Tokenization, read_prompt
from tokenmill.config.engine import EngineConfig
from tokenmill.config.pooler import Pooler
from tokenmill.config.pooling import checked_dimensions
from tokenmill.errors import ValidationError
from tokenmill.plan import Job, Sampling
from tokenmill.pooled import TOKEN_TASKS, Pooling, PoolingParams, Task, checked_task, wants_activation
from tokenmill.text.tokenizer import Tokenizer

# Of a call's prompts, as they are tokenized. The first is small, so that the device starts soon.
_FIRST_BATCH, _LARGEST_BATCH = 128, 1024
_NO_SAMPLING, _NO_STOPS = Sampling(), frozenset[int]()


class _Rules(NamedTuple):
    """What a prompt's parameters come to."""

    pooling: Pooling
    prefix: str  # stands before a text
    num_skipped: int  # of a text's tokens, for the prefix's sake
    num_kept: int | None


class PoolingIntake:
    """Several threads may use it at once. Every engine has one, and that of a model that generates only refuses."""

    def __init__(self, config: EngineConfig, tokenizer: Tokenizer | None, max_model_len: int) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._job_ids = itertools.count()
        self._text_frame = self._pair_frame = BARE
        self._cut_side = tokenizer.settings.get("truncation_side") if tokenizer else None
        if (pooler := config.model.pooler) is not None and tokenizer is not None:
            if pooler.lower_case:
                steps = filter(None, [normalizers.Lowercase(), tokenizer.pipeline.normalizer])
                tokenizer.pipeline.normalizer = normalizers.Sequence(list(steps))
            self._text_frame, self._pair_frame = Frame.of(tokenizer, pair=False), Frame.of(tokenizer, pair=True)

    @property
    def pooler(self) -> Pooler:
        return self.require_pooling()

    def require_pooling(self) -> Pooler:
        if self.config.model.pooler is None:
            raise ValidationError(
                f"{self.config.args.model!r} is running as a model that generates text, which gives no embeddings, "
                "classes or scores. Start it with runner='pooling' (--runner pooling).",
                parameter="runner",
            )
        return self.config.model.pooler

    def admit(
        self,
        prompts: Sequence[object],
        params: Sequence[object],
        task: str | None,
        tokenization: Tokenization = PLAIN_TEXT,
        priority: int = 0,
    ) -> Iterator[list[Job]]:
        """A job for each prompt, in order, a batch at a time. `params` has PoolingParams or None for each."""
        distinct = {id(each): each for each in params}
        rules_of = {key: self._rules(each, task, tokenization) for key, each in distinct.items()}
        priority = checks.integer("priority", priority, -(2**63), 2**63 - 1)
        return (
            self._admit(prompts, batch, [rules_of[id(params[index])] for index in batch], tokenization, priority)
            for batch in _batches(len(prompts))
        )

    def admit_pairs(
        self, pairs: Sequence[tuple[str, str]], params: object, tokenization: Tokenization, priority: int = 0
    ) -> Iterator[list[Job]]:
        """As `admit`, for a cross-encoder's checked texts."""
        rules = self._rules(params, "classify", tokenization, self._pair_frame)
        priority = checks.integer("priority", priority, -(2**63), 2**63 - 1)
        return (self._admit_pairs(pairs, batch, rules, tokenization, priority) for batch in _batches(len(pairs)))

    def _admit(
        self, given: Sequence[object], batch: range, all_rules: list[_Rules], tokenization: Tokenization, priority: int
    ) -> list[Job]:
        texts: list[str] = []
        others: dict[int, tuple[Prompt, int | None]] = {}  # those that are not plain strings
        frame, index = self._text_frame if tokenization.add_special_tokens else BARE, 0
        try:
            for index, rules in zip(batch, all_rules, strict=True):
                if isinstance(prompt := given[index], str):
                    text = prompt if prompt.isascii() else checks.text("prompt", prompt)
                else:
                    read, _ = others[index] = self._read(prompt)
                    if read.token_ids is not None:
                        continue
                    text = read.text or ""
                if rules.num_kept is None:
                    refuse_hopeless(text, self._max_model_len)
                texts.append(rules.prefix + text)
            encoded, jobs = iter(self._encode(texts, tokenization.add_special_tokens)), []
            for index, (pooling, _, num_skipped, num_kept) in zip(batch, all_rules, strict=True):
                token_ids, salt, second_start = None, b"", None
                if index in others:
                    read, second_start = others[index]
                    token_ids, salt = read.token_ids, read.cache_salt
                if token_ids is None:
                    token_ids = next(encoded)
                else:
                    num_skipped = 0
                if num_kept is not None and len(token_ids) > num_kept:
                    if second_start is not None:
                        raise ValidationError("A prompt with token_type_ids cannot be truncated. Shorten it yourself.")
                    token_ids = frame.cut(token_ids, num_kept, tokenization.truncation_side or self._cut_side)
                if num_skipped or second_start is not None:
                    pooling = Pooling(*pooling[:3], min(num_skipped, len(token_ids) - 1), second_start)
                jobs.append(self._job(token_ids, pooling, priority, salt))
        except ValidationError as error:
            raise blamed(error, "prompt", index, len(given)) from None
        return jobs

    def _admit_pairs(
        self, pairs: Sequence[tuple[str, str]], batch: range, rules: _Rules, tokenization: Tokenization, priority: int
    ) -> list[Job]:
        frame, index = self._pair_frame if tokenization.add_special_tokens else BARE, 0
        encoder, jobs = self.pooler.encoder, []
        has_types = encoder is not None and encoder.num_token_types > 1
        own = [(rules.prefix + first, second) for first, second in pairs[batch.start : batch.stop]]
        try:
            for index in batch if rules.num_kept is None else ():
                refuse_hopeless("".join(pairs[index]), self._max_model_len)
            texts = list(dict.fromkeys(itertools.chain(*own)))  # a query is read once for all of its documents
            ids_of = dict(zip(texts, self._encode(texts, add_special_tokens=False), strict=True))
            for index in batch:
                first, second = (ids_of[text] for text in own[index - batch.start])
                token_ids, second_start = frame.join(
                    first, second, rules.num_kept, tokenization.truncation_side or self._cut_side
                )
                pooling = Pooling(*rules.pooling[:3], 0, second_start if has_types else None)
                jobs.append(self._job(token_ids, pooling, priority, b""))
        except ValidationError as error:
            raise blamed(error, "pair", index, len(pairs)) from None
        return jobs

    def _rules(
        self, params: object, task: str | None, tokenization: Tokenization, frame: Frame | None = None
    ) -> _Rules:
        pooler, params = self.pooler, PoolingParams() if params is None else params
        if not isinstance(params, PoolingParams):
            raise checks.refusal("pooling_params", "a PoolingParams", params)
        params.check()
        chosen = self._task(task, params.task)
        activated = wants_activation(params, embeds=pooler.embeds)
        width = checked_dimensions(pooler, params.dimensions) if params.dimensions else pooler.dimensions
        pooling = Pooling(chosen, pooler.activated if activated is None else activated, width or pooler.width)

        name = params.prompt_name
        if name is not None and name not in pooler.prompts:
            known = f"one of the model's prompts ({', '.join(pooler.prompts) or 'it has none'})"
            raise checks.refusal("prompt_name", known, name)
        prefix, num_skipped = pooler.default_prompt if name is None else pooler.prompts[name], 0
        frame = frame or self._text_frame if tokenization.add_special_tokens else BARE
        if prefix and not pooler.pools_prompt and chosen not in TOKEN_TASKS:
            num_skipped = len(frame.before) + len(self._encode([prefix], add_special_tokens=False)[0])

        num_kept = params.truncate_prompt_tokens or tokenization.truncate_prompt_tokens
        if num_kept is not None:
            longest = self._max_model_len
            num_kept = checks.integer(
                "truncate_prompt_tokens", longest if num_kept == -1 else num_kept, frame.size + 1, longest
            )
        return _Rules(pooling, prefix, num_skipped, num_kept)

    def _task(self, of_call: str | None, of_params: str | None) -> Task:
        tasks = self.pooler.tasks
        task = checked_task("pooling_task", of_call or of_params or tasks[0])
        if of_params not in (None, task):
            raise ValidationError(f"PoolingParams has task={of_params!r} in a call for {task!r}. Remove it.")
        if task not in tasks:
            raise ValidationError(
                f"{self.config.args.model!r} offers {' and '.join(tasks)}, but not {task}. "
                "Ask for one of those, or use another model.",
                parameter="pooling_task",
            )
        return task

    def _read(self, given: object) -> tuple[Prompt, int | None]:
        """Also where its tokens of type 1 begin."""
        if not isinstance(given, Mapping) or given.get("token_type_ids") is None:
            return read_prompt(given), None
        prompt, encoder = read_prompt({**given, "token_type_ids": None}), self.pooler.encoder
        types = checks.token_ids("token_type_ids", given["token_type_ids"])
        highest = 1 if encoder is not None and encoder.num_token_types > 1 else 0
        if len(types) != len(prompt.token_ids or ()) or types != sorted(types) or max(types, default=0) > highest:
            form = "zeros and then ones" if highest else "zeros"
            raise checks.refusal("token_type_ids", f"{form}, one for each of prompt_token_ids", types)
        return prompt, types.index(1) if 1 in types else None

    def _encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        if not texts:
            return []
        return required(self.tokenizer, "A text prompt").encode_all(texts, add_special_tokens=add_special_tokens)

    def _job(self, token_ids: list[int], pooling: Pooling, priority: int, salt: bytes) -> Job:
        model = self.config.model
        if not token_ids:
            raise ValidationError("The prompt is empty. Give it at least one token.", parameter="prompt")
        if len(token_ids) > self._max_model_len:
            raise ValidationError(
                f"{TOO_LONG.format(self._max_model_len)} The prompt has {len(token_ids)} tokens. "
                "Shorten it, or set truncate_prompt_tokens=-1 to have it cut.",
                parameter="prompt",
            )
        check_vocabulary(token_ids, model.vocab_size)
        if token_ids[-1] == (padding := self.pooler.padding_id) and pooling.task == "classify":
            token_ids = token_ids[: max((at for at, each in enumerate(token_ids) if each != padding), default=0) + 1]
        return Job(next(self._job_ids), token_ids, 1, _NO_SAMPLING, _NO_STOPS, priority, salt, None, pooling)


def pooling_tokenization(lora_request: object, num_kept: int | None, tokenization_kwargs: object) -> Tokenization:
    """From the keywords that every pooling call has."""
    if lora_request is not None:
        raise ValidationError("A pooling model takes no adapters. Remove lora_request.", parameter="lora_request")
    return PLAIN_TEXT.changed_by({"truncate_prompt_tokens": num_kept}).changed_by(tokenization_kwargs)


def _batches(count: int) -> Iterator[range]:
    start, size = 0, _FIRST_BATCH
    while start < count:
        yield range(start, min(start + size, count))
        start, size = start + size, min(2 * size, _LARGEST_BATCH)
