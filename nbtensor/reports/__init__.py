"""Results as text, HTML tables and matplotlib plots, with a module for each kind of result.

`text` is the simplest: it makes `str(tape)`. The HTML is in `templates/`.
"""
