"""config.json and generation_config.json of every family: refused in one line, or a model that runs."""

import torch

from tests import checkpoints
from tests.core.pooling.models import ENCODER
from tests.fuzz.oracles import may_be_refused, write_files
from tests.lies.subjects import OPTIONS, PROMPT
from tokenmill import LLM, SamplingParams
from tokenmill.config.engine import resolve
from tokenmill.config.options import EngineArgs
from tokenmill.core import startup  # noqa: F401  (imported now, so that it is instrumented)
from tokenmill.core.footprint import weight_bytes

READERS = [f"tokenmill.config.{name}" for name in ("families", "rotary", "model_json", "encoders", "generation")]
MAX_WEIGHT_BYTES = 8 << 20  # of a model that is also run
TRAINED = {"factor": 2.0, "original_max_position_embeddings": 16}
SCALINGS = [
    {"rope_type": "linear", "factor": 2.0},
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | TRAINED,
    {"rope_type": "yarn", "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 0.5} | TRAINED,
    {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8} | TRAINED,
]
TEXT = {name: {"model_type": name} | checkpoints.TOKENS | shape for name, shape in checkpoints.FAMILIES.items()}
SEEDS = {
    "config.json": [
        *TEXT.values(),
        TEXT["gemma4_text"] | checkpoints.GEMMA4_EXPERTS,
        *(TEXT["llama"] | {"rope_scaling": each, "rope_theta": 1e4, "rms_norm_eps": 1e-6} for each in SCALINGS),
        *(
            {"model_type": name, "text_config": TEXT[text]} | rest
            for name, (text, rest) in checkpoints.MULTIMODAL.items()
        ),
        *({"model_type": name, "pad_token_id": 1, "vocab_size": 99} | ENCODER for name in ("bert", "roberta")),
    ],
    "generation_config.json": [
        {"eos_token_id": [1, 2], "do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9, "max_new_tokens": 9},
    ],
}


def prepare(folder):
    def check(name, values, chance):
        write_files(folder, {"config.json": TEXT["llama"], "generation_config.json": {}} | {name: values})
        options = OPTIONS | {"model_impl": "tokenmill", "load_format": "dummy"}
        with may_be_refused():
            model = resolve(EngineArgs(str(folder), **options)).model
            if weight_bytes(model, torch.float32) > MAX_WEIGHT_BYTES:
                return
            llm = LLM(str(folder), **options)
            if model.pooler:
                llm.encode(PROMPT, pooling_task=model.pooler.tasks[0], use_tqdm=False)
            else:
                llm.get_default_sampling_params()
                llm.generate(PROMPT, SamplingParams(max_tokens=2), use_tqdm=False)

    return check
