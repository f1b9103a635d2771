"""The print renderer, which draws a recording with no browser, and the formats that a tape exports to.

A scene becomes a `picture` of cards and links, which `grid` and `layout` place once. The `painter` turns each
`moment` into plain `shapes`, and one of the `formats` writes those. `files` says which steps go where.
The cards, links and numbers are the viewer's (tests/export/renderers.json pins that). The look may differ.
"""
