"""Runs the user's code again without changing their tensors, modules or random generators.

Start at `substitution.py`, the function mode that gives torch other tensors than the code passed. It is used
by a replay (`isolation.py`), by `nt.trace` (`traced_call.py`) and by gradient checks (`on_copies.py`,
and `float64.py`).
"""
