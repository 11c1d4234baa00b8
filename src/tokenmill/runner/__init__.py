"""Runs plans on one device: a plan into tensors, the recorded body and head, logit edits and scores."""
