#include "program.h"

namespace tandem {

void Program::embed(const Matrix& table, const Buffer& out, float scale) {
  require_equal("the embedding's width", table.inputs, out.width);
  require(table.type != Type::I16, "an embedding cannot be I16");
  table.check_layout(device_.kernels.layout);
  const bool first = !embeds_;
  uses(out), needs_batch_ = embeds_ = true;
  vocabulary_ = std::min(vocabulary_, table.outputs);
  operations_.push_back([=, this](const Step& step) {
    device_.for_rows(step.size, [&](int row) {
      const int token = step.tokens[row];
      float* values = out.row(row);
      device_.kernels.read_output(table.panel(token / kPanel), token % kPanel, values);
      for (int i = 0; i < out.width; i++) values[i] *= scale;
    });
    if (!first) return;
    const auto& [places, rows] = std::pair(step.images.places, step.images.rows);
    require_equal("the size of the images' rows", rows.size(), places.size() * out.width);
    for (size_t i = 0; i < places.size(); i++)
      std::copy_n(&rows[i * out.width], out.width, out.row(places[i]));
  });
}

void Program::gather(const Buffer& x, const Buffer& out) {
  require_equal("the gathered rows' width", out.width, x.width);
  require(x.memory != out.memory, "rows cannot be gathered in place");
  uses(out), gathers_ = true;
  gatherable_ = std::min(gatherable_, x.rows);
  operations_.push_back([=](const Step& step) {
    for (int row = 0; row < step.size; row++)
      std::copy_n(x.row(step.gathered[row]), x.width, out.row(row));
  });
}

void Program::concat(const Buffer& left, const Buffer& right, const Buffer& out) {
  require_equal("a concatenation's width", out.width, left.width + right.width);
  uses(left), uses(right), uses(out);
  operations_.push_back([=, this](const Step& step) {
    device_.for_rows(step.size, [&](int row) {
      std::copy_n(left.row(row), left.width, out.row(row));
      std::copy_n(right.row(row), right.width, out.row(row) + left.width);
    });
  });
}

void Program::add(const Buffer& a, const Buffer& b, const Buffer& out, float scale) {
  for (const Buffer* term : {&a, &b}) require_equal("a term's width", term->width, out.width);
  uses(a), uses(b), uses(out);
  operations_.push_back([=, this](const Step& step) {
    device_.for_rows(step.size, [&](int row) {
      std::transform(a.row(row), a.row(row) + a.width, b.row(row), out.row(row),
                     [scale](float x, float y) { return (x + y) * scale; });
    });
  });
}

void Program::normalise(const Buffer& x, std::vector<float> weight, float epsilon,
                        const Buffer& out) {
  const int size = in_range("a norm's length", weight.size(), 1, x.width);
  require(x.width % size == 0, "a norm's length, ", size, ", does not divide ", x.width);
  require_equal("a norm's output width", out.width, x.width);
  uses(x), uses(out);
  operations_.push_back([=, this](const Step& step) {
    device_.for_rows(step.size, [&](int row) {
      for (int i = 0; i < x.width; i += size)
        device_.kernels.rms_norm(x.row(row) + i, weight.data(), size, epsilon, out.row(row) + i);
    });
  });
}

void Program::elementwise(const Buffer& x, Activation activation,
                          const std::optional<Buffer>& times, int offset, const Buffer& out) {
  if (!times || x.width > 1) require_equal("an activation's output width", out.width, x.width);
  if (times) {
    in_range("a factor's first column", offset, 0, times->width - out.width);
    require(times->memory != out.memory, "a product cannot overwrite its factor");
    uses(*times);
  }
  uses(x), uses(out);
  operations_.push_back([=, this](const Step& step) {
    device_.for_rows(step.size, [&](int row) {
      float* const y = out.row(row);
      device_.kernels.activate(activation, x.row(row), x.width, y);
      std::fill(y + x.width, y + out.width, float(y[0]));
      if (times) std::transform(y, y + out.width, times->row(row) + offset, y, std::multiplies());
    });
  });
}

Buffer Program::reorder(const Buffer& x, const std::vector<int>& order) {
  if (order.empty()) return x;
  const Buffer out = reordered_.try_emplace(x.width, x.rows, x.width).first->second;
  uses(out);
  operations_.push_back([=, this](const Step& step) {
    device_.for_rows(step.size, [&](int row) {
      for (int i = 0; i < x.width; i++) out.row(row)[i] = x.row(row)[order[i]];
    });
  });
  return out;
}

void Program::matmul(const Buffer& x, std::vector<Matmul> matmuls, bool add, float scale) {
  require(!matmuls.empty(), "a matmul needs a matrix");
  const std::vector<int> order = matmuls[0].weights.order;
  if (std::ranges::any_of(matmuls, [&](const Matmul& m) { return m.weights.order != order; })) {
    for (const Matmul& each : matmuls) matmul(x, {each}, add, scale);
    return;
  }
  InputForms forms(x.width);
  for (const auto& [weights, gate, out, activation, delta, gate_delta] : matmuls) {
    require(gate || activation.function != Function::Sigmoid,
            "a sigmoid would not leave a matmul's padding zero");
    for (const Matrix* matrix : {&weights, gate ? &*gate : &weights}) {
      require(matrix->order == order, "a gate must take its inputs in its matrix's order");
      forms.serve(device_.kernels, *matrix);
      require_equal("a matmul's output width", out.width, matrix->outputs);
    }
    require(x.memory != out.memory, "a matmul cannot overwrite its input");
    for (const auto& added : {delta, gate_delta})
      if (added) require_equal("a delta's width", added->width, out.width), uses(*added);
    uses(out);
  }
  uses(x);
  const Buffer inputs = reorder(x, order);
  operations_.push_back(
      [=, this](const Step& step) { run_matmuls(inputs, step, matmuls, forms, add, scale); });
}

void Program::low_rank(const Buffer& x, std::optional<Buffer> slots,
                       std::vector<LowRankProducts::Part> parts) {
  const LowRankProducts products(x, slots, parts);
  uses(x), uses(slots.value_or(x));
  for (const auto& part : parts) uses(part.second);
  operations_.push_back(
      [=, this](const Step& step) { products.run(device_, step.size, scratch_); });
}

void Program::route(const Buffer& x, const Matrix& router, Routing routing, const Buffer& out) {
  // Any other type may round the activations, and a small error can change which experts win.
  require(router.type == Type::F32, "a router's weights must be F32");
  routing.check(router.outputs);
  matmul(x, {{router, {}, out}}, false, 1);
  operations_.push_back([=, this](const Step& step) {
    device_.for_rows(step.size,
                     [&](int row) { routing.choose(device_.kernels, out.row(row), out.width); });
  });
}

void Program::experts(const Buffer& x, const Buffer& routes, std::vector<Matrix> gate,
                      std::vector<Matrix> up, std::vector<Matrix> down, Activation activation,
                      const Buffer& out, bool add, float scale) {
  const Experts experts(device_, std::move(gate), std::move(up), std::move(down), activation);
  require_equal("the experts' input width", x.width, experts.inputs());
  require_equal("the routes' width", routes.width, experts.count());
  require_equal("the experts' output width", out.width, experts.outputs());
  require(out.memory != x.memory && out.memory != routes.memory,
          "experts cannot overwrite their input");
  uses(x), uses(routes), uses(out);
  operations_.push_back([=, this](const Step& step) {
    if (!add) std::fill_n(out.row(0), step.size * out.stride, 0.f);
    experts.add(x, routes, step.size, scale, out, scratch_);
  });
}

void Program::attend(Attention layer) {
  layer.check();
  uses(layer.queries), uses(layer.out), needs_batch_ = true;
  if (layer.keys) uses(*layer.keys), uses(*layer.values);
  ropes_.insert(layer.rope);
  checks_.push_back([=](const Step& step) { layer.check(step); });
  operations_.push_back([=, this](const Step& step) { layer.run(device_, step, scratch_); });
}

void Program::convolve(ShortConv layer) {
  layer.check();
  uses(layer.x), uses(layer.out), needs_batch_ = true;
  checks_.push_back([state = layer.state](const Step& step) { state.check(step); });
  operations_.push_back([=, this](const Step& step) { layer.run(device_, step); });
}

void Program::delta_rule(DeltaRule layer) {
  layer.check();
  for (const Buffer* each : {&layer.qkv, &layer.gate, &layer.a, &layer.b, &layer.out}) uses(*each);
  needs_batch_ = true;
  checks_.push_back([state = layer.state](const Step& step) { state.check(step); });
  operations_.push_back([=, this](const Step& step) { layer.run(device_, step); });
}

void Program::run_matmuls(const Buffer& x, const Step& step, const std::vector<Matmul>& matmuls,
                          const InputForms& forms, bool add, float scale) {
  const int rows = step.size;
  int panels = 0;
  for (const Matmul& matmul : matmuls) panels += matmul.weights.panels();
  const int chunk = chunk_rows(rows), chunks = ceil_div(rows, chunk);
  uint8_t* const memory = scratch_.take(chunks * forms.bytes(chunk));
  auto inputs_of = [&](int index) {
    return forms.at(memory + index * forms.bytes(chunk), std::min(chunk, rows - index * chunk));
  };

  device_.for_rows(rows, [&](int row) {
    device_.kernels.convert(x.row(row), 0, forms.depth, inputs_of(row / chunk), row % chunk);
  });
  const int tasks = in_range("a matmul's task count", int64_t(chunks) * panels, 0, INT32_MAX);
  device_.for_each(tasks, [&](int task) {
    int index = task % panels;
    const Matmul* matmul = matmuls.data();
    while (index >= matmul->weights.panels()) index -= matmul++->weights.panels();
    const auto& [weights, gate, out, activation, delta, gate_delta] = *matmul;
    auto corner = [&](const Buffer& buffer) {
      return buffer.row(task / panels * chunk) + index * kPanel;
    };
    const Panel gate_panel = gate ? gate->panel(index) : Panel{};
    device_.kernels.matmul(
        weights.panel(index), gate ? &gate_panel : nullptr, inputs_of(task / panels),
        {corner(out), out.stride, scale, add, activation, delta ? corner(*delta) : nullptr,
         gate_delta ? corner(*gate_delta) : nullptr});
  });
}

void Program::run(const Step& step) {
  if (in_range("a step's token count", step.size, 0, capacity_) == 0) return;
  for (const auto& check : checks_) check(step);
  for (const auto& rope : ropes_) rope->prepare(device_, step);
  for (const auto& operation : operations_) operation(step);
}

int Program::run_batch(Rows& rows, Indices indices, Indices starts, Indices counts, Indices drafts,
                       const Images& images) {
  require(!gathers_, "this program runs on gathered rows");
  in_range("the vocabulary", rows.vocabulary, 1, vocabulary_);
  Step step = gather_step(rows, indices, starts, counts, drafts, embeds_);
  step.images = images;
  for (int place : images.places) in_range("an image's token", place, 0, step.size - 1);
  if (!images.ends.empty()) {
    require_equal("the number of ends", images.ends.size(), step.size);
    for (const Run& run : step.runs) {
      for (int end : images.ends.subspan(run.offset, run.count))
        in_range("the end of what a token sees", end, 0, run.start + run.count);
    }
  }
  run(step);
  return step.size;
}

void Program::run_gathered(Indices gathered, int available) {
  require(!needs_batch_, "this program runs on a batch");
  for (int row : gathered)
    in_range("a gathered row", row, 0, int64_t(std::min(available, gatherable_)) - 1);
  run({.size = in_range("the number of gathered rows", gathered.size(), 0, capacity_),
       .gathered = gathered});
}

}  // namespace tandem
