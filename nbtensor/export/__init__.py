"""A recording as pictures, in the viewer's look and with no browser.

A scene becomes a `picture` of cards and links, which `grid` and `layout` place once. The `painter` turns each
`moment` into plain `shapes`, and one of the `formats` writes those. `files` says which steps go where.
"""
