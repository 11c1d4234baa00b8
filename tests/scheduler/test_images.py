"""Images in the scheduler, on the make-believe device."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.scheduler.make_believe import Loop, check_scenario, windowed_scenarios
from tokenmill.plan import Image, Job, Limits, PlacedImage


def placed(start, num_tokens, digest=b"a"):
    return PlacedImage(start, Image(digest, b"", 1, num_tokens, 1, (), ()))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(windowed_scenarios(), st.integers(2, 12), st.integers(0, 3), st.integers(0, 2))
def test_every_job_ends_and_no_chunk_ends_within_a_whole_image(scenario, size, start, num_spare):
    limits, depth, actions = scenario
    tokens = max(limits.max_num_batched_tokens, size)
    limits = replace(limits, whole_image_tokens=size, max_num_batched_tokens=tokens, switch_length=None)
    limits = replace(limits, num_blocks=-(-limits.pages_for(limits.max_model_len) // limits.num_groups) + num_spare)

    def with_images(job):
        starts = range(start, len(job.prompt_token_ids) - size + 1, size)
        return replace(job, images=tuple(placed(each, size) for each in starts))

    loop = check_scenario(limits, depth, [with_images(each) if isinstance(each, Job) else each for each in actions])
    for chunk in (chunk for plan in loop.device.plans for chunk in plan.chunks):
        assert not any(first < chunk.end < first + size for first, _ in chunk.job.images)


def test_an_image_tells_prompts_apart_from_its_own_block_on():
    loop, token_ids = Loop(Limits(32, 4, 32, 32, 4)), [1] * 21
    for job_id, images in enumerate([(placed(9, 6),), (placed(9, 6),), (placed(9, 6, b"b"),), (placed(10, 6),), ()]):
        loop.run(Job(job_id, token_ids, 1, images=images))
    assert [loop.num_cached(job_id) for job_id in range(5)] == [0, 20, 8, 8, 8]
