"""What `LLM.get_tokenizer` returns. The engine never uses it, so a script may change it freely."""

import importlib.util
from collections.abc import Iterable, Sequence
from typing import Any

from tokenmill import checks
from tokenmill.errors import ValidationError
from tokenmill.text.chat import ChatOptions, as_templates, model_templates, render_chat
from tokenmill.text.tokenizer import Tokenizer


def public_tokenizer(tokenizer: Tokenizer, **settings: Any) -> Any:
    if importlib.util.find_spec("transformers") is None:
        _refuse({name: value is not None for name, value in settings.items()})
        return BasicTokenizer(tokenizer)
    transformers = importlib.import_module("transformers")
    return transformers.AutoTokenizer.from_pretrained(tokenizer.folder, trust_remote_code=False, **settings)


class Encoded(dict[str, Any]):
    """Read as `encoded["input_ids"]` or as `encoded.input_ids`."""

    @property
    def input_ids(self) -> Any:
        return self["input_ids"]

    @property
    def attention_mask(self) -> Any:
        return self["attention_mask"]


class BasicTokenizer:
    """The common methods of a transformers tokenizer, on plain lists: no padding, truncation or tensors."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.name_or_path = str(tokenizer.folder)
        self.vocab_size: int = tokenizer.pipeline.get_vocab_size(with_added_tokens=False)
        self.special_tokens_map = dict(tokenizer.named_tokens)
        self.all_special_ids = sorted(tokenizer.special_ids)
        self.all_special_tokens = [tokenizer.added_tokens[token_id] for token_id in self.all_special_ids]
        roles = ("bos_token", "eos_token", "pad_token", "unk_token")
        self.bos_token, self.eos_token, self.pad_token, self.unk_token = map(tokenizer.named_tokens.get, roles)
        self.bos_token_id, self.eos_token_id, self.pad_token_id, self.unk_token_id = map(tokenizer.id_of_role, roles)
        templates = model_templates(tokenizer)
        self.chat_template = templates["default"] if list(templates) == ["default"] else templates or None

    def __len__(self) -> int:
        return int(self._tokenizer.pipeline.get_vocab_size())

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True, **unsupported: object) -> Encoded:
        _refuse(unsupported)
        if isinstance(text, str):
            token_ids = self.encode(text, add_special_tokens)
            return Encoded(input_ids=token_ids, attention_mask=[1] * len(token_ids))
        batch = [self.encode(each, add_special_tokens) for each in text]
        return Encoded(input_ids=batch, attention_mask=[[1] * len(token_ids) for token_ids in batch])

    def encode(self, text: str, add_special_tokens: bool = True, **unsupported: object) -> list[int]:
        _refuse(unsupported)
        return self._tokenizer.encode(checks.text("text", text), add_special_tokens=add_special_tokens)

    def decode(self, token_ids: int | Iterable[int], skip_special_tokens: bool = False, **unsupported: object) -> str:
        _refuse(unsupported)
        listed = checks.token_ids("token_ids", token_ids if isinstance(token_ids, Iterable) else [token_ids])
        return self._tokenizer.decode(listed, skip_special_tokens=skip_special_tokens)

    def batch_decode(
        self, sequences: Iterable[int | Iterable[int]], skip_special_tokens: bool = False, **unsupported: object
    ) -> list[str]:
        return [self.decode(each, skip_special_tokens, **unsupported) for each in sequences]

    def tokenize(self, text: str) -> list[str]:
        return list(self.convert_ids_to_tokens(self.encode(text, add_special_tokens=False)))

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        token_id = self._tokenizer.pipeline.token_to_id(tokens)
        return self.unk_token_id if token_id is None else token_id

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        if isinstance(ids, Iterable):
            return [self.convert_ids_to_tokens(token_id) for token_id in ids]
        return self._tokenizer.pipeline.id_to_token(int(ids))

    def get_vocab(self) -> dict[str, int]:
        return dict(self._tokenizer.pipeline.get_vocab())

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Any] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = False,
        **variables: Any,
    ) -> Any:
        """Ids, or text with `tokenize=False`. A list of conversations gives a list of those."""
        _refuse({name: variables.get(name) for name in ("padding", "truncation", "max_length", "return_tensors")})
        options = ChatOptions(chat_template, "auto", add_generation_prompt, continue_final_message, tools, variables)
        several = bool(conversation) and isinstance(conversation[0], list | tuple)
        texts = [
            render_chat(each, options, as_templates(self.chat_template), self._tokenizer)
            for each in (conversation if several else [conversation])
        ]
        text = texts if several else texts[0]
        if not tokenize:
            return text
        encoded = self(text, add_special_tokens=False)
        return encoded if return_dict else encoded.input_ids


def _refuse(options: dict[str, object]) -> None:
    for name, value in options.items():
        if value:
            raise ValidationError(
                f"{name} needs transformers' tokenizer. Run `pip install transformers`.", parameter=name
            )
