"""Prompts in, outputs out.

    prompt, params --Intake--> Request --its jobs--> engine --updates--> Reply --> RequestOutput

Only `local.py` touches an engine. The rest works in a process that has no torch.
"""
