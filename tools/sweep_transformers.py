"""Runs every causal language model of transformers, tiny and random, on transformers' layers within Tokenmill.

Each must match transformers' eager forward, or be refused. Exits with 1 if one is wrong, or fails in another way.

    python tools/sweep_transformers.py [MODEL_TYPE ...]
"""

import logging
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.core.borrowed import shrunk_model, worst_error
from tests.core.oracle import oracle_logits, random_prompts
from tokenmill import LLM
from tokenmill.checks import one_line
from tokenmill.errors import ModelError
from tokenmill.logs import logger

TOLERANCE = 2e-3  # of a logprob, unless the model amplifies rounding beyond that
OPTIONS = {"skip_tokenizer_init": True, "dtype": "float32", "max_num_batched_tokens": 19, "use_tqdm_on_load": False}


def outcome(model_type: str, folder: str) -> tuple[str, str]:
    try:
        oracle = shrunk_model(model_type)
        oracle.save_pretrained(folder)
    except Exception as error:
        return "unbuilt", f"{type(error).__name__}: {error}"
    try:
        llm = LLM(folder, model_impl="transformers", runner="generate", max_num_seqs=4, **OPTIONS)
    except ModelError as error:
        return "refused", str(error).partition("layers: ")[2].partition("; use another")[0] or str(error)
    oracle.set_attn_implementation("eager")
    oracle.config.use_cache = False
    worst = worst_error(llm, oracle)
    if worst < TOLERANCE:
        return "matches", f"{worst:.1e}"
    token_ids = random_prompts([61])[0]["prompt_token_ids"]
    rounded = oracle_logits(oracle, token_ids)
    own = (rounded - oracle_logits(oracle.double(), token_ids)).abs().max()
    return "matches" if worst < own else "WRONG", f"{worst:.1e}; its own float32 is {own:.1e} from its float64"


def main() -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    logger.setLevel(logging.ERROR)
    counts: Counter[str] = Counter()
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as folder:
            try:
                verdict, detail = outcome(model_type, folder)
            except Exception as error:
                verdict, detail = "FAILED", f"{type(error).__name__}: {error}"
        counts[verdict] += 1
        print(f"{verdict:8}{model_type:26}{one_line(detail)[:150]}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    return int(bool(counts["WRONG"] or counts["FAILED"]))


if __name__ == "__main__":
    sys.exit(main())
