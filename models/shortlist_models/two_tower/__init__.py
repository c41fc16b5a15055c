"""The two-tower trainer: the only code that imports PyTorch. `launch` is the way in."""
