// Products on Intel's matrix tiles, over the same panels as every other instruction set.
#pragma once

#include "quantized_product.h"

namespace {

struct alignas(64) TileShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

// GCC's tile intrinsics do not tell the optimiser which memory they read and write.
TANDEM_INLINE void expose(const void* p) { asm volatile("" : : "r"(p) : "memory"); }

// Tiles 0 to 3 hold sums, 4 and 5 activations, 6 and 7 weights.
TANDEM_INLINE void shape_tiles(int rows, int depth_bytes) {
  TileShapes shapes;
  for (int tile = 0; tile < 8; tile++) {
    shapes.rows[tile] = tile < 6 ? rows : depth_bytes / 4;
    shapes.row_bytes[tile] = tile == 4 || tile == 5 ? depth_bytes : 64;
  }
  expose(&shapes);
  _tile_loadconfig(&shapes);
}

// Activations are rounded to bfloat16. Tiles round unlike vectors, so they serve every batch size.
void amx_bf16_product(const Panel& panel, const Inputs& x, float* sums) {
  constexpr int kRowBytes = kPanel * sizeof(float), kStepBytes = kBlock * kPanel * 2;
  const size_t stride = x.bfloat_stride * sizeof(uint16_t);
  shape_tiles(min(x.rows, 16), 64);
  for (int row = 0; row < x.rows; row += 32) {
    const bool tall = x.rows - row > 16;
    float *upper = sums + row * kPanel, *lower = upper + 16 * kPanel;
    expose(sums);
    _tile_loadd(0, upper, kRowBytes);
    _tile_loadd(1, upper + 16, kRowBytes);
    if (tall) {
      _tile_loadd(2, lower, kRowBytes);
      _tile_loadd(3, lower + 16, kRowBytes);
    }
    for (int k = 0; k < panel.depth; k += kBlock) {
      const uint8_t* weights = panel.streams + panel.offset(k / kBlock, kStepBytes);
      const size_t ahead = panel.offset(k / kBlock + 2, kStepBytes);
      if (row == 0)
        for (int i = 0; i < kStepBytes; i += kCacheLine) prefetch(panel.streams, ahead + i);
      _tile_loadd(4, x.bfloats + row * x.bfloat_stride + k, stride);
      _tile_loadd(6, weights, kRowBytes);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, weights + 64, kRowBytes);
      _tile_dpbf16ps(1, 4, 7);
      if (tall) {
        _tile_loadd(5, x.bfloats + (row + 16) * x.bfloat_stride + k, stride);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
      }
    }
    _tile_stored(0, upper, kRowBytes);
    _tile_stored(1, upper + 16, kRowBytes);
    if (tall) {
      _tile_stored(2, lower, kRowBytes);
      _tile_stored(3, lower + 16, kRowBytes);
    }
    expose(sums);
  }
  _tile_release();
}

// Whether the tiles took the product.
template <Type T>
TANDEM_INLINE bool amx_product(const Panel& panel, const Inputs& x, float* sums) {
  if constexpr (T == Type::BF16) amx_bf16_product(panel, x, sums);
  return T == Type::BF16;
}

}  // namespace
