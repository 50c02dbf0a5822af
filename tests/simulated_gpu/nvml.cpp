// NVML, as libnvidia-ml.so.1. No wheel has its header, so the types and codes here are those of nvidia-ml-py.
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "hardware.h"

enum Result {
  SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7,
  DRIVER_NOT_LOADED = 9, ARGUMENT_VERSION_MISMATCH = 25,
};
enum ClockType : unsigned { GRAPHICS, SM, MEM, VIDEO, CLOCK_TYPES };
constexpr unsigned long long HW_SLOWDOWN = 0x8, HW_THERMAL_SLOWDOWN = 0x40, ALL_REASONS = 0x1ff;
constexpr size_t RESERVED_MEMORY = 512 << 20;

struct Utilization { unsigned gpu, memory; };
struct Memory { unsigned long long total, free, used; };
struct MemoryV2 { unsigned version; unsigned long long total, reserved, free, used; };
struct TemperatureV1 { unsigned version, sensor; int temperature; };
template <class Struct> constexpr unsigned version(unsigned number) { return sizeof(Struct) | number << 24; }

// A handle points at its device's element of this array.
using Handle = const char*;
static const char handles[DEVICES] = {};
static std::atomic<int> initializations;

// Variables are read at each call, so that a job can change them as it runs.
static bool has_fault(const char* name) {
  const char* fault = getenv("SIMULATED_GPU_NVML");
  return fault && !strcmp(fault, name);
}
static bool throttled(int device) {
  const char* chosen = getenv("SIMULATED_GPU_THROTTLED");
  return chosen && *chosen && atoi(chosen) == device;
}
static void hang_if(const char* fault) {
  if (has_fault(fault)) for (;;) pause();
}

// Checks what every call on a device checks, and then calls `answer` with CUDA's index of the device.
template <class Answer> static Result identify(Handle handle, const void* out, Answer answer) {
  if (!initializations) return UNINITIALIZED;
  for (int device = 0; device < DEVICES; device++) {
    if (handle == handles + device && out) return answer(device);
  }
  return INVALID_ARGUMENT;
}
// As `identify`, for the readings that have to ask the device, and so can hang.
template <class Answer> static Result measure(Handle handle, const void* out, Answer answer) {
  return identify(handle, out, [&](int device) { return hang_if("hang"), answer(device); });
}
template <class Out, class Value> static Result give(Out* out, Value value) { return *out = value, SUCCESS; }
static Result give_text(char* out, unsigned size, const char* text) {
  return strlen(text) < size ? (strcpy(out, text), SUCCESS) : INSUFFICIENT_SIZE;
}

// The library
API Result nvmlInitWithFlags(unsigned) {
  hang_if("hang-init");
  if (has_fault("fail-init")) return DRIVER_NOT_LOADED;
  initializations++;
  return SUCCESS;
}
API Result nvmlInit() { return nvmlInitWithFlags(0); }
API Result nvmlInit_v2() { return nvmlInitWithFlags(0); }
API Result nvmlShutdown() {
  int count = initializations;
  while (count && !initializations.compare_exchange_weak(count, count - 1)) {}
  return count ? SUCCESS : UNINITIALIZED;
}
API const char* nvmlErrorString(int result) {
  switch (result) {
    case SUCCESS: return "Success";
    case UNINITIALIZED: return "Uninitialized";
    case INVALID_ARGUMENT: return "Invalid Argument";
    case NOT_SUPPORTED: return "Not Supported";
    case NOT_FOUND: return "Not Found";
    case INSUFFICIENT_SIZE: return "Insufficient Size";
    case DRIVER_NOT_LOADED: return "Driver Not Loaded";
    case ARGUMENT_VERSION_MISMATCH: return "Argument Version Mismatch";
    default: return "Unknown Error";
  }
}
API Result nvmlSystemGetDriverVersion(char* out, unsigned size) {
  return !initializations ? UNINITIALIZED : !out ? INVALID_ARGUMENT : give_text(out, size, "580.00.00");
}

