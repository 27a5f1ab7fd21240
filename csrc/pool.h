// The process's one pool of threads. Models take turns on it, so they never compete for cores.
#pragma once

namespace tandem {

constexpr int kMaxThreads = 1024;

void run_tasks(int threads, int tasks, void (*run)(const void* body, int task), const void* body);

// Calls `body(task)`, which must not throw, for each task. The caller is one of the threads.
template <class Body>
void parallel_for(int threads, int tasks, const Body& body) {
  run_tasks(
      threads, tasks, [](const void* p, int task) { (*(const Body*)p)(task); }, &body);
}

}  // namespace tandem
