"""A request's constraint and thinking budget, checked and put in the engine's terms."""

import functools

from tokenmill.config.engine import EngineConfig
from tokenmill.config.structured_options import structured_settings
from tokenmill.errors import ValidationError
from tokenmill.logs import logger
from tokenmill.params import SamplingParams
from tokenmill.plan import Constraint, ThinkingBudget
from tokenmill.structured import StructuredOutputsParams
from tokenmill.text.grammar.schema import WHITESPACE, JsonStyle
from tokenmill.text.grammar.vocabulary import fault_of, tag_tokens, vocabulary_of
from tokenmill.text.grammar.writing import Opening, answer_grammar, reply_grammar
from tokenmill.text.thinking import CHANNELS, Channels, ThinkingFormat
from tokenmill.text.tokenizer import Tokenizer

_PROMPT_TAIL = 32  # tokens, among which a template's thinking tags are
_NOUNS = {"json": "JSON Schema", "json_object": "JSON Schema", "structural_tag": "structural tag"}


class Constraints:
    """Several threads may use it at once."""

    def __init__(self, config: EngineConfig, tokenizer: Tokenizer) -> None:
        settings = structured_settings(config.args)
        whitespace = None if settings.disable_any_whitespace else WHITESPACE
        self.style = JsonStyle(whitespace, settings.disable_additional_properties)
        self._config, self._tokenizer = config, tokenizer
        # A model that writes in channels cannot answer without them, so they need no reasoning_parser.
        self._unnamed_thinking = CHANNELS if tag_tokens(tokenizer).keys() >= set(CHANNELS.tags) else None

    def opening_after(self, token_ids: list[int], thinking: ThinkingFormat | None) -> Opening:
        if (thinking := thinking or self._unnamed_thinking) is None:
            return "answer"
        tail = self._tokenizer.decode(token_ids[-_PROMPT_TAIL:])
        return "thinking" if thinking.is_open_after(tail) else "answer" if thinking.is_closed_after(tail) else "either"

    def make(self, params: SamplingParams, thinking: ThinkingFormat | None, opening: Opening) -> Constraint | None:
        if not self._config.eos_token_ids(self._tokenizer.eos_token_id):
            raise ValidationError(
                "A constraint needs an end-of-sequence token, and there is none. Set eos_token_id in hf_overrides.",
                parameter="structured_outputs",
            )
        thinking = thinking or self._unnamed_thinking
        budget, grammar = self._budget(params.thinking_token_budget, thinking, opening), None
        if params.constraint is not None:
            grammar = self._grammar(params.constraint, thinking, opening)
        if grammar is None and budget is None:
            return None
        return Constraint(grammar, 2**62 if params.ignore_eos else params.min_tokens, budget)

    def _grammar(self, asked: StructuredOutputsParams, thinking: ThinkingFormat | None, opening: Opening) -> str:
        if getattr(asked, "backend", None):
            _notice_backend()
        tokenizer, compiled = self._tokenizer, vocabulary_of(self._config, self._tokenizer).compiled
        answer = answer_grammar(asked, tokenizer, self.style)
        # The answer alone too: that nothing satisfies it would otherwise show only after the thinking.
        alone = reply_grammar(answer, tokenizer, None, "answer")
        is_spelt_out = thinking is not None and thinking.tags[0] not in tag_tokens(tokenizer)
        if opening == "either" and is_spelt_out and not isinstance(thinking, Channels):
            opening = "answer"  # allowing the "<" of a spelt-out tag would lead into thinking that was never meant
        grammar = reply_grammar(answer, tokenizer, thinking, opening)
        if fault := fault_of(compiled(alone, 0)) or fault_of(compiled(grammar, 0)):
            noun = _NOUNS.get(asked.kind, asked.kind)
            raise ValidationError(
                f"The {noun} cannot be enforced ({fault}). Correct or simplify it.", parameter=asked.kind
            )
        return grammar

    def _budget(self, tokens: int | None, thinking: ThinkingFormat | None, opening: Opening) -> ThinkingBudget | None:
        if tokens is not None and thinking is None:
            raise ValidationError(
                "thinking_token_budget needs the model's thinking tags. Start the engine with reasoning_parser.",
                parameter="thinking_token_budget",
            )
        if tokens is None or thinking is None or opening == "answer":
            return None
        # Within a text, since some tokenizers put a space before one.
        line_break, ended = self._tokenizer.encode_all(["\n", f"\n{thinking.end}"], add_special_tokens=False)
        end_ids = ended[len(line_break) :] if ended[: len(line_break)] == line_break else ended
        start = None if opening == "thinking" else thinking.start.encode()
        return ThinkingBudget(tokens, start, thinking.end.encode(), tuple(end_ids))


@functools.cache
def _notice_backend() -> None:
    logger.info("A request's guided decoding backend is ignored: llguidance enforces every constraint.")
