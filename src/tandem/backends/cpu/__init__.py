"""Native kernels for the CPU. The C++ is in csrc/; nothing here needs torch."""
