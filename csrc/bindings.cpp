// The module tandem.backends.cpu._native. One thread at a time may use a model's objects.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "encoder.h"
#include "runner.h"
#include "sampling.h"

namespace nb = nanobind;
using namespace tandem;

namespace {

template <class T>
using Array = nb::ndarray<const T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Ints = const Array<int32_t>&;
using Floats = const Array<float>&;
using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class T>
std::span<const T> view(const Array<T>& array) {
  return {array.data(), array.size()};
}

std::vector<float> copy(Floats array) { return {array.data(), array.data() + array.size()}; }

template <class T>
nb::object to_numpy(std::vector<T> values, std::initializer_list<size_t> shape) {
  values.reserve(1);  // An empty array needs an address too.
  return nb::cast(nb::ndarray<nb::numpy, T>(values.data(), shape), nb::rv_policy::copy);
}

constexpr const char* kScaleNames[] = {"None", "Half",        "HalfWithMin", "Exponent",
                                       "Byte", "ByteWithMin", "BytePair",    "NibblePairs",
                                       "Word", "FloatPair"};

// The fields of `host_experts.Panels`, with addresses counted from `origin`.
nb::tuple describe(const Matrix& matrix, intptr_t origin) {
  const Panel panel = matrix.panel(0);
  const Format format = format_of(matrix.type);
  std::optional<std::array<int32_t, 4>> levels;
  if (format.level_bits)
    std::memcpy(&levels.emplace(), format.own_levels ? panel.levels : format.levels, 16);
  return nb::make_tuple(
      matrix.outputs, matrix.inputs, intptr_t(panel.start) - origin,
      intptr_t(panel.factors) - origin,
      matrix.layout.streams(matrix.type) > 1 ? panel.stream_bytes : 0, format.bits,
      kScaleNames[int(format.scales)], format.scale_bytes(), format.zero,
      levels ? nb::tuple(nb::cast(*levels)) : nb::object(nb::none()), format.words,
      format.words ? 1 << panel.word_shift : format.has_factors() * kSuperBlocks,
      matrix.layout.paired, matrix.layout.tiled(matrix.type));
}

void bind_storage(nb::module_& m) {
  nb::class_<Device>(m, "Device")
      .def(nb::init<const std::string&, int>())
      .def_prop_ro("used", [](const Device& device) { return device.arena.used(); })
      .def(
          "start_chunk",
          [](Device& device, size_t bytes) {
            return nb::ndarray<nb::numpy, uint8_t>(device.arena.start_chunk(bytes), {bytes});
          },
          nb::rv_policy::reference_internal);

  nb::class_<Buffer>(m, "Buffer")
      .def(nb::init<int, int>())
      .def(
          "array",
          [](const Buffer& b) {
            return nb::ndarray<nb::numpy, float>(b.row(0), {size_t(b.rows), size_t(b.width)}, {},
                                                 {int64_t(b.stride), 1});
          },
          nb::rv_policy::reference_internal);

  nb::class_<Matrix>(m, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, Device& device, const std::string& stored, const std::string& packed,
             int outputs, int inputs, const Array<uint8_t>& data, Floats bias, int word_inputs,
             const std::array<int8_t, 16>& levels) {
            nb::gil_scoped_release released;
            new (self) Matrix(device, type_named(stored), type_named(packed), outputs, inputs,
                              view(data), view(bias), word_inputs, levels);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
          nb::arg("word_inputs") = kBlock, nb::arg("levels") = std::array<int8_t, 16>{})
      .def("describe", describe)
      .def_rw("order", &Matrix::order)
      .def_ro("outputs", &Matrix::outputs)
      .def_prop_ro("bytes", &Matrix::bytes);

  nb::class_<KvPlace>(m, "KvPlace").def(nb::init<int, int, int, int, int>());

  using Layers = const std::vector<KvPlace>&;
  nb::class_<Cache>(m, "Cache")
      .def(nb::init<const Device&, int, int, bool>(), nb::keep_alive<1, 2>())
      .def(
          "export_pages",
          [](const Cache& cache, Ints pages, Layers layers, int page_values, const Bytes& out) {
            cache.export_pages(view(pages), layers, page_values, {out.data(), out.size()});
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().noconvert(), WithoutGil())
      .def(
          "import_pages",
          [](Cache& cache, Ints pages, Layers layers, int page_values, const Array<uint8_t>& in,
             const std::string& type) {
            cache.import_pages(view(pages), layers, page_values, view(in), type_named(type));
          },
          WithoutGil())
      .def(
          "array",
          [](const Cache& cache) {
            return nb::ndarray<nb::numpy, uint16_t>(cache.halves().data(), {cache.halves().size()});
          },
          nb::rv_policy::reference_internal);

  nb::class_<Sampling>(m, "Sampling")
      .def(nb::init<float, int64_t, float, float, float, float, float,
                    std::vector<std::pair<int, float>>, std::pair<uint32_t, uint32_t>>())
      .def_rw("penalty_window", &Sampling::penalty_window);

  nb::class_<Rows>(m, "Rows")
      .def(nb::init<int, int, int, std::vector<int>>(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg("table_lengths") = std::vector<int>())
      .def("join",
           [](Rows& rows, int row, Ints tokens, int prompt_length, const Sampling& sampling) {
             rows.join(row, view(tokens), prompt_length, sampling);
           })
      .def("set_pages", &Rows::set_pages)
      .def("set_tokens", &Rows::set_tokens);
}

// What programs are given. Their vectors of floats are sequences in Python.
void bind_layers(nb::module_& m) {
  using Vector = std::vector<float>;
  using Shared = std::shared_ptr<Cache>;
  nb::enum_<Function>(m, "Function")
      .value("identity", Function::Identity)
      .value("sigmoid", Function::Sigmoid)
      .value("tanh", Function::Tanh)
      .value("silu", Function::Silu)
      .value("gelu", Function::Gelu)
      .value("gelu_tanh", Function::GeluTanh)
      .value("clamped_silu", Function::ClampedSilu);
  nb::class_<Activation>(m, "Activation")
      .def(nb::init<Function, float, float>(), nb::arg(), nb::arg("limit") = 1.f,
           nb::arg("alpha") = 1.f);
  nb::class_<Matmul>(m, "Matmul")
      .def(nb::init<Matrix, std::optional<Matrix>, Buffer, Activation>(), nb::arg(),
           nb::arg().none(), nb::arg(), nb::arg("activation") = Activation())
      .def_rw("delta", &Matmul::delta)
      .def_rw("gate_delta", &Matmul::gate_delta);
  nb::class_<LowRank>(m, "LowRank")
      .def(nb::init<int, int, int>())
      .def("write", [](LowRank& self, int slot, int rank, const Array<uint16_t>& down,
                       const Array<uint16_t>& up,
                       float scale) { self.write(slot, rank, view(down), view(up), scale); });
  nb::class_<Routing>(m, "Routing")
      .def(nb::init<int, bool>())
      .def_rw("sigmoid", &Routing::sigmoid)
      .def_rw("choice_bias", &Routing::choice_bias)
      .def_rw("expert_scales", &Routing::expert_scales);

  nb::class_<Rope>(m, "Rope").def(nb::init<Vector, float>());
  nb::class_<Attention>(m, "Attention")
      .def(nb::init<Shared, KvPlace, std::shared_ptr<Rope>, Buffer, std::optional<Buffer>,
                    std::optional<Buffer>, Buffer, int, float>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
           nb::arg(), nb::arg("window"), nb::arg("scale"))
      .def_rw("query_norm", &Attention::query_norm)
      .def_rw("key_norm", &Attention::key_norm)
      .def_rw("value_norm", &Attention::value_norm)
      .def_rw("epsilon", &Attention::epsilon)
      .def_rw("sinks", &Attention::sinks)
      .def_rw("stores_only", &Attention::stores_only)
      .def_rw("skips_first", &Attention::skips_first)
      .def_rw("softcap", &Attention::softcap)
      .def_rw("query_growth", &Attention::query_growth);

  nb::class_<State>(m, "State").def(nb::init<Shared, int, int, std::vector<StatePlace>>());
  nb::class_<ShortConv>(m, "ShortConv").def(nb::init<State, Buffer, Buffer, Buffer, Activation>());
  nb::class_<DeltaRule>(m, "DeltaRule")
      .def(nb::init<State, Buffer, Buffer, Buffer, Buffer, Buffer, int, int, bool, Vector, Vector,
                    Vector, float>());
}

void bind_program(nb::module_& m) {
  nb::class_<Program>(m, "Program")
      .def(nb::init<const Device&>(), nb::keep_alive<1, 2>())
      .def("embed", &Program::embed)
      .def("gather", &Program::gather)
      .def("concat", &Program::concat)
      .def("normalise", [](Program& p, const Buffer& x, Floats weight, float epsilon,
                           const Buffer& out) { p.normalise(x, copy(weight), epsilon, out); })
      .def("matmul", &Program::matmul)
      .def("add", &Program::add, nb::arg(), nb::arg(), nb::arg(), nb::arg("scale") = 1.f)
      .def("elementwise", &Program::elementwise, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg())
      .def("low_rank", &Program::low_rank, nb::arg(), nb::arg().none(), nb::arg())
      .def("route", &Program::route)
      .def("experts", &Program::experts)
      .def("attend", &Program::attend)
      .def("convolve", &Program::convolve)
      .def("delta_rule", &Program::delta_rule)
      .def(
          "run_batch",
          [](Program& p, Rows& rows, Ints indices, Ints starts, Ints counts,
             const std::optional<Array<int32_t>>& drafts) {
            return p.run_batch(rows, view(indices), view(starts), view(counts),
                               drafts ? view(*drafts) : Indices());
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg("drafts") = nb::none(), WithoutGil())
      .def(
          "run_with_images",
          [](Program& p, Rows& rows, Ints indices, Ints starts, Ints counts, Ints drafts,
             Ints places, Floats image_rows, Ints ends, bool windowed_only, Ints rotary) {
            return p.run_batch(
                rows, view(indices), view(starts), view(counts), view(drafts),
                {view(places), view(image_rows), view(ends), windowed_only, view(rotary)});
          },
          WithoutGil())
      .def(
          "run_gathered",
          [](Program& p, Ints gathered, int available) {
            p.run_gathered(view(gathered), available);
          },
          WithoutGil());
}

void bind_runner(nb::module_& m) {
  using Stack = std::vector<Matrix>;
  nb::class_<Experts>(m, "Experts")
      .def(nb::init<const Device&, Stack, Stack, Stack, Activation>(), nb::keep_alive<1, 2>());
  nb::class_<Runner>(m, "Runner")
      .def(nb::init<std::vector<Experts>, int>(), nb::keep_alive<1, 2>())
      .def("compute", &Runner::compute, WithoutGil())
      .def("wake", &Runner::wake)
      .def("stop", &Runner::stop, WithoutGil())
      .def_ro("input_column", &Runner::input_column)
      .def_ro("route_column", &Runner::route_column)
      .def_ro("result_column", &Runner::result_column)
      .def(
          "mailbox",
          [](const Runner& runner) {
            const Buffer& b = runner.mailbox;
            return nb::ndarray<nb::numpy, float>(b.row(0), {size_t(b.rows), b.stride});
          },
          nb::rv_policy::reference_internal);
}

void bind_encoder(nb::module_& m) {
  nb::class_<Encoder, Program>(m, "Encoder")
      .def(nb::init<const Device&>(), nb::keep_alive<1, 2>())
      .def("layer_norm",
           [](Encoder& e, const Buffer& x, Floats weight, Floats bias, float epsilon,
              const Buffer& out) { e.layer_norm(x, copy(weight), copy(bias), epsilon, out); })
      .def(
          "attend_whole",
          [](Encoder& e, int heads, const Buffer& queries, const Buffer& keys, const Buffer& values,
             const Buffer& out, std::optional<Buffer> turns) {
            e.attend_whole({heads, queries, keys, values, out, turns});
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def_prop_ro("size", &Encoder::size)
      .def(
          "run_whole",
          [](Encoder& e, Ints lengths, int first, int end) {
            e.run_whole(view(lengths), first, end);
          },
          WithoutGil());
}

void bind_sampling(nb::module_& m) {
  m.def("sample", [](const Device& device, Rows& rows, const Buffer& logits, int vocabulary,
                     Ints indices, Ints positions,
                     const std::vector<std::pair<int, Array<int32_t>>>& masks,
                     const std::vector<int32_t>& processed) {
    std::vector<Indices> by_place(indices.size());
    for (const auto& [place, words] : masks) {
      require(words.size() > 0, "a mask is empty");
      by_place[in_range("a mask's place", place, 0, int64_t(by_place.size()) - 1)] = view(words);
    }
    std::vector<int32_t> drawn;
    {
      nb::gil_scoped_release released;
      const LogitPositions wanted{logits, vocabulary, view(indices), view(positions)};
      drawn = sample(device, rows, wanted, by_place);
      if (!processed.empty()) process(device, rows, wanted, processed, by_place);
    }
    return to_numpy(drawn, {drawn.size()});
  });

  m.def("score", [](const Device& device, Rows& rows, const Buffer& logits, int vocabulary,
                    Ints indices, Ints positions, int top) {
    Scores s;
    {
      nb::gil_scoped_release released;
      s = score(device, rows, {logits, vocabulary, view(indices), view(positions)}, top);
    }
    const size_t count = indices.size();
    return nb::make_tuple(to_numpy(s.logprobs, {count}), to_numpy(s.ranks, {count}),
                          to_numpy(s.top_ids, {count, size_t(top)}),
                          to_numpy(s.top_logprobs, {count, size_t(top)}));
  });
}

}  // namespace

NB_MODULE(_native, m) {
  // An engine on a daemon thread is still alive when the interpreter exits.
  nb::set_leak_warnings(false);
  m.def("instruction_sets", instruction_sets);
  m.def("weight_types", [] {
    std::vector<std::string> names;
    for (const Format& format : kFormats)
      if (!format.words) names.push_back(format.name);
    return names;
  });
  m.def("head_page_bytes", [](int head_dim) {
    return 2 * key_halves(in_range("the head size", head_dim, 2, kMaxHeadDim)) * sizeof(uint16_t);
  });
  m.attr("SANITIZED") = kSanitized;
  m.attr("MAX_HEAD_DIM") = kMaxHeadDim;
  m.attr("MAX_THREADS") = kMaxThreads;
  m.attr("MAX_SLICE") = kMaxSlice;
  m.attr("INT_NORM") = kIntNorm;
  m.attr("MAX_EXTENT") = kMaxExtent;
  bind_storage(m);
  bind_layers(m);
  bind_program(m);
  bind_runner(m);
  bind_encoder(m);
  bind_sampling(m);
}
