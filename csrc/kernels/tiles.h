// The inner loop of every float product: a tile of Rows x Width vectors of sums, held in registers
// while the inputs go by in order. How rows fall into tiles changes no sum's order.
#pragma once

#include "vectors.h"

namespace {

template <int Rows, int Width>
struct Tile {
  Floats sums[Rows][Width];

  TANDEM_INLINE void read(const float* p, size_t stride) {
    UNROLLED for (int r = 0; r < Rows; r++) {
      UNROLLED for (int v = 0; v < Width; v++) sums[r][v] = load(p + r * stride + v * kLanes);
    }
  }

  TANDEM_INLINE void write(float* p, size_t stride) const {
    UNROLLED for (int r = 0; r < Rows; r++) {
      UNROLLED for (int v = 0; v < Width; v++) store(p + r * stride + v * kLanes, sums[r][v]);
    }
  }

  // Adds x[r * stride] * weight(v). Whichever side is shorter waits in the spare registers.
  template <class Weight>
  TANDEM_INLINE void add(const float* x, size_t stride, Weight weight) {
    if constexpr (Rows < Width) {
      Floats inputs[Rows];
      UNROLLED for (int r = 0; r < Rows; r++) inputs[r] = repeat(x[r * stride]);
      UNROLLED for (int v = 0; v < Width; v++) {
        Floats w = weight(v);
        UNROLLED for (int r = 0; r < Rows; r++) sums[r][v] = multiply_add(inputs[r], w, sums[r][v]);
      }
    } else {
      Floats w[Width];
      UNROLLED for (int v = 0; v < Width; v++) w[v] = weight(v);
      UNROLLED for (int r = 0; r < Rows; r++) {
        Floats input = repeat(x[r * stride]);
        UNROLLED for (int v = 0; v < Width; v++) sums[r][v] = multiply_add(input, w[v], sums[r][v]);
      }
    }
  }
};

// Few rows get a wider tile, so that there are enough independent sums to hide their latency.
constexpr int tile_width(int rows) { return 2 * rows <= kTileRows ? min(4, kPanelVectors) : 2; }

template <int Rows = kTileRows, class Body>
TANDEM_INLINE void across_panel(int rows, int row, Body& body) {
  if (rows == Rows) {
    constexpr int kWidth = tile_width(Rows);
    for (int output = 0; output < kPanel; output += kWidth * kLanes)
      body.template operator()<Rows, kWidth>(row, output);
  } else if constexpr (Rows > 1) {
    across_panel<Rows - 1>(rows, row, body);
  }
}

// Covers rows x 32 outputs with tiles of even heights: `body.operator()<Rows, Width>(row, output)`.
template <class Body>
TANDEM_INLINE void for_tiles(int rows, Body body) {
  int tiles = ceil_div(rows, kTileRows), height = rows / tiles, taller = rows % tiles;
  for (int tile = 0; tile < tiles; tile++)
    across_panel(height + (tile < taller), tile * height + min(tile, taller), body);
}

}  // namespace
