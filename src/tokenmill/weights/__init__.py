"""Reading the tensors of a checkpoint."""
