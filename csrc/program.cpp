#include "program.h"

namespace tandem {

void Program::embed(const Matrix& table, const Buffer& out) {
  require_equal("the embedding's width", table.inputs, out.width);
  uses(table), uses(out), needs_batch_ = true;
  vocabulary_ = std::min(vocabulary_, table.outputs);
  operations_.push_back([=, this](const Step& step) {
    device_.for_rows(step.size, [&](int row) {
      const int token = step.tokens[row];
      device_.kernels.read_output(table.panel(token / kPanel), token % kPanel, out.row(row));
    });
  });
}

void Program::pick(const Buffer& x, const Buffer& out) {
  require_equal("the picked rows' width", out.width, x.width);
  require(x.memory != out.memory, "rows cannot be picked in place");
  uses(out), needs_picks_ = true;
  pickable_ = std::min(pickable_, x.rows);
  operations_.push_back([=](const Step& step) {
    for (int row = 0; row < step.size; row++)
      std::copy_n(x.row(step.picks[row]), x.width, out.row(row));
  });
}

void Program::normalise(const Buffer& x, std::vector<float> weight, float epsilon,
                        const Buffer& out) {
  require_equal("a norm's length", weight.size(), x.width);
  require_equal("a norm's output width", out.width, x.width);
  uses(x), uses(out);
  operations_.push_back([=, this](const Step& step) {
    device_.for_rows(step.size, [&](int row) {
      device_.kernels.rms_norm(x.row(row), weight.data(), x.width, epsilon, out.row(row));
    });
  });
}

void Program::multiply(const Buffer& x, std::vector<Product> products, bool add) {
  for (const auto& [weights, gate, out] : products) {
    for (const Matrix* matrix : {&weights, gate ? &*gate : &weights}) {
      require_equal("a product's input width", x.width, matrix->inputs);
      require_equal("a product's output width", out.width, matrix->outputs);
      uses(*matrix);
    }
    require(x.memory != out.memory, "a product cannot overwrite its input");
    uses(out);
  }
  uses(x);
  operations_.push_back([=, this](const Step& step) { run_products(x, step.size, products, add); });
}

void Program::attend(KvCache& cache, AttentionLayer layer) {
  require(!cache_ || cache_ == &cache, "a program attends over one cache");
  cache.check(layer);
  uses(layer.queries), uses(layer.keys), uses(layer.values), uses(layer.out), needs_batch_ = true;
  cache_ = &cache, window_ = std::max(window_, layer.window);
  operations_.push_back([=, this](const Step& step) { cache_->attend(step, layer); });
}

void Program::uses(const Matrix& matrix) const {
  require(matrix.tiled == (matrix.type == Type::BF16 && device_.kernels.bf16_tiles),
          "a matrix was packed for another instruction set");
}

void Program::run_products(const Buffer& x, int rows, const std::vector<Product>& products,
                           bool add) {
  int panels = 0;
  bool wants_blocks = false, wants_bfloats = false;
  for (const auto& [weights, gate, out] : products) {
    panels += weights.panels();
    for (const Matrix* matrix : {&weights, gate ? &*gate : &weights}) {
      wants_blocks |= format_of(matrix->type).quantized();
      wants_bfloats |= matrix->tiled;
    }
  }

  // Rows are taken in chunks of even size, which stay in cache while the panels go by.
  const int chunk =
      round_up(ceil_div(rows, ceil_div(rows, kMaxProductRows)), rows > kMaxProductRows ? 32 : 1);
  const int chunks = ceil_div(rows, chunk), depth = round_up(x.width, kBlock);
  const size_t chunk_blocks = size_t(chunk) * (depth / kBlock), bfloat_stride = depth + 32;
  const size_t bfloat_bytes = wants_bfloats * round_up(rows, 32) * bfloat_stride * sizeof(uint16_t);
  const size_t bytes =
      bfloat_bytes + wants_blocks * (chunks * chunk_blocks + 16) * sizeof(InputBlock);
  if (bytes > scratch_bytes_) scratch_ = reserve(bytes), scratch_bytes_ = bytes;
  auto bfloats = [&](int row) { return (uint16_t*)scratch_.get() + row * bfloat_stride; };
  auto blocks = [&](int row) {
    return (InputBlock*)(scratch_.get() + bfloat_bytes) + row / chunk * chunk_blocks + row % chunk;
  };

  const Kernels& kernels = device_.kernels;
  if (bytes) {
    device_.for_rows(rows, [&](int row) {
      if (wants_blocks) kernels.to_blocks(x.row(row), depth, blocks(row), chunk);
      if (wants_bfloats) kernels.to_bfloats(x.row(row), depth, bfloats(row));
    });
  }
  device_.for_each(
      in_range("a product's task count", int64_t(chunks) * panels, 0, INT32_MAX), [&](int task) {
        const int row = task / panels * chunk;
        int index = task % panels;
        const Product* product = products.data();
        while (index >= product->weights.panels()) index -= product++->weights.panels();
        const Inputs inputs{.rows = std::min(chunk, rows - row),
                            .floats = x.row(row),
                            .stride = x.stride,
                            .bfloats = wants_bfloats ? bfloats(row) : nullptr,
                            .bfloat_stride = bfloat_stride,
                            .blocks = wants_blocks ? blocks(row) : nullptr,
                            .block_stride = size_t(chunk)};
        const Panel gate = product->gate ? product->gate->panel(index) : Panel{};
        kernels.product(product->weights.panel(index), product->gate ? &gate : nullptr, inputs,
                        product->out.row(row) + index * kPanel, product->out.stride, add);
      });
}

void Program::run(const Step& step) {
  if (in_range("a step's token count", step.size, 0, capacity_) == 0) return;
  if (cache_) cache_->prepare(step, window_);
  for (const auto& operation : operations_) operation(step);
}

int Program::run_batch(Rows& rows, Indices indices, Indices starts, Indices counts) {
  require(!needs_picks_, "this program runs on picks");
  in_range("the vocabulary", rows.vocabulary, 1, vocabulary_);
  const Step step = gather_step(rows, indices, starts, counts);
  run(step);
  return step.size;
}

void Program::run_picks(Indices picks, int available) {
  require(!needs_batch_, "this program runs on a batch");
  for (int pick : picks) in_range("a pick", pick, 0, int64_t(std::min(available, pickable_)) - 1);
  run({.size = in_range("the number of picks", picks.size(), 0, capacity_), .picks = picks});
}

}  // namespace tandem
