"""The chain rule at one op, in the user's names and numbers.

Start at `explain.explain`. It looks the op up in `registry`, runs the rule in `evaluation`, checks the result
against torch's in `agreement`, and writes it up in `closed_form`, or in `general` if no rule fits.
All the calculus is in `rules/`: to add a rule, see docs/chain-rule.md.
"""
