#include "matrix.h"

#include <bit>
#include <cmath>

#include "half.h"

namespace tandem {
namespace {

template <class T>
T read(const uint8_t* p) {
  T value;
  std::memcpy(&value, p, sizeof value);
  return value;
}

// 32 quantized weights of one output, in the form that all types share.
struct Block {
  uint32_t quads[8];
  uint16_t halves[2];  // the scale and the minimum or, in a K-quant, their factors
  int8_t bytes[2];     // scales that are bytes
};

// In every byte of quad `q` of `p`, the `count` bits from `shift` up.
uint32_t field(const uint8_t* p, int q, int shift, int count) {
  return read<uint32_t>(p + 4 * q) >> shift & each_byte(count);
}

// A signed scale, from the low four bits of `low` and the low two of `high`.
int8_t six_bits(int low, int high) { return ((low & 15) | (high & 3) << 4) - 32; }

// Reads block `index` of a row as GGUF stores it.
template <Type T>
Block read_block(const uint8_t* row, int index) {
  constexpr Format kFormat = format_of(T);
  constexpr int kPerFileBlock = kFormat.file_inputs / kBlock;
  const uint8_t* p = row + size_t(index / kPerFileBlock) * kFormat.file_bytes;
  const int j = index % kPerFileBlock;
  Block block{};
  if constexpr (T == Type::Q8_0) {  // scale, 32 values
    block.halves[0] = read<uint16_t>(p);
    std::memcpy(block.quads, p + 2, kBlock);
  } else if constexpr (T == Type::Q6_K) {  // 128 bytes of low bits, 64 of high, 16 scales, factor
    for (int q = 0; q < 8; q++)
      block.quads[q] = field(p + j / 4 * 64 + j % 2 * 32, q, j % 4 / 2 * 4, 4) |
                       field(p + 128 + j / 4 * 32, q, j % 4 * 2, 2) << 4;
    std::memcpy(block.bytes, p + 192 + 2 * j, 2);
    block.halves[0] = read<uint16_t>(p + 208);
  } else if constexpr (T == Type::Q2_K) {  // 16 scales with minimums, 64 bytes of bits, 2 factors
    for (int q = 0; q < 8; q++) block.quads[q] = field(p + 16 + j / 4 * 32, q, j % 4 * 2, 2);
    std::memcpy(block.bytes, p + 2 * j, 2);
    std::memcpy(block.halves, p + 80, 4);
    block.halves[1] ^= 0x8000;             // The file's minimums are subtracted.
  } else if constexpr (T == Type::Q3_K) {  // third bits, low bits, 16 six-bit scales, factor
    for (int q = 0; q < 8; q++)
      block.quads[q] = field(p + 32 + j / 4 * 32, q, j % 4 * 2, 2) | field(p, q, j, 1) << 2;
    for (int i = 2 * j; i < 2 * j + 2; i++)
      block.bytes[i % 2] = six_bits(p[96 + i % 8] >> i / 8 * 4, p[104 + i % 4] >> i / 4 * 2);
    block.halves[0] = read<uint16_t>(p + 108);
  } else if constexpr (T == Type::IQ4_XS) {  // factor, 8 six-bit scales, 128 bytes of indices
    block.halves[0] = read<uint16_t>(p);
    block.bytes[0] = six_bits(p[4 + j / 2] >> j % 2 * 4, p[2 + j / 4] >> j % 4 * 2);
    for (int q = 0; q < 8; q++) block.quads[q] = field(p + 8 + 16 * j, q % 4, q / 4 * 4, 4);
  } else if constexpr (kPerFileBlock > 1) {  // 2 factors, 16 six-bit scales, [fifth bits], low bits
    std::memcpy(block.halves, p, 4);
    const uint8_t* s = p + 4 + j % 4;
    block.bytes[0] = j < 4 ? s[0] & 63 : (s[8] & 15) | s[0] >> 6 << 4;
    block.bytes[1] = -(j < 4 ? s[4] & 63 : s[8] >> 4 | s[4] >> 6 << 4);
    for (int q = 0; q < 8; q++) {
      block.quads[q] = field(p + kFormat.file_bytes - 128 + j / 2 * 32, q, j % 2 * 4, 4);
      if constexpr (kFormat.bits == 5) block.quads[q] |= field(p + 16, q, j, 1) << 4;
    }
  } else {  // scale, [minimum], [fifth bits], low bits
    std::memcpy(T == Type::MXFP4 ? (void*)block.bytes : block.halves, p,
                kFormat.scale_bytes() / kPanel);
    const uint8_t* low = p + kFormat.file_bytes - 16;
    for (int q = 0; q < 8; q++) {
      block.quads[q] = field(low, q % 4, q / 4 * 4, 4);
      // The product spreads four bits over four bytes.
      if constexpr (kFormat.bits == 5)
        block.quads[q] |= ((read<uint32_t>(low - 4) >> 4 * q & 15) * 0x204081 & each_byte(1)) << 4;
    }
  }
  return block;
}

// Reads a block of a type with words.
template <Type T>
Block read_codes(const uint8_t* row, int index, int depth) {
  constexpr int kScaleBytes = format_of(T).scale_bytes() / kPanel;
  Block block{};
  std::memcpy(block.quads, row + index * kBlock, kBlock);
  std::memcpy(block.bytes, row + depth + index * kScaleBytes, kScaleBytes);
  if constexpr (T == Type::INT8)  // Like Q8_0's, they are held with a sign.
    for (uint32_t& quad : block.quads) quad ^= 0x80808080;
  return block;
}

TANDEM_INLINE void pair_halves(Block& block) {
  uint16_t pairs[2][8];
  std::memcpy(pairs, block.quads, sizeof pairs);
  for (int q = 0; q < 8; q++) block.quads[q] = pairs[0][q] | uint32_t(pairs[1][q]) << 16;
}

template <Type T>
void write_block(const Block& block, const Panel& panel, int streams, int index, int output) {
  constexpr Format kFormat = format_of(T);
  uint8_t* start = panel.start + panel.offset(index, kFormat.block_bytes(), streams);
  constexpr int kScaleBytes = kFormat.scale_bytes() / kPanel;
  if constexpr (kFormat.has_factors())
    for (int i = 0; i < 2; i++) panel.factors_of(index)[i * kPanel + output] = block.halves[i];
  if constexpr (kFormat.scales == Scales::Half || kFormat.scales == Scales::HalfWithMin) {
    for (int i = 0; i < kScaleBytes / 2; i++)
      ((uint16_t*)start)[i * kPanel + output] = block.halves[i];
  } else {
    for (int i = 0; i < kScaleBytes; i++) start[i * kPanel + output] = block.bytes[i];
  }
  constexpr int kLow = kFormat.low_bits(), kHigh = kFormat.bits - kLow;
  uint32_t planes[kFormat.bits] = {};
#pragma GCC unroll 8
  for (int q = 0; q < 8; q++) {
    const uint32_t quad = block.quads[q];  // Read in place, GCC 12's UBSan shifts quad 0 instead.
    planes[q * kLow / 8] |= (quad & each_byte(kLow)) << q * kLow % 8;
    if constexpr (kHigh > 0)
      planes[kLow + q * kHigh / 8] |= (quad >> kLow & each_byte(kHigh)) << q * kHigh % 8;
  }
  for (int i = 0; i < kFormat.bits; i++)
    ((uint32_t*)(start + kFormat.scale_bytes()))[i * kPanel + output] = planes[i];
}

// As llama.cpp's quantizer: Q8_0 maps the largest magnitude to 127, Q4_0 that weight to -8.
template <Type T>
Block quantize(Type stored, const uint8_t* row, int index, int inputs) {
  float x[kBlock] = {};
  const int first = index * kBlock, count = std::min(kBlock, inputs - first);
  if (stored == Type::F32) std::memcpy(x, row + 4 * first, 4 * count);
  if (stored == Type::F16)
    for (int i = 0; i < count; i++) x[i] = from_half(read<uint16_t>(row + 2 * (first + i)));
  if (stored == Type::BF16)
    for (int i = 0; i < count; i++) x[i] = float_of(read<uint16_t>(row + 2 * (first + i)) << 16);

  int32_t largest = 0;
  for (float value : x) largest = std::max(largest, int32_t(bits_of(value) & 0x7FFFFFFF));
  float scale = float_of(largest) / 127;
  if constexpr (T == Type::Q4_0)
    scale = *std::find_if(x, x + kBlock, [&](float v) {
      return int32_t(bits_of(v) & 0x7FFFFFFF) == largest;
    }) / -8;
  Block block{.halves = {to_half(scale)}};
  if (!std::isnormal(scale)) return block;

  const float inverse = 1 / scale;
  uint8_t values[kBlock];
  for (int i = 0; i < kBlock; i++) {
    const float y = x[i] * inverse;
    values[i] =
        T == Type::Q4_0 ? std::min(15, int(y + 8.5f)) : int(y + std::copysign(0.49999997f, y));
  }
  std::memcpy(block.quads, values, kBlock);
  return block;
}

// Deals one output's weights for block `index` of the inputs to their pieces.
template <Type T, int PairsPerPiece>
void write_floats(const uint8_t* row, int inputs, const Panel& panel, int streams, int index,
                  int output) {
  using Word = std::conditional_t<T == Type::F16 || T == Type::F8_E4M3, uint16_t, uint32_t>;
  constexpr int kBytes = format_of(T).file_bytes, kWords = 2 * kBytes / sizeof(Word);
  constexpr size_t kPairBytes = 2 * kPanel * kBytes;
  const uint8_t* from = row + size_t(index) * kBlock * kBytes;
  uint8_t padded[kBlock * kBytes];
  if (const int rest = inputs - index * kBlock; rest < kBlock)
    from = (uint8_t*)std::memcpy(std::memset(padded, 0, sizeof padded), from, rest * kBytes);
  uint8_t* const start = panel.start + panel.offset(index * (kBlock / 2 / PairsPerPiece),
                                                    PairsPerPiece * kPairBytes, streams);
  const size_t gap = panel.stream_bytes;
#pragma GCC unroll 16
  for (int pair = 0; pair < kBlock / 2; pair++) {
    uint8_t* to = start + piece_offset(pair, kPairBytes, PairsPerPiece > 1 ? 1 : streams, gap);
    for (int i = 0; i < kWords; i++)
      ((Word*)to)[i * kPanel + output] = read<Word>(from + (pair * kWords + i) * sizeof(Word));
  }
}

template <Type T>
void pack_panel(const Matrix& matrix, Type stored, const uint8_t* rows, size_t row_bytes,
                int outputs, const Panel panel) {
  const int inputs = matrix.inputs, streams = matrix.layout.streams(T);
  const size_t step = row_bytes / (panel.depth / kBlock);
  for (int index = 0; index < panel.depth / kBlock; index++) {
    for (int output = 0; output < outputs; output++) {
      const uint8_t* row = rows + output * row_bytes;
      // Rows are too many and too short for the processor to see that the next panel's follow.
      __builtin_prefetch(
          (void*)(uintptr_t(rows) + kPanel * row_bytes + (index * kPanel + output) * step));
      if constexpr (format_of(T).words) {
        const int scale_bytes = panel.depth / kBlock * (format_of(T).scale_bytes() / kPanel);
        const uint8_t* word = row + panel.depth * format_of(T).file_bytes + scale_bytes +
                              4 * (index >> panel.word_shift);
        std::memcpy(panel.words_of(index) + 2 * output, word, 4);
      }
      if constexpr (format_of(T).quantized()) {
        Block block;
        if constexpr (format_of(T).words) {
          block = read_codes<T>(row, index, panel.depth);
        } else {
          block = stored == T ? read_block<T>(row, index) : quantize<T>(stored, row, index, inputs);
        }
        if (matrix.layout.paired) pair_halves(block);
        write_block<T>(block, panel, streams, index, output);
      } else if (matrix.layout.tiled(T)) {
        write_floats<T, kBlock / 2>(row, inputs, panel, streams, index, output);
      } else {
        write_floats<T, 1>(row, inputs, panel, streams, index, output);
      }
    }
  }
}

}  // namespace

Type type_named(const std::string& name) {
  for (const Format& format : kFormats)
    if (name == format.name) return Type(&format - kFormats);
  refuse("there is no kernel for weights of type ", name);
}

Matrix::Matrix(Device& device, Type stored, Type packed, int outputs, int inputs,
               std::span<const uint8_t> data, std::span<const float> bias, int word_inputs,
               const std::array<int8_t, 16>& levels)
    : type(packed),
      outputs(in_range("a matrix's output count", outputs, 1, kMaxExtent)),
      inputs(in_range("a matrix's input count", inputs, 1, kMaxExtent)),
      layout(device.kernels.layout),
      has_bias_(!bias.empty()),
      word_shift_(std::countr_zero(unsigned(word_inputs / kBlock))),
      levels_(levels) {
  const Format from = format_of(stored), to = format_of(packed);
  require(
      stored == packed || (stored <= Type::BF16 && (packed == Type::Q8_0 || packed == Type::Q4_0)),
      from.name, " weights cannot be converted to ", to.name);
  require(inputs % from.file_inputs == 0, "a row of ", inputs, " is not whole blocks of ",
          from.name);
  require(word_shift_ <= 3 && word_inputs == kBlock << word_shift_, "a word cannot serve ",
          word_inputs, " inputs");
  const int blocks = ceil_div(inputs, kBlock), words = ceil_div(inputs, word_inputs);
  require(packed != Type::I16 || word_inputs == kMaxSlice, "a word of I16 serves a whole slice");
  const size_t block_bytes = kBlock * from.file_bytes + from.scale_bytes() / kPanel;
  const size_t row_bytes = from.words ? blocks * block_bytes + 4 * words
                                      : size_t(inputs / from.file_inputs) * from.file_bytes;
  require_equal("a matrix's size in bytes", data.size(), outputs * row_bytes);
  if (has_bias_) require_equal("a bias's length", bias.size(), outputs);

  const int streams = layout.streams(packed);
  const int pieces_per_block = to.quantized() || layout.tiled(packed) ? 1 : kBlock / 2;
  pieces_ = blocks * pieces_per_block;
  piece_bytes_ = to.block_bytes() / pieces_per_block;
  factor_halves_ = (to.words ? words : to.has_factors() ? blocks / kSuperBlocks : 0) * 2 * kPanel;
  // Streams start a quarter of a page apart, so that they never compete for a cache set.
  stream_bytes_ = (panels() * pieces_ + streams - 1) / streams * piece_bytes_;
  stream_bytes_ += (4096 / kRegions - stream_bytes_) % 4096;
  weights_ = device.arena.take(streams * stream_bytes_);
  factors_ = device.arena.take(panels() * factor_halves_ * sizeof(uint16_t));
  bias_ = device.arena.take((has_bias_ ? panels() : 1) * kPanel * sizeof(float));
  std::copy(bias.begin(), bias.end(), (float*)bias_.get());
  device.for_each(panels(), [&](int index) {
    with_type(packed, [&]<Type T>() {
      pack_panel<T>(*this, stored, data.data() + index * kPanel * row_bytes, row_bytes,
                    std::min(kPanel, outputs - index * kPanel), panel(index));
    });
  });
}

}  // namespace tandem
