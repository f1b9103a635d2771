"""Stops a program between two steps, on a thread of its own, and edits what it is about to use."""
