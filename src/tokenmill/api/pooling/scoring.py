"""Scores of queries against documents: a cross-encoder reads each pair, and an embedding model's are cosines."""

import math
import operator
from collections.abc import Iterator, Mapping, Sequence

from tokenmill import checks
from tokenmill.api.intake import blaming, required
from tokenmill.api.pooling.intake import PoolingIntake
from tokenmill.api.pooling.results import floats_of
from tokenmill.api.prompts import PLAIN_TEXT, Tokenization, read_prompt, split_prompts
from tokenmill.errors import ValidationError
from tokenmill.outputs import ScoringOutput, ScoringRequestOutput
from tokenmill.plan import Job, Update
from tokenmill.text.chat import ChatOptions, read_template, render_chat


class Scoring:
    """One call: one query for all documents, or one for each. Run its `batches`, and give `outputs` their results."""

    def __init__(
        self,
        intake: PoolingIntake,
        queries: object,
        documents: object,
        params: object = None,
        tokenization: Tokenization = PLAIN_TEXT,
        *,
        chat_template: str | None = None,
        template_variables: Mapping[str, object] | None = None,
        priority: int = 0,
    ) -> None:
        """`chat_template` is Jinja source, and by default the engine's argument; never the tokenizer's own."""
        pooler = intake.pooler
        firsts, seconds = split_prompts(queries), split_prompts(documents)
        if not seconds or len(firsts) not in (1, len(seconds)):
            raise ValidationError(
                f"There are {len(firsts)} queries for {len(seconds)} documents. "
                "Pass at least one document, and one query for all or one for each.",
                parameter="documents",
            )
        if template_variables and (pooler.embeds or (chat_template or intake.config.args.chat_template) is None):
            raise ValidationError(
                f"No template writes this model's pairs, so {', '.join(template_variables)} would change nothing. "
                "Put it in the query, or give a cross-encoder a chat_template (--chat-template).",
                parameter="chat_template_kwargs",
            )
        self._num_queries, self._by_cosine = len(firsts), pooler.embeds
        self.num_jobs = len(seconds) + (len(firsts) if pooler.embeds else 0)
        self.batches: Iterator[list[Job]]
        if pooler.embeds:
            if chat_template is not None:
                raise ValidationError("An embedding model reads no pairs. Remove chat_template.")
            prompts = firsts + seconds
            self.batches = intake.admit(prompts, [params] * len(prompts), "embed", tokenization, priority)
            return
        if pooler.width != 1:
            raise ValidationError(f"A score needs a model with one label, and this has {pooler.width}. Use classify.")
        firsts, seconds = _texts("query", firsts), _texts("document", seconds)
        pairs = list(zip(firsts * (len(seconds) // len(firsts)), seconds, strict=True))
        if chat_template is None and (of_engine := intake.config.args.chat_template) is not None:
            chat_template = read_template(of_engine)
        if chat_template is None and pooler.separates_pairs:
            self.batches = intake.admit_pairs(pairs, params, tokenization, priority)
        else:
            options = ChatOptions(chat_template, add_generation_prompt=False, template_variables=template_variables)
            prompts = [_written_out(pair, options, intake) for pair in pairs]
            self.batches = intake.admit(prompts, [params] * len(prompts), "classify", tokenization, priority)

    def outputs(self, results: Sequence[tuple[Job, Update]]) -> list[ScoringRequestOutput]:
        """One for each document. `results` are in the order of the jobs."""
        if not self._by_cosine:
            return [_output(floats_of(update)[0], (job, update)) for job, update in results]
        queries, documents = results[: self._num_queries], results[self._num_queries :]
        vectors = [floats_of(update) for _, update in queries]
        return [
            _output(_cosine(vectors[index % len(queries)], floats_of(each[1])), queries[index % len(queries)], each)
            for index, each in enumerate(documents)
        ]


def _texts(noun: str, given: Sequence[object]) -> list[str]:
    texts = []
    for index, each in enumerate(given):
        with blaming(noun, index, len(given)):
            if (prompt := read_prompt(each)).text is None or prompt.token_ids is not None or prompt.cache_salt:
                raise checks.refusal(noun, "only text, since this model reads it as part of a pair", each)
            texts.append(prompt.text)
    return texts


def _written_out(pair: tuple[str, str], options: ChatOptions, intake: PoolingIntake) -> str:
    if options.chat_template is None:
        return "".join(pair)
    messages = [{"role": role, "content": text} for role, text in zip(("query", "document"), pair, strict=True)]
    return render_chat(messages, options, {}, required(intake.tokenizer, "A score"))


def _cosine(first: list[float], second: list[float]) -> float:
    product: float = sum(map(operator.mul, first, second))
    return product / max(math.hypot(*first) * math.hypot(*second), 1e-30)


def _output(score: float, *parts: tuple[Job, Update]) -> ScoringRequestOutput:
    token_ids = [token for job, _ in parts for token in job.prompt_token_ids]
    num_cached = sum(update.num_cached_tokens for _, update in parts)
    return ScoringRequestOutput(str(parts[-1][0].id), ScoringOutput(score), token_ids, num_cached)
