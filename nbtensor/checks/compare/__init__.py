"""Where two recordings differ.

Start at `differences.compare`. `alignment` pairs their ops and values, and `closeness` judges each pair.
"""
