"""Prompts in, outputs out.

    prompt, params --Intake--> Request --its jobs--> engine --updates--> Reply --> RequestOutput

`local.py` runs an engine in this process, and `remote.py` one or more replicas in others; `blocking.py` gives those the
methods of `local.py`. `LLM` and `LLMEngine` stand on either of the two, and `AsyncLLM` and the server on `remote.py`.
Only `local.py` touches an engine itself. The rest works in a process that has no torch.
"""
