"""A recording as a scene for the viewer, and as text."""
