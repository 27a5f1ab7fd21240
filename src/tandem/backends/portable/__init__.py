"""Plain PyTorch on any torch device: the readable reference for the other backends."""
