"""Models after a step of training, and what tells two engines apart."""

import copy

import torch

from tests.core.oracle import random_prompts
from tokenmill import SamplingParams

PROMPTS = random_prompts([37, 5])


def stepped(model, only=lambda name: True):
    """A copy, in which those parameters have moved."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if only(name):
                parameter += 0.03 * torch.randn(parameter.shape, generator=generator)
    return model


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


def push(llm, model):
    """As TRL does: one tensor a call, which is then overwritten."""
    for name, parameter in model.named_parameters():
        buffer = parameter.detach().clone()
        llm.load_weights([(name, buffer)])
        buffer.fill_(7)


def answers(llm, prompts=PROMPTS, **options):
    """Every logprob that decoding gives, to the bit. It leaves the prompts in the prefix cache."""
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=5)
    outputs = llm.generate(prompts, params, use_tqdm=False, **options)
    return [[{token: each.logprob for token, each in step.items()} for step in o.outputs[0].logprobs] for o in outputs]


def recordings(llm):
    recorder = llm._local._engine.runner._devices_recorder
    return dict(getattr(recorder, "_recorded", None) or getattr(recorder, "_graphs", {}))


def check_every_way(start, before, after, folder, answers=answers):
    """An engine that started from `before` equals a fresh one on whichever model it was last given."""
    old, new = saved(before, folder / "old"), saved(after, folder / "new")
    llm, expected = start(old), answers(start(new))
    original = answers(llm)
    assert original != expected
    push(llm, after)
    assert answers(llm) == expected
    llm.sleep(level=2)
    llm.wake_up()
    llm.load_weights(old)
    assert answers(llm) == original
    llm.sleep(level=2)
    llm.wake_up(["weights"])
    llm.load_weights(after.named_parameters())
    llm.wake_up(["kv_cache"])
    assert answers(llm) == expected
    llm.sleep()
    llm.wake_up()
    assert answers(llm) == expected
    llm.load_weights(before.state_dict())
    assert answers(llm) == original
    return llm
