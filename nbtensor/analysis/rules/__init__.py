"""The built-in chain rules. Importing this package registers them."""
