"""Splits a gradient by value, element, example, loss term and path. Start at `analysis.py`.

Take a direction: the gradient over its norm, or one element. Push it forward from the source, as a tangent.
Then *flow*, which is tangent × gradient, is conserved: over any cut between the source and the loss, it adds
up to direction · gradient. So one sweep splits that number in every way at once.

1. `question.py` finds the tensors and the passes that a question is about.
2. `graph.py` replays the forward pass, and tells which of autograd's nodes belong to which values.
3. `tangents.py` gets every tangent, by differentiating the backward pass by its seed.
4. `flows.py` multiplies and adds up. `checking.py` holds the replay to the recorded gradient.
5. `examples.py`, `terms.py`, `paths.py` and `zero.py` each read one answer from the flows.

The answers are plain data, in `results.py`. `differentiate.py` starts a new backward pass on a replay.
"""
