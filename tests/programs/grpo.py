"""Two steps of GRPO, as TRL's users write them: `grpo.py MODEL OUTPUT [sleep]`. It knows nothing of Tokenmill."""

import json
import sys
from pathlib import Path

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer


def reward_even_tokens(completion_ids, **_):
    return [float(sum(token_id % 2 == 0 for token_id in each)) for each in completion_ids]


model, output, *switches = sys.argv[1:]
config = GRPOConfig(
    output_dir=output,
    use_vllm=True,
    vllm_mode="colocate",
    vllm_enable_sleep_mode="sleep" in switches,
    max_steps=2,
    learning_rate=1e-2,
    per_device_train_batch_size=8,
    num_generations=4,
    max_completion_length=12,
    temperature=0.7,
    use_cpu=True,
    bf16=False,
    logging_steps=1,
    save_steps=1,
    save_only_model=True,
    report_to="none",
)
prompts = Dataset.from_dict({"prompt": ["The sky is", "One, two,", "Once upon a time", "def add(a, b):"]})
trainer = GRPOTrainer(model=model, reward_funcs=reward_even_tokens, args=config, train_dataset=prompts)
trainer.train()
Path(output, "history.json").write_text(json.dumps(trainer.state.log_history))
