// Computes experts for a GPU, which asks through memory that both can read.
//
// The mailbox has a row for each token: a flag, its input, its route (see experts.h) and its
// result. The asker fills in the input and the route, then sets the flag to rows * kMaxLayers +
// layer. The runner clears the flags once the results are there, the first row's last.
//
// Before that, it notes its pace in the request's last row: the seconds that an expert has lately
// taken in requests of that many rows. By it the asker decides how many to leave to the cores.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "experts.h"

namespace tandem {

constexpr int kMaxLayers = 4096, kPaceColumn = 2;

class Runner {
 public:
  Runner(std::vector<Experts> layers, int rows);
  ~Runner() { stop(); }

  // What a request does, on the caller's thread and with no flags.
  void compute(int layer, int rows);
  // Starts the thread, or says that requests are near. That only shortens the first one's wait.
  void wake();
  void stop();

 private:
  const std::vector<Experts> layers_;

 public:
  const int input_column, route_column, result_column;
  const Buffer mailbox;

 private:
  void serve();
  int flag(int row) const { return __atomic_load_n((int*)mailbox.row(row), __ATOMIC_ACQUIRE); }
  Buffer columns(int first, int width) const;

  Scratch scratch_;
  std::atomic<bool> woken_ = false, stopped_ = false;
  std::mutex mutex_;
  std::condition_variable wakeup_;
  std::thread thread_;
};

}  // namespace tandem
