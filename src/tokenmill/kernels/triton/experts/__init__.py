"""A mixture of experts. Every count stays on the device, so the host plans nothing and any routing can be captured.

A *pair* is a token and one of its experts, and is numbered token * num_chosen + place, best expert first. The experts'
activations have a row for each pair.
"""
