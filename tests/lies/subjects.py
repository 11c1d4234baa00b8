"""Honest checkpoints of every kind, and how each is used. `SUBJECTS[name](folder)` writes one and returns its use."""

import re
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import adapters, checkpoints, multi_token
from tests.core import quantised_twins
from tests.core.pooling import models
from tests.lies.lies import lies_about
from tests.weights import quantised_checkpoints
from tokenmill import LLM, SamplingParams
from tokenmill.lora_request import LoRARequest

OPTIONS = {"dtype": "float32", "device": "cpu", "max_num_seqs": 2, "use_tqdm_on_load": False}
OPTIONS |= {"skip_tokenizer_init": True, "kv_cache_memory_bytes": "16M"}
PROMPT = {"prompt_token_ids": [3 + 7 * place % 29 for place in range(24)]}
GREEDY = SamplingParams(temperature=0, max_tokens=3, logprobs=0, ignore_eos=True)


def generate(folder, prompt=PROMPT, lora_request=None, **options):
    llm = LLM(str(folder), **OPTIONS | options)
    (output,) = llm.generate(prompt, GREEDY, lora_request=lora_request, use_tqdm=False)
    return [score.logprob for scores in output.outputs[0].logprobs for score in scores.values()]


def pool(task, folder):
    (output,) = LLM(str(folder), **OPTIONS, runner="pooling").encode(PROMPT, pooling_task=task, use_tqdm=False)
    return output.outputs.data.flatten().tolist()


def _family(family, folder, **overrides):
    checkpoints.tiny_checkpoint(family, folder, **overrides)
    return generate


def _fixture(name, folder):
    shutil.copytree(quantised_checkpoints.FIXTURES / name, folder, copy_function=shutil.copyfile)
    return generate


def _mxfp4(folder):
    quantised_twins.mxfp4(folder.with_name("pair"))[0].rename(folder)
    return generate


def _fp8_stacks(folder):
    model = checkpoints.tiny_model("qwen3_moe")
    model.config.save_pretrained(base := folder.with_name("base"))
    endings = ("proj.weight", "gate_up_proj", "down_proj")
    quantised_twins.fp8_in_blocks(base, model.state_dict(), folder.with_name("pair"), endings)[0].rename(folder)
    return generate


def _multi_token(folder):
    multi_token.WithHead("qwen3_5_text", folder)
    return partial(generate, speculative_config={"method": "mtp", "num_speculative_tokens": 2})


def _borrowed(folder):
    pytest.importorskip("transformers", minversion="5.17")
    checkpoints.tiny_checkpoint("llama", folder)
    return partial(generate, model_impl="transformers")


def _adapter(folder, *, is_merged, **settings):
    base = checkpoints.tiny_checkpoint("llama", folder.with_name("base"), attention_bias=True, mlp_bias=True)
    adapters.write_adapter(base, folder, **settings)
    if is_merged:
        return generate
    return lambda folder: generate(base, lora_request=LoRARequest("adapter", 1, str(folder)), enable_lora=True)


def _classifier(family, kind, task, folder):
    models.saved(folder, family, kind, num_labels=3)
    return partial(pool, task)


def _sentence_transformer(folder):
    models.saved(folder, "bert")
    models.write_modules(folder, "Pooling", "Dense", pooling_mode_mean_tokens=True)
    models.write_json(folder, "2_Dense/config.json", {"in_features": 96, "out_features": 20})
    weight = load_file(folder / "model.safetensors")["pooler.dense.weight"][:20].clone()
    save_file({"linear.weight": weight, "linear.bias": torch.ones(20)}, folder / "2_Dense" / "model.safetensors")
    return partial(pool, "embed")


def _seeing(case, folder):
    from tests import seeing

    seeing.Seeing(case, folder)
    prompt = seeing.prompt("a<image>b", seeing.photos()[0].resize((64, 64)))
    return partial(generate, prompt=prompt, skip_tokenizer_init=False)


_TRAINED = {"modules_to_save": ["lm_head", "norm"], "trainable_token_indices": [4, 10], "lora_bias": True}
_DORA = {"target_modules": ["q_proj", "down_proj", "embed_tokens", "lm_head"], "use_dora": True}
SUBJECTS = {
    **{family: partial(_family, family) for family in checkpoints.FAMILIES},
    "gemma4-experts": partial(_family, "gemma4_text", **checkpoints.GEMMA4_EXPERTS),
    "multi-token": _multi_token,
    "borrowed": _borrowed,
    **{name: partial(_fixture, name) for name in quantised_checkpoints.NAMES},
    "mxfp4": _mxfp4,
    "fp8-stacks": _fp8_stacks,
    "adapter": partial(_adapter, is_merged=False, **_DORA),
    "adapter-merged": partial(_adapter, is_merged=True, **_DORA),
    "adapter-trained-parts": partial(_adapter, is_merged=True, **_TRAINED),
    "bert-classes": partial(_classifier, "bert", "ForSequenceClassification", "classify"),
    "roberta-tokens": partial(_classifier, "roberta", "ForTokenClassification", "token_classify"),
    "qwen3-classes": partial(_classifier, "qwen3", "ForSequenceClassification", "classify"),
    "sentence-transformer": _sentence_transformer,
    **{f"tower-{case}": partial(_seeing, case) for case in ("smolvlm", "qwen3_5", "gemma4")},
}


def lies_for(subject, folder):
    """Without those that another subject tells to the same code."""
    own = ""
    if subject in quantised_checkpoints.NAMES:
        own = r"down_proj|k_proj|lm_head|quant"
    elif subject.startswith("tower"):
        own = r"vision|visual|connector|token_id|scale_factor|mrope"
    elif subject in ("multi-token", "mxfp4", "fp8-stacks"):
        own = r"mtp|expert|quant"
    elif subject in ("qwen3-classes", "roberta-tokens", "sentence-transformer"):
        own = r"score|classifier|label|embeddings|token_id|Dense|Pooling"
    return [lie for lie in lies_about(folder, of_files=subject in ("llama", "adapter")) if re.search(own, lie.name)]
