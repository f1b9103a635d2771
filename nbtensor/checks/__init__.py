"""Checks of gradients: against finite differences, against another tape, or against a student's answers."""
