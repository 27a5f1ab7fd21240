#include "runner.h"

#include <cstdio>

#include "cores.h"

namespace tandem {

Runner::Runner(std::vector<Experts> layers, int rows)
    : layers_(std::move(layers)),
      input_column(kPanel),
      route_column(input_column + round_up(layers_.at(0).inputs(), kPanel)),
      result_column(route_column + round_up(layers_[0].count(), kPanel)),
      mailbox(in_range("the mailbox's row count", rows, 1, INT32_MAX / kMaxLayers - 1),
              result_column + layers_[0].outputs()) {
  in_range("the number of layers", layers_.size(), 1, kMaxLayers);
  for (const Experts& layer : layers_) {
    require_equal("a layer's input width", layer.inputs(), layers_[0].inputs());
    require_equal("a layer's expert count", layer.count(), layers_[0].count());
    require_equal("a layer's output width", layer.outputs(), layers_[0].outputs());
  }
}

Buffer Runner::columns(int first, int width) const {
  Buffer part = mailbox;
  part.width = width, part.memory = Memory(mailbox.memory, (uint8_t*)(mailbox.row(0) + first));
  return part;
}

void Runner::compute(int layer, int rows) {
  const Experts& experts = layers_[in_range("the layer", layer, 0, layers_.size() - 1)];
  const Buffer results = columns(result_column, experts.outputs());
  in_range("a request's row count", rows, 1, mailbox.rows);
  const auto start = Clock::now();
  for (int row = 0; row < rows; row++) std::fill_n(results.row(row), results.width, 0.f);
  const int used = experts.add(columns(input_column, experts.inputs()),
                               columns(route_column, experts.count()), rows, 1, results, scratch_);
  if (!used) return;
  const float each = std::chrono::duration<float>(Clock::now() - start).count() / used;
  // One stall, such as that of waking the threads, says little about the next request.
  float& pace = mailbox.row(rows - 1)[kPaceColumn];
  pace = pace ? pace + (std::min(each, 2 * pace) - pace) / 16 : each;
}

void Runner::wake() {
  if (!thread_.joinable() && !stopped_) thread_ = std::thread(&Runner::serve, this);
  std::lock_guard lock(mutex_);
  woken_ = true, wakeup_.notify_one();
}

void Runner::stop() {
  stopped_ = true, wake();
  if (thread_.joinable()) thread_.join();
}

// A GPU cannot wake a thread. So this one naps for a small part of the time that it has been idle.
void Runner::serve() try {
  start_native_thread();
  for (auto busy = Clock::now(); !stopped_;) {
    const auto idle = Clock::now() - busy;
    if (idle < 2ms ? spin_until([&] { return flag(0); }) : flag(0)) {
      const int layer = flag(0) % kMaxLayers;
      const int rows = in_range("a request's row count", flag(0) / kMaxLayers, 1, mailbox.rows);
      for (int row = 1; row < rows; row++)
        while (!spin_until([&] { return flag(row); }))
          if (stopped_) return;
      compute(layer, rows);
      for (int row = rows - 1; row >= 0; row--)
        __atomic_store_n((int*)mailbox.row(row), 0, __ATOMIC_RELEASE);
      busy = Clock::now();
    } else if (idle >= 2ms) {
      std::unique_lock lock(mutex_);
      const auto nap = std::min<Clock::duration>(idle / 16, 250ms);
      if (wakeup_.wait_for(lock, nap, [&] { return woken_.exchange(false); })) busy = Clock::now();
    }
  }
} catch (const std::exception& error) {  // The asker's wait is bounded, and ends in an error.
  std::fprintf(stderr, "The thread that computes experts has ended: %s\n", error.what());
}

}  // namespace tandem
