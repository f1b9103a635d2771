"""Derivatives through a tape (`gradient`, `jacobian`, `jvp`), and backward rules of the user's own."""
