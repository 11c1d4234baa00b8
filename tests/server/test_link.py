"""Jobs reach the engine's process as they left the front."""

from tokenmill import link
from tokenmill.plan import Job, LogitEdits, Sampling


def test_what_jobs_share_crosses_once():
    many = range(1000, 3000)
    prompt, edits, stops = list(many), LogitEdits(tuple(many), dict.fromkeys(many, 1.0)), frozenset(many)
    jobs = [Job(number, prompt, 5, Sampling(seed=number, edits=edits), stops) for number in range(100)]
    jobs.insert(50, Job(100, [7], 1, priority=-1, cache_salt=b"salt", adapter=b"digest"))

    data, inbox = link.frame(link.Add.of(jobs)), link.Inbox(link.Command)
    inbox.feed(data)
    (command,) = inbox
    first, *_, last = arrived = list(command.jobs())
    assert arrived == jobs and len(data) < 2 * len(link.frame(link.Add.of(jobs[:1])))
    assert first.prompt_token_ids is last.prompt_token_ids and first.sampling.edits is last.sampling.edits
