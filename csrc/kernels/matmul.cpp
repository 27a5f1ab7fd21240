// Compiled once for each instruction set, as kernels.cpp is.
#include "matmul.h"

#include "float_matmul.h"
#include "int16_matmul.h"
#include "quantized_matmul.h"
#ifdef TANDEM_BFLOATS
#include "bf16_matmul.h"
#endif
#ifdef TANDEM_AMX
#include "amx_matmul.h"
#endif

namespace tandem::TANDEM_SET {

void multiply(const Panel& panel, const Inputs& x, float* sums) {
  for (int row = 0; row < x.rows; row++)
    __builtin_memcpy(sums + row * kPanel, panel.bias, kPanel * sizeof(float));
  with_type(panel.type, [&]<Type T>() {
#ifdef TANDEM_AMX
    if (amx_matmul<T>(panel, x, sums)) return;
#elif defined(__AVX512BF16__)
    if constexpr (T == Type::BF16) return bf16_matmul(panel, x, sums);
#endif
    if constexpr (format_of(T).quantized()) {
      quantized_matmul<T>(panel, x, sums);
    } else if constexpr (T == Type::I16) {
      int16_matmul(panel, x, sums);
    } else {
      float_matmul<T>(panel, x, sums);
    }
  });
}

void read_output(const Panel& panel, int output, float* weights) {
  with_type(panel.type, [&]<Type T>() {
    if constexpr (format_of(T).quantized()) {
      read_quantized_output<T>(panel, output, weights);
    } else if constexpr (T != Type::I16) {
      read_float_output<T>(panel, output, weights);
    }
  });
}

void convert(const float* x, int first, int count, const Inputs& inputs, int row) {
  if (inputs.slices) to_slices(x, first, count, inputs.slices, row, inputs.rows);
  if (inputs.ints) to_ints(x, count, inputs.ints + row, inputs.rows);
  if (inputs.blocks)
    to_blocks(x, count, inputs.blocks + size_t(first / kBlock) * inputs.rows + row, inputs.rows,
              inputs.headroom);
#ifdef TANDEM_BFLOATS
  if (inputs.bfloats) to_bfloats(x, first, count, inputs.bfloats, row, inputs.rows);
#endif
}

}  // namespace tandem::TANDEM_SET
