"""Rank texts by how likely the model finds them."""

import math

from tokenmill import LLM, SamplingParams

llm = LLM(model="HuggingFaceTB/SmolLM2-135M-Instruct")
texts = ["The capital of France is Paris.", "The capital of France is Lyon.", "France of capital The Paris is."]

for output in llm.generate(texts, SamplingParams(prompt_logprobs=0, max_tokens=1)):
    # Nothing predicts the first token, so it has no score.
    scored = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    logprobs = [position[token_id].logprob for token_id, position in scored]
    print(f"perplexity {math.exp(-sum(logprobs) / len(logprobs)):8.1f}  {output.prompt}")
