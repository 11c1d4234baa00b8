"""The router alone, on invented jobs."""

import itertools
import random
from collections import Counter

import pytest

from tokenmill.api.routing.prefixes import RecentPrefixes, extended, marks_of
from tokenmill.api.routing.router import Router
from tokenmill.plan import Beams, Job, Limits

BLOCK = 16
_ids = itertools.count()


def make_router(count=2, num_blocks=10_000, **limits):
    return Router([Limits(8192, 256, 2048, num_blocks, BLOCK, **limits)] * count)


def text(length, seed=None):
    return random.Random(next(_ids) if seed is None else seed).choices(range(30_000), k=length)


def job(prompt, max_tokens=200, **fields):
    return Job(next(_ids), prompt, max_tokens, **fields)


def served(router, prompt, output=(), pinned=None, **fields):
    """The replica of a request that runs to its end."""
    request = job(prompt, **fields)
    replica = router.place([request], pinned=pinned)
    router.finished(request.id, list(output))
    return replica


def occupy(router, replica, count):
    for _ in range(count):
        router.place([job(text(8))], pinned=replica)


@pytest.mark.parametrize("count", [2, 3, 8])
@pytest.mark.parametrize("system_tokens", [0, 200, 4000, 30_000])
def test_a_burst_with_one_system_prompt_spreads_evenly(count, system_tokens):
    router, system = make_router(count), text(system_tokens)
    shares = Counter(router.place([job(system + text(20))]) for _ in range(8 * count))
    assert sorted(shares) == list(range(count)) and max(shares.values()) - min(shares.values()) <= 1


def test_a_burst_spreads_although_one_replica_has_its_system_prompt():
    router, system = make_router(), text(500)
    served(router, system + text(20))
    shares = Counter(router.place([job(system + text(20))]) for _ in range(32))
    assert abs(shares[0] - shares[1]) <= 2


@pytest.mark.parametrize(("num_others", "expected"), [(4, 1), (40, 0)])
def test_the_next_turn_follows_the_last_reply_unless_that_replica_is_much_busier(num_others, expected):
    router, question, reply = make_router(), text(10), text(500)
    served(router, question, reply, pinned=1)
    occupy(router, 1, num_others)
    assert served(router, question + reply + text(30)) == expected


def test_questions_about_one_document_stay_together_while_all_are_busy():
    router = make_router(4)
    for replica in range(4):
        occupy(router, replica, 20)
    documents = [text(3000) for _ in range(8)]
    homes = [{router.place([job(document + text(20))]) for _ in range(8)} for document in documents]
    assert Counter(home for (home,) in homes) == dict.fromkeys(range(4), 2)


@pytest.mark.parametrize("change", ["none", "salt", "adapter", "reset", "eviction", "no cache"])
def test_a_prefix_draws_only_where_it_could_be_cached(change):
    router, prompt = make_router(num_blocks=100, prefix_caching=change != "no cache"), text(800)
    served(router, prompt, pinned=1)
    occupy(router, 1, 1)
    if change == "reset":
        router.forget_prefixes(1)
    if change == "eviction":
        served(router, text(1700), pinned=1)
    fields = {"salt": {"cache_salt": b"other"}, "adapter": {"adapter": b"other"}}.get(change, {})
    assert served(router, prompt, **fields) == (change == "none")


def test_a_long_prompt_has_few_marks_and_loses_little_between_them():
    prompt, known = text(2**17), RecentPrefixes(2**18)
    marks = marks_of(job(prompt), BLOCK)
    assert len(marks) < 140 and extended(marks_of(job(prompt[:5000]), BLOCK), prompt, BLOCK) == marks
    known.add(marks)
    for shared in (0, 15, 16, 700, 100_000):
        found = known.longest(marks_of(job(prompt[:shared] + text(50)), BLOCK)).length
        assert shared - max(BLOCK, shared / 16) <= found <= shared


@pytest.mark.parametrize("seed", range(20))
def test_any_traffic_keeps_the_books_and_bounds_the_imbalance(seed):
    rng, num_blocks = random.Random(seed), 60
    live = list(range(rng.randint(2, 5)))
    router, running, histories = make_router(len(live), num_blocks), {}, [[]]
    for _ in range(300):
        action = rng.random()
        if action < 0.5:
            prompt = rng.choice(histories)[:600] + text(rng.randint(1, 100), rng.random())
            jobs = [job(prompt, rng.randint(1, 500)) for _ in range(rng.choice([1, 1, 3]))]
            pinned = rng.choice(live) if rng.random() < 0.1 else None
            loads = {replica: router._accounts[replica].load for replica in live}
            replica = router.place(jobs, pinned=pinned)
            assert replica == pinned or (pinned is None and loads[replica] <= min(loads.values()) + 8 * len(prompt))
            running |= {each.id: (replica, prompt) for each in jobs}
        elif action < 0.6 and running:
            router.started(rng.choice(list(running)))
        elif action < 0.98 and running:
            job_id, output = rng.choice(list(running)), text(rng.randint(0, 80), rng.random())
            router.finished(job_id, output)
            histories.append(running.pop(job_id)[1] + output)
        elif action < 0.995:
            router.forget_prefixes(rng.choice(live))
        elif len(live) > 1:
            router.remove(live.pop(rng.randrange(len(live))))
            running = {job_id: each for job_id, each in running.items() if each[0] in live}
        busy = {replica for replica, _ in running.values()}
        for replica, account in router._accounts.items():
            assert len(account.prefixes) <= num_blocks and (account.load > 0) == (replica in busy)
    for job_id in running:
        router.finished(job_id, [])
    assert not (router._placed or router._crowds or any(each.load for each in router._accounts.values()))


def test_a_search_that_may_be_running_holds_back_no_other_prompt():
    router = make_router()
    router.place([job(text(4000))], pinned=0)
    router.place([job(text(4000), beams=Beams((0,), width=4))], pinned=1)
    assert (router.prompt_work(0), router.prompt_work(1)) == (4000, 0)
