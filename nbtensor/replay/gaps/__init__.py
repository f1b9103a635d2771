"""What the program did off the tape, and which changes a replay must therefore refuse.

A replay repeats the ops, and not the Python between them. Wherever that Python made something of a tensor,
the tape has only the outcome for the recorded numbers. `guards.py` stops a replay that would reuse such an
outcome for other numbers. To tell that from mere logging, `flow.py` follows variables through the source.
"""
