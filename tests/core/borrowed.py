"""Any causal language model of transformers, shrunk and random."""

from pathlib import Path

import torch
import transformers

from tests.checkpoints import VOCAB_SIZE
from tests.core.oracle import errors_against, random_prompts
from tokenmill import SamplingParams

# Each small value, with the entries that get it where a config has them.
SIZES = {
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
    96: """intermediate_size ffn_dim ffn_hidden_size n_inner decoder_ffn_dim intermediate_size_mlp
        dense_intermediate_size""",
    64: "hidden_size n_embd d_model word_embed_proj_dim embedding_size emb_dim",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        kv_lora_rank q_lora_rank global_head_dim""",
    21: "sliding_window sliding_window_size attention_chunk_size window_size",
    16: "head_dim qk_nope_head_dim v_head_dim hidden_size_per_layer_input kv_channels",
    8: "qk_rope_head_dim rotary_dim",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads n_head n_heads num_heads
        decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num""",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k eos_token_id",
    1: "n_shared_experts n_group topk_group first_k_dense_replace bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
SMALL = {name: value for value, names in SIZES.items() for name in names.split()}
FOR_EACH_LAYER = ("layer_types", "mlp_layer_types", "no_rope_layers", "activation_sparsity_pattern")
MAX_PARAMETERS = 30_000_000


def _shrunk(values):
    small = {name: _shrunk(value) for name, value in values.items() if isinstance(value, dict) and "config" in name}
    small |= {name: SMALL[name] for name in values.keys() & SMALL.keys()}
    if "kv_lora_rank" in values:
        small |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in values else {})
    for name in FOR_EACH_LAYER:
        if isinstance(kinds := values.get(name), list) and kinds:
            small[name] = (list(dict.fromkeys(kinds)) * 4)[:4]
    small |= {"is_decoder": True} if "is_decoder" in values else {}
    return small | {name: values[name] for name in ("model_type",) if name in values}


def shrunk_model(model_type, **overrides):
    values = _shrunk(transformers.AutoConfig.for_model(model_type).to_dict()) | {"model_type": model_type}
    config = transformers.AutoConfig.for_model(**values | overrides)
    with torch.device("meta"):
        assert transformers.AutoModelForCausalLM.from_config(config).num_parameters() < MAX_PARAMETERS, "too large"
    with torch.random.fork_rng([]):
        torch.manual_seed(0)  # some vectors start out random
        model, generator = transformers.AutoModelForCausalLM.from_config(config), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            is_matrix = parameter.ndim >= 2
            parameter.copy_(noise * min(parameter.shape[-2:]) ** -0.5 if is_matrix else parameter + 0.2 * noise)
            parameter.copy_(parameter.bfloat16())
    return model.eval()


def shrunk_checkpoint(model_type, folder, **overrides):
    shrunk_model(model_type, **overrides).save_pretrained(folder)
    return Path(folder)


def worst_error(llm, oracle, **options):
    """Of any logprob, in sequences that share steps and run well past the window."""
    params = SamplingParams(max_tokens=6, ignore_eos=True, seed=0, logprobs=3, prompt_logprobs=3)
    return errors_against(oracle, llm.generate(random_prompts([61, 5, 30]), params, use_tqdm=False, **options)).max()
