"""Decides what each step computes and which blocks hold it. It sees token ids only, and never imports torch."""
