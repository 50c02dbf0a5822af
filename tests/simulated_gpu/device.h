// What the CUDA and NCCL halves share: a stream is a thread that runs its queue in order.
#pragma once
#include <cuda_runtime_api.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <thread>

#include "hardware.h"

using Clock = std::chrono::steady_clock;
using Task = std::function<void()>;

void enqueue(cudaStream_t stream, Task task);

// Events for NCCL's own use, which the counters leave out.
cudaEvent_t new_event();
void record_event(cudaEvent_t event, cudaStream_t stream);

// A device keeps time whether or not the host has a core free. So each stream's thread has a clock of its own,
// which only work and waits move. A thread that wakes late catches up, and its events never show the delay.
inline thread_local Clock::time_point stream_time;

inline void wait_until(Clock::time_point time) { stream_time = std::max(stream_time, time); }

inline void occupy(double seconds) {
  stream_time += std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
  std::this_thread::sleep_until(stream_time);
}

inline void poll_until(const std::function<bool()>& holds) {
  while (!holds()) std::this_thread::sleep_for(std::chrono::microseconds(100));
}
