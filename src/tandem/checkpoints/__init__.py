"""Reading models from disk and from the hub."""
