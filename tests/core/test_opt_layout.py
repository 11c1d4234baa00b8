"""A folder laid out as facebook/opt-125m is: a pickle, vocab.json with merges.txt, and a config from transformers 4."""

import json

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

from tests.checkpoints import tiny_model
from tests.core.oracle import errors_against
from tokenmill import LLM, SamplingParams

PROMPTS = ["Hello, my name is", "The future of AI is"]
CONFIG = {
    "_name_or_path": "facebook/opt-125m",
    "activation_function": "relu",
    "architectures": ["OPTForCausalLM"],
    "bos_token_id": 2,
    "do_layer_norm_before": True,
    "eos_token_id": 2,
    "ffn_dim": 136,
    "hidden_size": 96,
    "layerdrop": 0.0,
    "max_position_embeddings": 256,
    "model_type": "opt",
    "num_attention_heads": 6,
    "num_hidden_layers": 2,
    "pad_token_id": 1,
    "prefix": "</s>",
    "torch_dtype": "float16",
    "transformers_version": "4.21.0.dev0",
    "vocab_size": 331,
    "word_embed_proj_dim": 96,
}


def test_the_quick_start_on_a_folder_like_opt_125m(tmp_path, device):
    model = tiny_model("opt")
    torch.save({name: tensor.half() for name, tensor in model.state_dict().items()}, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(
        PROMPTS * 2, vocab_size=300, special_tokens=["<s>", "<pad>", "</s>", "<unk>"], show_progress=False
    )
    bpe.save_model(str(tmp_path))
    special = {f"{kind}_token": {"content": "</s>", "__type": "AddedToken"} for kind in ("bos", "eos", "unk")}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(special | {"add_bos_token": True, "pad_token": "<pad>"}))

    llm = LLM(model=str(tmp_path), device=device, max_num_seqs=4)
    outputs = llm.generate(PROMPTS, SamplingParams(temperature=0.8, top_p=0.95, logprobs=1))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        assert output.prompt_token_ids == [2, *tokenizer(prompt, add_special_tokens=False).input_ids]
        assert output.outputs[0].text == tokenizer.decode(output.outputs[0].token_ids, skip_special_tokens=True)
    assert errors_against(model, outputs).max() < 0.05
