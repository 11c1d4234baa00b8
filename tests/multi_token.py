"""Qwen3.5's multi-token head in plain torch, from transformers' own layers, and checkpoints that have one."""

import copy

import torch
from torch import nn

from tests.checkpoints import tiny_model, write_checkpoint


class Head(nn.Module):
    """Its parameters have the names that they have below `mtp.`, and are random."""

    def __init__(self, text_model):
        super().__init__()
        layer = next(each for each in text_model.layers if hasattr(each, "self_attn"))
        size, generator = text_model.config.hidden_size, torch.Generator().manual_seed(1)
        self.fc, self.layers = nn.Linear(2 * size, size, bias=False), nn.ModuleList([copy.deepcopy(layer)])
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            setattr(self, name, copy.deepcopy(text_model.norm))
        for parameter in self.parameters():
            spread = 0.2 if parameter.ndim == 1 else 1.3 * parameter.shape[-1] ** -0.5
            parameter.data = (spread * torch.randn(parameter.shape, generator=generator)).bfloat16().float()

    def forward(self, embeddings, states, rotary):
        joined = self.fc(torch.cat([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)], -1))
        length = joined.shape[1]
        angles = rotary(joined, torch.arange(length).expand(3, 1, -1))
        mask = torch.full((length, length), -torch.inf).triu(1)[None, None]
        return self.norm(self.layers[0](joined, angles, attention_mask=mask))


class WithHead:
    def __init__(self, family, folder, *, often_right=False, **overrides):
        """With `often_right`, both the head and the model go mostly by the last token."""
        self.model = tiny_model(family, **overrides)
        self.text = getattr(self.model.model, "language_model", self.model.model)
        self.text.config._experts_implementation = "eager"
        self.head = Head(self.text)
        if often_right:
            size = self.text.config.hidden_size
            self.text.embed_tokens.weight.data *= 32
            self.head.fc.weight.data = torch.cat([4 * torch.eye(size), self.head.fc.weight.data[:, size:] / 2], 1)
            self.head.pre_fc_norm_embedding.weight.data.zero_()
            self.head.norm.load_state_dict(self.text.norm.state_dict())
        self.tensors = self.model.state_dict() | self.head.state_dict(prefix="mtp.")
        self.folder = write_checkpoint(folder, self.model.config, self.tensors)

    @torch.no_grad()
    def draft_logits(self, token_ids, drafts):
        """Row i is for drafts[i], given the tokens and the drafts before it."""
        states = self.text(torch.tensor([token_ids[:-1]]), use_cache=False).last_hidden_state
        for count in range(len(drafts)):
            embeddings = self.text.embed_tokens(torch.tensor([[*token_ids[1:], *drafts[:count]]]))
            states = torch.cat([states, self.head(embeddings, states, self.text.rotary_emb)[:, -1:]], 1)
        return self.model.lm_head(states[0, -len(drafts) :])
