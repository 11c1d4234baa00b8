"""adapter_config.json and the files of sentence-transformers: refused in one line, or a model that gives numbers."""

import json
import math

from tests.core.pooling.models import write_json, write_tokenizer
from tests.fuzz.oracles import may_be_refused, write_files
from tests.lies.subjects import OPTIONS, SUBJECTS
from tokenmill import LLM
from tokenmill.core import startup  # noqa: F401  (imported now, so that it is instrumented)

READERS = [f"tokenmill.config.{name}" for name in ("adapter_settings", "sentence_transformers", "pooling")]
ADAPTER = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8, "lora_bias": True, "revision": None}
ADAPTER |= {"modules_to_save": ["lm_head", "norm"], "trainable_token_indices": [4, 10]}
MODULES = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Dense", "2_Dense"), ("Normalize", "3_Normalize")]
SEEDS = {
    "adapter_config.json": [
        ADAPTER,
        ADAPTER | {"use_rslora": True, "rank_pattern": {r"layers\.0\..*": 4}, "alpha_pattern": {"q_proj": 2.5}},
        ADAPTER | {"trainable_token_indices": {"embed_tokens": [4, 10]}},
    ],
    "modules.json": [[{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in MODULES]],
    "1_Pooling/config.json": [{"pooling_mode_mean_tokens": True, "include_prompt": False}, {"pooling_mode": ["cls"]}],
    "2_Dense/config.json": [{"in_features": 96, "out_features": 20, "activation_function": "torch.nn.Tanh"}],
    "sentence_bert_config.json": [{"max_seq_length": 40, "do_lower_case": True}],
    "config_sentence_transformers.json": [
        {"prompts": {"query": "query: "}, "default_prompt_name": "query", "truncate_dim": 8}
    ],
}


def prepare(folder):
    adapter, embedder = folder / "adapter", folder / "embedder"
    generate = SUBJECTS["adapter-trained-parts"](adapter)
    base = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    generate(adapter)  # if this were refused, so would every input be
    SUBJECTS["sentence-transformer"](embedder)
    write_tokenizer(embedder)

    def check(name, value, chance):
        with may_be_refused():
            if name == "adapter_config.json":
                write_json(adapter, name, value)
                results = generate(adapter, base_model=base)  # so that no fuzzed name is looked for
            else:
                write_files(embedder, {each: SEEDS[each][0] for each in list(SEEDS)[1:]} | {name: value})
                llm = LLM(str(embedder), **OPTIONS | {"skip_tokenizer_init": False})
                results = llm.embed("yes or no", use_tqdm=False)[0].outputs.embedding
            assert all(map(math.isfinite, results))

    return check
