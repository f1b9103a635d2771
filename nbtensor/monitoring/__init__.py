"""Measures a training loop, step by step. Start at `steps.py`."""
