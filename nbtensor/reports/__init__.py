"""Results as text, HTML tables and matplotlib plots."""
