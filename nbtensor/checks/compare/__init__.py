"""Where two recordings differ: `alignment` pairs their parts, and `closeness` judges each pair."""
