// A thread pool for jobs of a few microseconds, on cores that other processes also want.
#pragma once

namespace paceline {

// Sets how many threads, the caller included, work on each later job.
void set_threads(int count);

void run_job(int items, void (*run)(const void* body, int item), const void* body);

// Calls body(0) to body(items - 1), and returns when all have finished.
template <class Body>
void parallel_for(int items, const Body& body) {
  run_job(items, [](const void* erased, int item) { (*static_cast<const Body*>(erased))(item); },
          &body);
}

}  // namespace paceline
