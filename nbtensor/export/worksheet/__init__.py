"""`tape.worksheet`: a backward pass as an exercise on paper, and its answer key.

`exercise` says what is given and what is asked. `sections` and `graph` draw that, and `paper` makes pages.
"""
