// sums[rows][32] += x[rows][depth] * panel, for every quantized type, with int8 activations.
//
// A block's weights are unpacked into registers once and then meet every row, so unpacking costs
// the same in any batch. Within a block the sums are exact integers; blocks are added in order.
#pragma once

#include "vectors.h"

namespace {

// 32 inputs of one vector of outputs. Each weight is scale * byte + minimum.
template <Type T>
struct WeightBlock {
  static constexpr Format kFormat = format_of(T);
  static constexpr int kBits = kFormat.bits;
  static constexpr int kGroups = kFormat.scales == Scales::BytePair ? 2 : 1;
  static constexpr int kQuads = kBlock / 4, kGroupQuads = kQuads / kGroups;
  static constexpr bool kBiased = kBits == 8 && kUnsignedDot;
  static constexpr bool kHasMinimum = kBits < 8 || kBiased;

  Ints quads[kQuads];
  Floats scales[kGroups], minima[kGroups];

  TANDEM_INLINE WeightBlock(const uint8_t* panel, int block, int output) {
    const uint8_t* start = panel + kFormat.block_offset(block);
    read_scales((const uint16_t*)(panel + kFormat.header_offset(block)) + output, start, output);
    read_quads(start + kFormat.scale_bytes() + 4 * output);
  }

  TANDEM_INLINE void read_scales(const uint16_t* factors, const uint8_t* start, int output) {
    auto half = [&](int i) { return load_halves((const uint16_t*)start + i * kPanel + output); };
    auto byte = [&](int i) { return to_floats(load_bytes((int8_t*)start + i * kPanel + output)); };
    UNROLLED for (int g = 0; g < kGroups; g++) {
      scales[g] = kFormat.header_bytes() ? byte(g) * load_halves(factors) : half(0);
      minima[g] = kFormat.scales == Scales::HalfWithMin ? half(1)
                  : kFormat.scales == Scales::ByteWithMin
                      ? byte(1) * load_halves(factors + kPanel)
                      : scales[g] * -float(kBiased ? 128 : kFormat.zero);
    }
  }

  TANDEM_INLINE void read_quads(const uint8_t* planes) {
    auto plane = [&](int i) { return load<Ints>(planes + i * kPlaneBytes); };
    UNROLLED for (int q = 0; q < kQuads; q++) {
      if constexpr (kBits == 8) {
        quads[q] = kBiased ? plane(q) ^ int32_t(0x80808080) : plane(q);
      } else {
        quads[q] = plane(q % 4) >> (q / 4 * 4) & 0x0F0F0F0F;
        if constexpr (kBits > 4) {
          const int bit = q * (kBits - 4), shift = 4 - bit % 8;
          Ints high = plane(4 + bit / 8);
          quads[q] |=
              (shift > 0 ? high << shift : high >> -shift) & (kBits == 5 ? 0x10101010 : 0x30303030);
        }
      }
    }
  }

  // Adds this block's share to one row's sums. `products(g)` is group g's integer dot product.
  template <class Products>
  TANDEM_INLINE void add(const InputBlock& x, float* sums, Products products) const {
    Floats total = to_floats(products(0)) * scales[0];
    if constexpr (kGroups == 2) total = multiply_add(to_floats(products(1)), scales[1], total);
    if constexpr (kHasMinimum) {
      UNROLLED for (int g = 0; g < kGroups; g++) total =
          multiply_add(minima[g], repeat(kGroups == 1 ? x.sum : x.half_sums[g]), total);
    }
    store(sums, multiply_add(total, repeat(x.scale), load(sums)));
  }
};

template <Type T>
void quantized_product(const Panel& panel, const Inputs& x, float* sums) {
  using Block = WeightBlock<T>;
  constexpr Format kFormat = format_of(T);
  constexpr int kLines = ceil_div(kFormat.block_bytes() + kFormat.header_bytes() / kSuperBlocks,
                                  kCacheLine * kPanelVectors);
  const uint8_t* const data = panel.data;
  const int rows = x.rows, blocks = panel.depth / kBlock;
  for (int block = 0; block < blocks; block++) {
    const InputBlock* inputs = x.blocks + block * x.block_stride;
    for (int v = 0; v < kPanelVectors; v++) {
      UNROLLED for (int line = 0; line < kLines; line++)
          prefetch(data, kFormat.block_offset(block) + 2048 + (v * kLines + line) * kCacheLine);
      const Block weights(data, block, v * kLanes);
      for (int row = 0; row < rows; row++) {
        weights.add(inputs[row], sums + row * kPanel + v * kLanes, [&](int g) INLINED {
          const int quad = g * Block::kGroupQuads;
          return dot<Block::kBits, Block::kGroupQuads>(weights.quads + quad,
                                                       inputs[row].values + 4 * quad);
        });
      }
    }
  }
}

template <Type T>
void read_quantized_output(const Panel& panel, int output, float* out) {
  using Block = WeightBlock<T>;
  const int lane = output % kLanes;
  for (int block = 0; block < panel.depth / kBlock; block++) {
    const Block weights(panel.data, block, output - lane);
    for (int k = 0; k < kBlock; k++) {
      const int byte = weights.quads[k / 4][lane] >> (k % 4 * 8), g = k * Block::kGroups / kBlock;
      const float q = Block::kBiased ? uint8_t(byte) : int8_t(byte);
      out[block * kBlock + k] = weights.scales[g][lane] * q + weights.minima[g][lane];
    }
  }
}

void to_blocks(const float* x, int count, InputBlock* blocks, size_t block_stride) {
  constexpr int kVectors = kBlock / kLanes;
  for (int first = 0; first < count; first += kBlock, x += kBlock) {
    InputBlock& block = blocks[first / kBlock * block_stride];
    Floats magnitudes{}, sums[2]{};
    UNROLLED for (int v = 0; v < kVectors; v++) magnitudes =
        max(magnitudes, Floats(load<Ints>(x + v * kLanes) & 0x7FFFFFFF));
    const float largest = max_lanes(magnitudes), inverse = largest > 1e-30f ? 127 / largest : 0;
    UNROLLED for (int v = 0; v < kVectors; v++) {
      Floats shifted = multiply_add(load(x + v * kLanes), repeat(inverse), repeat(kRounder));
      store_bytes(block.values + v * kLanes, Ints(shifted) << 16 >> 16);
      sums[2 * v / kVectors] += shifted - kRounder;
    }
    block.scale = largest * (1.f / 127);
    block.half_sums[0] = sum_lanes(sums[0]);
    block.half_sums[1] = sum_lanes(sums[1]);
    block.sum = block.half_sums[0] + block.half_sums[1];
  }
}

}  // namespace
