"""The blocks that models are made of. Each holds its weights and calls the kernels."""
