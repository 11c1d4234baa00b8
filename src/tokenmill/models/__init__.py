"""One module a family, named as config.json's model_type, and the one loader that feeds them all.

A family's module has `build(config, weights) -> Decoder`, and `UNUSED`: the endings of tensors that its checkpoints
may hold but that play no part.
"""
