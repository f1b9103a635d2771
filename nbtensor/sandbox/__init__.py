"""Runs the user's code again without changing their tensors, modules or random generators."""
