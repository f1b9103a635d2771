"""What every layer needs. It knows torch, and nothing of tapes."""
