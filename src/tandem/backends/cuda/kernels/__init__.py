"""Triton kernels. Each file opens with its shapes, its layout and why it is fast."""
