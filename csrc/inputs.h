// Room for activations, converted to the forms in which matrices read them.
#pragma once

#include "matrix.h"

namespace tandem {

// Grows as needed, and then forgets what it held.
class Scratch {
 public:
  uint8_t* take(size_t bytes) {
    if (bytes > size_) memory_ = reserve(bytes), size_ = bytes;
    return memory_.get();
  }

 private:
  Memory memory_;
  size_t size_ = 0;
};

// What a set of matrices with one input width needs of `Inputs`.
struct InputForms {
  explicit InputForms(int width) : width(width), depth(round_up(width, kBlock)) {}

  void serve(const Kernels& kernels, const Matrix& matrix) {
    require_equal("a matmul's input width", width, matrix.inputs);
    matrix.check_layout(kernels.layout);
    const bool rounded = matrix.type == Type::BF16 && kernels.bf16_inputs;
    bool& unquantized = matrix.type == Type::I16 ? ints : rounded ? bfloats : slices;
    (format_of(matrix.type).quantized() ? blocks : unquantized) = true;
    headroom |= kernels.layout.needs_headroom(matrix.type);
  }

  // Always whole cache lines.
  size_t bytes(int rows) const {
    return int_bytes(rows) + slice_bytes(rows) + block_bytes(rows) +
           bfloats * sizeof(uint16_t) * round_up(rows, 16) * depth;
  }

  Inputs at(uint8_t* start, int rows) const {
    uint8_t *const second = start + int_bytes(rows), *const third = second + slice_bytes(rows);
    return {rows,
            slices ? (float*)second : nullptr,
            blocks ? (InputBlock*)third : nullptr,
            bfloats ? (uint16_t*)(third + block_bytes(rows)) : nullptr,
            ints ? (IntSlice*)start : nullptr,
            headroom};
  }

  int width, depth;
  bool slices = false, blocks = false, bfloats = false, ints = false, headroom = false;

 private:
  size_t int_bytes(int rows) const {
    return ints * sizeof(IntSlice) * rows * ceil_div(depth, kMaxSlice);
  }
  size_t slice_bytes(int rows) const {
    return slices * sizeof(float) * rows * round_up(depth, kMaxSlice);
  }
  size_t block_bytes(int rows) const {
    return blocks * sizeof(InputBlock) * (size_t(round_up(rows, 8)) * (depth / kBlock) + 16);
  }
};

// Rows are taken in chunks of even size, which stay in cache while the panels go by.
inline int chunk_rows(int rows) {
  return round_up(ceil_div(rows, ceil_div(rows, kMaxMatmulRows)), 16);
}

}  // namespace tandem
