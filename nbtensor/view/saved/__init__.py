"""A tape for a viewer that has no kernel to ask.

`prefetch` lists what a viewer may ask, `work` estimates what each answer costs, and `bundle` packs as many as
fit. `extension/src/hosts/saved/` reads a bundle.
"""
