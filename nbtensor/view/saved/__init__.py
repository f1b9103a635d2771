"""A tape for a viewer that has no kernel to ask.

`wishes` lists what a viewer may ask, `bundle` packs as many answers as fit, and `outputs` puts that in a
notebook beside a picture. `extension/src/hosts/saved/` reads a bundle.
"""
