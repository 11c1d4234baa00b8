"""Beam search by vLLM's rules, in the plainest way: whole sequences, no early end, and nothing shared."""


def plain_search(logprobs_after, prompt, width, max_tokens, stops=(), length_penalty=1.0):
    """The best first, each as its new tokens and their log-probability. `logprobs_after` takes a list of sequences."""
    beams, stopped = [([], 0.0)], []
    for _ in range(max_tokens):
        going = []
        for (tokens, so_far), logprobs in zip(beams, logprobs_after([prompt + each for each, _ in beams]), strict=True):
            for token in sorted(range(len(logprobs)), key=lambda token: -logprobs[token])[: 2 * width]:
                (stopped if token in stops else going).append(([*tokens, token], so_far + logprobs[token]))
        beams = sorted(going, key=lambda beam: -beam[1])[:width]

    def score(beam):
        return beam[1] / (len(prompt) + len(beam[0]) - (beam[0][-1] in stops)) ** length_penalty

    return sorted(stopped + beams, key=score, reverse=True)[:width]
