"""The step loop and the executor."""
