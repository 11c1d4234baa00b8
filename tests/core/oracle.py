"""What transformers makes of the same tokens."""

import random

import torch
import transformers

IS_VERSION_4 = transformers.__version__.startswith("4.")


def load_oracle(folder, dtype=torch.float32, device="cpu"):
    options = {"torch_dtype" if IS_VERSION_4 else "dtype": dtype}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).to(device).eval()


def random_prompts(lengths, vocab_size=300, seed=0):
    rng = random.Random(seed)
    return [{"prompt_token_ids": rng.choices(range(3, vocab_size), k=length)} for length in lengths]


@torch.no_grad()
def oracle_logits(model, token_ids):
    """Row i predicts token i + 1."""
    return model(torch.tensor([token_ids], device=model.device)).logits[0].float().cpu()


def all_tokens(output, choice=0):
    return [*output.prompt_token_ids, *output.outputs[choice].token_ids]


def reported_and_expected(output, logprobs):
    """Every logprob in an output, prompt and generated, beside the one in `logprobs` for its position and token."""
    num_prompt = len(output.prompt_token_ids)
    positions = [*(output.prompt_logprobs or [None] * num_prompt)[1:], *output.outputs[0].logprobs]
    pairs = [
        (entry.logprob, logprobs[row, token_id].item())
        for row, entries in enumerate(positions)
        for token_id, entry in (entries or {}).items()
    ]
    return torch.tensor(pairs).T


def errors_against(model, outputs):
    """The absolute error of every logprob in the outputs."""
    pairs = [reported_and_expected(out, oracle_logits(model, all_tokens(out)).log_softmax(-1)) for out in outputs]
    reported, expected = torch.cat(pairs, dim=1)
    return (reported - expected).abs()
