"""Continue a batch of prompts."""

from tokenmill import LLM, SamplingParams

llm = LLM(model="HuggingFaceTB/SmolLM2-135M-Instruct")
prompts = ["Hello, my name is", "The future of AI is"]
for output in llm.generate(prompts, SamplingParams(temperature=0.8, top_p=0.95)):
    print(output.prompt, output.outputs[0].text, sep="")
