"""Small random models that pool, written by transformers, and what it computes with them."""

import json
import random
import string
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.checkpoints import FAMILIES, SHAPE, VOCAB_SIZE, skip_without_an_oracle

ENCODER = SHAPE | {"intermediate_size": 136, "num_attention_heads": 3, "max_position_embeddings": 130}
ROBERTA = ENCODER | {"type_vocab_size": 1}
SHAPES = FAMILIES | {"bert": ENCODER, "roberta": ROBERTA, "xlm-roberta": ROBERTA}
SPECIAL = {"cls_token": "[CLS]", "pad_token": "[PAD]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
TEXTS = ["a", "", "The quick brown fox jumps over the lazy dog", "Hello World " * 5, "yes or no"]


def saved(folder, family, kind="", *, tokenizer=False, **overrides):
    """`kind` ends the name of an AutoModel class. Every parameter is large enough that a mistake in it would show."""
    skip_without_an_oracle(family, overrides)
    settings = {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **settings | SHAPES[family] | overrides)
    model = getattr(transformers, f"AutoModel{kind}").from_config(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_matrix = parameter.ndim == 2
        parameter.copy_(noise * max(parameter.shape) ** -0.5 if is_matrix else 0.2 * noise + name.endswith("weight"))
    model.save_pretrained(folder)
    if tokenizer:
        write_tokenizer(folder)
    return model


def write_tokenizer(folder):
    """A cased WordPiece of single letters and two words."""
    pieces = [*SPECIAL.values(), "[MASK]", "yes", "no", ":", *string.ascii_letters]
    pieces += [f"##{letter}" for letter in string.ascii_letters]
    pipeline = Tokenizer(models.WordPiece({piece: at for at, piece in enumerate(pieces)}, unk_token="[UNK]"))
    pipeline.normalizer = normalizers.BertNormalizer(lowercase=False)
    pipeline.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    pipeline.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    pipeline.save(str(Path(folder) / "tokenizer.json"))
    write_json(folder, "tokenizer_config.json", SPECIAL | {"tokenizer_class": "BertTokenizer", "do_lower_case": False})


def write_json(folder, name, content):
    path = Path(folder) / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_modules(folder, *kinds, **pooling):
    """As sentence-transformers 2 spelt them."""
    paths = ["", *(f"{at}_{kind}" for at, kind in enumerate(kinds, 1))]
    listed = enumerate(zip(["Transformer", *kinds], paths, strict=True))
    prefix = "sentence_transformers.models."
    modules = [{"idx": at, "name": str(at), "path": path, "type": prefix + kind} for at, (kind, path) in listed]
    write_json(folder, "modules.json", modules)
    write_json(folder, "1_Pooling/config.json", {"word_embedding_dimension": SHAPE["hidden_size"], **pooling})


def prompts(*lengths):
    generator = random.Random(0)
    return [[generator.randrange(3, VOCAB_SIZE) for _ in range(length)] for length in lengths]


def states(model, token_ids, **inputs):
    batch = {name: torch.tensor([row]) for name, row in inputs.items()}
    return model.base_model(torch.tensor([token_ids]), **batch).last_hidden_state[0]


def logits(model, token_ids):
    return model(torch.tensor([token_ids])).logits[0]


def unit(rows):
    return torch.nn.functional.normalize(rows, dim=-1)


def assert_close(outputs, expected, tolerance=1e-4):
    assert len(outputs) == len(expected)
    for output, wanted in zip(outputs, expected, strict=True):
        (found,) = [getattr(output.outputs, name) for name in _FIELDS if hasattr(output.outputs, name)]
        torch.testing.assert_close(torch.as_tensor(found), torch.as_tensor(wanted), atol=tolerance, rtol=0)


_FIELDS = ("embedding", "probs", "score", "data")
