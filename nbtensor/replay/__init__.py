"""Runs recorded ops again, on copies. No other layer calls a recorded function."""
