"""What programs written for vLLM reach for, and the rest of Tokenmill has no use for."""
