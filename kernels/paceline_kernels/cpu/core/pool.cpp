// Each thread starts on a contiguous share of the items, which keeps its reads sequential, and then
// takes what is left of the others'. So a job never waits for a thread that has no core to run on.
#include "pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

namespace paceline {
namespace {

constexpr int kMaxThreads = 64;
// Long enough to bridge the Python between two operators, short enough to give up the core when
// the other engine's turn comes.
constexpr auto kSpin = std::chrono::microseconds(150);

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Condition>
bool spin_until(const Condition& done) {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  for (int turn = 1; !done(); ++turn) {
    if (turn % 64 == 0 && std::chrono::steady_clock::now() > deadline) return false;
    relax();
  }
  return true;
}

struct Job {
  struct alignas(64) Share {
    std::atomic<int> next;
    int end;
  };
  void (*run)(const void*, int);
  const void* body;
  int threads;
  Share shares[kMaxThreads];

  void work(int thread) {
    for (int offset = 0; offset < threads; ++offset) {
      Share& share = shares[(thread + offset) % threads];
      for (int item; (item = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;)
        run(body, item);
    }
  }
};

class Pool {
 public:
  void resize(int count) {
    std::lock_guard<std::mutex> turn(caller_);
    threads_ = std::clamp(count, 1, kMaxThreads);
    for (; started_ < threads_; ++started_) std::thread(&Pool::serve, this, started_).detach();
  }

  void run(int items, void (*run)(const void*, int), const void* body) {
    std::lock_guard<std::mutex> turn(caller_);
    Job job;
    job.run = run;
    job.body = body;
    job.threads = std::min(threads_.load(), items);
    for (int thread = 0; thread < job.threads; ++thread) {
      job.shares[thread].next.store(items * thread / job.threads, std::memory_order_relaxed);
      job.shares[thread].end = items * (thread + 1) / job.threads;
    }
    job_ = &job;
    ++epoch_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    job.work(0);
    job_ = nullptr;
    while (!spin_until([&] { return helpers_ == 0; })) std::this_thread::yield();
  }

 private:
  void serve(int thread) {
    for (unsigned seen = 0;;) {
      const auto called = [&] { return epoch_ != seen && thread < threads_; };
      if (!spin_until(called)) {
        std::unique_lock<std::mutex> lock(sleep_);
        ++sleepers_;
        wake_.wait(lock, called);
        --sleepers_;
      }
      seen = epoch_;
      ++helpers_;  // Before reading the job, which lives on the caller's stack.
      if (Job* job = job_) job->work(thread);
      --helpers_;
    }
  }

  std::mutex caller_, sleep_;
  std::condition_variable wake_;
  int started_ = 1;
  std::atomic<int> threads_{1}, sleepers_{0};
  alignas(64) std::atomic<unsigned> epoch_{0};
  std::atomic<Job*> job_{nullptr};
  std::atomic<int> helpers_{0};
};

Pool& pool = *new Pool;  // Never destroyed: its threads outlive static destructors.

}  // namespace

void set_threads(int count) { pool.resize(count); }

void run_job(int items, void (*run)(const void*, int), const void* body) {
  if (items == 1) run(body, 0);
  if (items > 1) pool.run(items, run, body);
}

}  // namespace paceline
