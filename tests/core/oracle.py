"""What transformers makes of the same tokens."""

import random
import statistics

import torch
import transformers

from tokenmill import SamplingParams

IS_VERSION_4 = transformers.__version__.startswith("4.")


def load_oracle(folder, dtype=torch.float32, device="cpu"):
    options = {"torch_dtype" if IS_VERSION_4 else "dtype": dtype}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options).to(device).eval()
    if has_experts(model) and hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")  # the others take only some sizes and dtypes
    return model


def has_experts(model):
    return any(name.endswith(".experts") for name, _ in model.named_modules())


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


def assert_errs_as_little(llm, exact, rounded, prompts, *, factor, max_tokens):
    """Against the float32 model `exact`, the engine's logprobs err at most `factor` times as much as `rounded`'s.

    Rounding turns a near tie in a router either way, in transformers too. That token's error then outweighs all
    others, and spreads through the rest of its sequence. So with experts, it goes by the median of medians.
    """
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, seed=0, logprobs=5, prompt_logprobs=5)
    ours, theirs = [], []
    for output in llm.generate(prompts, params, use_tqdm=False):
        truth, own = (oracle_logits(model, all_tokens(output)).log_softmax(-1) for model in (exact, rounded))
        reported, expected = reported_and_expected(output, truth)
        ours.append((reported - expected).abs())
        theirs.append((reported_and_expected(output, own)[1] - expected).abs())
    assert torch.cat(ours).isfinite().all()
    if has_experts(exact):
        ratio = statistics.median(mine.median() / other.median() for mine, other in zip(ours, theirs, strict=True))
    else:
        ratio = torch.cat(ours).mean() / torch.cat(theirs).mean()
    assert ratio <= factor
