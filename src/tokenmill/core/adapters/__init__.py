"""Adapters that are applied unmerged: from their files to the host's memory, and from there to the device's slots."""
