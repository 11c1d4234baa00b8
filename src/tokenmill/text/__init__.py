"""Text to token ids and back: the tokenizer, chat templates, the detokenizer and stop strings."""
