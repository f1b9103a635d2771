"""Torch calls and autograd hooks, turned into a recording. The only layer that touches torch's internals.

While the program runs, `recorder` and `passes` append raw entries to a `log` and do little else.
On first read, `builder` works out names, sources and contributions from them.
"""
