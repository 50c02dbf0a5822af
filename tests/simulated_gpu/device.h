// What the CUDA and NCCL halves share: a stream is a thread that runs its queue in order.
#pragma once
#include <cuda_runtime_api.h>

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

inline void occupy(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

inline void poll_until(const std::function<bool()>& holds) {
  while (!holds()) occupy(100e-6);
}
