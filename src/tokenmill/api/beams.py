"""A search's choices as `LLM.beam_search` returns them."""

from tokenmill.beams import BeamSearchOutput, BeamSearchSequence
from tokenmill.outputs import RequestOutput
from tokenmill.text.tokenizer import Tokenizer


def as_beam_output(output: RequestOutput, tokenizer: Tokenizer | None) -> BeamSearchOutput:
    sequences = []
    for choice in output.outputs:
        tokens = output.prompt_token_ids + choice.token_ids
        sequences.append(
            BeamSearchSequence(
                tokens=tokens,
                logprobs=choice.logprobs or [],
                lora_request=output.lora_request,
                cum_logprob=choice.cumulative_logprob or 0.0,
                text=tokenizer.decode(tokens) if tokenizer else None,
                finish_reason=choice.finish_reason,
                stop_reason=choice.stop_reason,
            )
        )
    return BeamSearchOutput(sequences)
