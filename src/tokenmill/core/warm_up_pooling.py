"""As warm_up.py, for an engine that pools."""

from tokenmill.core.engine import Engine
from tokenmill.plan import Job
from tokenmill.pooled import Pooling

STEPS = ((1, 4), (1, 24), (1, 60), (1, 120), (2, 120), (4, 250), (64, 500))  # prompts, and the tokens of each


def warm_up_pooling(engine: Engine) -> None:
    pooler = engine.pooler
    assert pooler is not None
    pooling = Pooling(pooler.tasks[0], True, pooler.width)
    for count, length in STEPS:
        prompt = [0] * min(length, engine.max_model_len)
        for job_id in range(count):
            engine.add(Job(job_id, prompt, 1, cache_salt=b"%d %d" % (length, job_id), pooling=pooling))
        while engine.has_work:
            engine.step()
    engine.reset()