// Finding a device
static std::array<char, 41> uuid_text(int device) {
  std::array<char, 41> text;
  char* end = stpcpy(text.data(), "GPU");
  for (int i = 0; i < 16; i++) end += sprintf(end, i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", uuid(device)[i]);
  return text;
}
template <class Matches> static Result look_up(Handle* out, Result otherwise, Matches matches) {
  if (!initializations) return UNINITIALIZED;
  if (!out) return INVALID_ARGUMENT;
  for (int device = 0; device < DEVICES; device++) {
    if (matches(device)) return give(out, handles + device);
  }
  return otherwise;
}
API Result nvmlDeviceGetCount_v2(unsigned* out) { return !initializations ? UNINITIALIZED : !out ? INVALID_ARGUMENT : give(out, DEVICES); }
API Result nvmlDeviceGetHandleByIndex_v2(int index, Handle* out) {
  return look_up(out, INVALID_ARGUMENT, [&](int device) { return bus(device) == index; });
}
API Result nvmlDeviceGetHandleByUUID(const char* text, Handle* out) {
  return look_up(out, text ? NOT_FOUND : INVALID_ARGUMENT, [&](int device) { return text && !strcmp(text, uuid_text(device).data()); });
}
API Result nvmlDeviceGetIndex(Handle h, unsigned* out) { return identify(h, out, [&](int d) { return give(out, bus(d)); }); }
API Result nvmlDeviceGetName(Handle h, char* out, unsigned size) { return identify(h, out, [&](int) { return give_text(out, size, NAME); }); }
API Result nvmlDeviceGetUUID(Handle h, char* out, unsigned size) {
  return identify(h, out, [&](int d) { return give_text(out, size, uuid_text(d).data()); });
}

// Readings. README.md has a table of them.
API Result nvmlDeviceGetUtilizationRates(Handle h, Utilization* out) {
  return measure(h, out, [&](unsigned d) { return give(out, Utilization{90 + d, 40 + d}); });
}
static unsigned max_megahertz(ClockType type) { return type == MEM ? 2600 : type == VIDEO ? 1700 : 1980; }
API Result nvmlDeviceGetMaxClockInfo(Handle h, ClockType type, unsigned* out) {
  return measure(h, out, [&](int) { return type < CLOCK_TYPES ? give(out, max_megahertz(type)) : INVALID_ARGUMENT; });
}
API Result nvmlDeviceGetClockInfo(Handle h, ClockType type, unsigned* out) {
  return measure(h, out, [&](int d) {
    if (type >= CLOCK_TYPES) return INVALID_ARGUMENT;
    return give(out, (max_megahertz(type) - 10 * d) / (throttled(d) && type <= SM ? 2 : 1));
  });
}
API Result nvmlDeviceGetCurrentClocksEventReasons(Handle h, unsigned long long* out) {
  return measure(h, out, [&](int d) { return give(out, throttled(d) ? HW_SLOWDOWN | HW_THERMAL_SLOWDOWN : 0); });
}
API Result nvmlDeviceGetSupportedClocksEventReasons(Handle h, unsigned long long* out) {
  return measure(h, out, [&](int) { return give(out, ALL_REASONS); });
}
API Result nvmlDeviceGetCurrentClocksThrottleReasons(Handle h, unsigned long long* out) { return nvmlDeviceGetCurrentClocksEventReasons(h, out); }
API Result nvmlDeviceGetSupportedClocksThrottleReasons(Handle h, unsigned long long* out) { return nvmlDeviceGetSupportedClocksEventReasons(h, out); }
API Result nvmlDeviceGetTemperature(Handle h, unsigned sensor, unsigned* out) {
  return measure(h, out, [&](int d) { return sensor ? INVALID_ARGUMENT : give(out, (throttled(d) ? 90 : 60) + d); });
}
API Result nvmlDeviceGetTemperatureV(Handle h, TemperatureV1* out) {
  return identify(h, out, [&](int) {
    if (out->version != version<TemperatureV1>(1)) return ARGUMENT_VERSION_MISMATCH;
    return nvmlDeviceGetTemperature(h, out->sensor, (unsigned*)&out->temperature);
  });
}
API Result nvmlDeviceGetPowerUsage(Handle h, unsigned* out) { return measure(h, out, [&](int d) { return give(out, (400 + 10 * d) * 1000); }); }
API Result nvmlDeviceGetEnforcedPowerLimit(Handle h, unsigned* out) { return measure(h, out, [&](int d) { return give(out, (700 - 10 * d) * 1000); }); }
API Result nvmlDeviceGetPowerManagementLimit(Handle h, unsigned* out) { return nvmlDeviceGetEnforcedPowerLimit(h, out); }

// The first version counts the driver's reserved memory as used, and the second gives it apart.
static size_t allocated(int device) { return (10ull + device) << 30; }
API Result nvmlDeviceGetMemoryInfo(Handle h, Memory* out) {
  return measure(h, out, [&](int d) {
    size_t used = allocated(d) + RESERVED_MEMORY;
    return give(out, Memory{MEMORY, MEMORY - used, used});
  });
}
API Result nvmlDeviceGetMemoryInfo_v2(Handle h, MemoryV2* out) {
  return measure(h, out, [&](int d) {
    if (out->version != version<MemoryV2>(2)) return ARGUMENT_VERSION_MISMATCH;
    return give(out, MemoryV2{out->version, MEMORY, RESERVED_MEMORY, MEMORY - RESERVED_MEMORY - allocated(d), allocated(d)});
  });
}
API Result nvmlDeviceGetTotalEccErrors(Handle h, unsigned uncorrected, unsigned aggregate, unsigned long long* out) {
  return measure(h, out, [&](int d) {
    if (uncorrected > 1 || aggregate > 1) return INVALID_ARGUMENT;
    if (has_fault("no-ecc")) return NOT_SUPPORTED;
    return give(out, (uncorrected ? 0 : 10) + (aggregate ? 100 : 0) + d);
  });
}
