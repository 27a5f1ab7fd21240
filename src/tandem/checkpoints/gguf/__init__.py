"""llama.cpp's single-file format, presented as if it were the checkpoint it was made from."""
