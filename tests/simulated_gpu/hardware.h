// The simulated machine, which CUDA and NVML describe alike. `device` is always CUDA's index.
#pragma once
#include <array>
#include <cstddef>

#define API extern "C" __attribute__((visibility("default")))

constexpr int DEVICES = 8;
constexpr size_t MEMORY = 80ull << 30;
constexpr char NAME[] = "Simulated GPU";

// NVML counts devices in the order of their buses, and CUDA need not. Here no device has the same index in both.
constexpr int bus(int device) { return (device + 3) % DEVICES; }

inline std::array<unsigned char, 16> uuid(int device) {
  std::array<unsigned char, 16> bytes;
  for (int i = 0; i < 16; i++) bytes[i] = 0x5a + 37 * device + 101 * i;
  return bytes;
}
