"""A tape's copies of tensors: making them within a budget, and telling whether one is still current."""
