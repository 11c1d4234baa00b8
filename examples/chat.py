"""Hold a conversation. The second turn finds the first in the prefix cache."""

from tokenmill import LLM, SamplingParams

llm = LLM(model="HuggingFaceTB/SmolLM2-135M-Instruct")
params = SamplingParams(temperature=0, max_tokens=40)

messages = [{"role": "system", "content": "You are a geography teacher. Answer in one short sentence."}]
for question in ["What is the capital of France?", "Which river runs through that city?"]:
    messages.append({"role": "user", "content": question})
    (output,) = llm.chat(messages, params, use_tqdm=False)
    answer = output.outputs[0].text
    messages.append({"role": "assistant", "content": answer})
    print(f"{question}\n  {answer}\n  ({output.num_cached_tokens} of {len(output.prompt_token_ids)} tokens cached)")
