"""The engine reports on jobs. Some measures are of requests, which have a job for each choice."""

from tokenmill.api.observer import JobProgress


class FinishedChoices:
    """Keeps a request's finished choices until the last has come."""

    def __init__(self) -> None:
        self._by_first_job: dict[int, list[JobProgress]] = {}  # clients choose request ids, and may repeat them

    def add(self, progress: JobProgress) -> list[JobProgress] | None:
        """All of the request's choices, if this one completes it."""
        jobs = progress.request.jobs
        finished = self._by_first_job.setdefault(jobs[0].id, [])
        finished.append(progress)
        return self._by_first_job.pop(jobs[0].id) if len(finished) == len(jobs) else None
