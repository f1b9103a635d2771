"""Reads the user's source and variables, to find where a call was written and what its tensors are called."""
