"""What `make run` runs: two prompts through a small model."""

import sys

from tokenmill import LLM, SamplingParams
from tokenmill.config.hub import HubError
from tokenmill.errors import TokenmillError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FALLBACK = "openai-community/gpt2"


def main() -> None:
    try:
        llm = LLM(model=MODEL)
    except HubError as error:
        print(f"{error}\nUsing {FALLBACK} in place of {MODEL}.", file=sys.stderr)
        llm = LLM(model=FALLBACK)
    params = SamplingParams(temperature=0.8, top_p=0.95, max_tokens=48)
    for output in llm.generate(["Hello, my name is", "The future of AI is"], params):
        print(f"\n{output.prompt}{output.outputs[0].text}")


if __name__ == "__main__":
    try:
        main()
    except TokenmillError as error:
        sys.exit(str(error))
