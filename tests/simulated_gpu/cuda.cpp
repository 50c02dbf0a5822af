// The CUDA runtime, as far as torch needs it. Order and time are real; kernels compute nothing.
#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "device.h"

// Never destroyed: stream threads outlive static destructors.
template <class T> T& forever() { static T* it = new T; return *it; }
using Lock = std::lock_guard<std::recursive_mutex>;
#define LOCKED Lock lock(forever<std::recursive_mutex>())

// An instant host's time moves only when it waits for the device, so the device's times depend on the program alone.
static bool has_instant_host() { return getenv("SIMULATED_GPU_INSTANT_HOST"); }
static Clock::time_point host_time(Clock::time_point waited_until = {}) {
  static std::mutex mutex;
  static Clock::time_point time = Clock::now();
  std::lock_guard<std::mutex> lock(mutex);
  return time = has_instant_host() ? std::max(time, waited_until) : Clock::now();
}

// A node runs a task, records an event of the job's, or is one end of an edge between two of the graph's streams.
struct CUgraphNode_st { CUstream_st* stream; Task task; cudaEvent_t event = nullptr; int signals = 0, awaits = 0; };
struct CUgraph_st { std::deque<CUgraphNode_st> nodes; CUstream_st* origin; cudaStreamCaptureMode mode; unsigned long long id; bool broken = false, destroyed = false; };
struct CUgraphExec_st { CUgraph_st* graph; std::map<cudaGraphNode_t, cudaEvent_t> events; };

struct CUstream_st {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Task> queue;
  bool started = false;
  long pushed = 0, finished = 0;
  CUgraph_st* capture = nullptr;

  long push(Task task) {
    std::lock_guard<std::mutex> lock(mutex);
    queue.push_back([task = std::move(task), issued = host_time()] { wait_until(issued), task(); });
    if (!std::exchange(started, true)) std::thread([this] { run(); }).detach();
    changed.notify_all();
    return ++pushed;
  }
  void run() {
    for (std::unique_lock<std::mutex> lock(mutex);;) {
      changed.wait(lock, [&] { return !queue.empty(); });
      Task task = std::move(queue.front());
      lock.unlock(), task(), lock.lock();
      queue.pop_front(), finished++;
      changed.notify_all();
    }
  }
  void drain() {
    Clock::time_point reached;
    long turn = push([&] { reached = stream_time; });
    std::unique_lock<std::mutex> lock(mutex);
    changed.wait(lock, [&] { return finished >= turn; });  // so that a query then finds the stream idle
    host_time(reached);
  }
};

// One recording of an event. If it is timed, that is never before a query that found it unreached, whatever the reason.
class Recording {
  std::mutex mutex;
  std::condition_variable changed;
  Clock::time_point time;
  bool reached = false;

 public:
  void reach() {
    std::lock_guard<std::mutex> lock(mutex);
    wait_until(time);
    time = stream_time, reached = true;
    changed.notify_all();
  }
  bool query(bool timed) {
    std::lock_guard<std::mutex> lock(mutex);
    if (timed && !reached && !has_instant_host()) time = Clock::now();
    return reached;
  }
  Clock::time_point wait() {
    std::unique_lock<std::mutex> lock(mutex);
    changed.wait(lock, [&] { return reached; });
    return time;
  }
};

struct CUevent_st { std::shared_ptr<Recording> recording; CUgraph_st* capture = nullptr; bool timed = false; int edge = 0; };
struct Allocation { size_t size; cudaMemoryType type; int device; };
using Allocations = std::map<const char*, Allocation>;

static thread_local int device = 0;
static thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
static std::atomic<long> host_waits, contexts, streams_used;
static std::atomic<long> events_created, timed_events_created, events_recorded, event_queries, event_calls_during_capture;
static CUgraph_st* capturing;

API long simulated_gpu_host_waits() { return host_waits; }
API long simulated_gpu_contexts() { return contexts; }  // a bit for each device
API long simulated_gpu_streams_used() { return streams_used; }
API long simulated_gpu_events_created() { return events_created; }
API long simulated_gpu_timed_events_created() { return timed_events_created; }
API long simulated_gpu_events_recorded() { return events_recorded; }
API long simulated_gpu_event_queries() { return event_queries; }
API long simulated_gpu_event_calls_during_capture() { return event_calls_during_capture; }

static CUstream_st* resolve(cudaStream_t stream) {
  LOCKED;
  contexts |= 1 << device;
  if ((size_t)stream <= 2) stream = &forever<std::map<int, CUstream_st>>()[device];
  streams_used += forever<std::set<CUstream_st*>>().insert(stream).second;
  return stream;
}

void enqueue(cudaStream_t stream, Task task) {
  LOCKED;
  stream = resolve(stream);
  if (stream->capture) stream->capture->nodes.push_back({stream, std::move(task)});
  else stream->push(std::move(task));
}

// As in CUDA, asking about progress during a global-mode capture spoils it, from any thread.
static bool spoils_capture() {
  LOCKED;
  bool spoils = capturing && capturing->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
  if (spoils) capturing->broken = true;
  return spoils;
}

// Counts a call made during a capture, by any thread and in any mode, on an event or stream that is no part of it.
// Torch's own NCCL watchdog is left out: it polls finished work whenever its timer fires, in a bare job too.
static void count_if_outside_capture(CUgraph_st* part_of) {
  LOCKED;
  if (!capturing || part_of == capturing) return;
  char thread[16] = "";
  pthread_getname_np(pthread_self(), thread, sizeof thread);
  event_calls_during_capture += strcmp(thread, "pt_nccl_watchdg") != 0;
}

// Devices
API cudaError_t cudaGetDeviceCount(int* n) { *n = DEVICES; return cudaSuccess; }
API cudaError_t cudaGetDevice(int* d) { *d = device; return cudaSuccess; }
API cudaError_t cudaSetDevice(int d) { device = d; contexts |= 1 << d; return cudaSuccess; }
API cudaError_t cudaDriverGetVersion(int* v) { *v = CUDART_VERSION; return cudaSuccess; }
API cudaError_t cudaGetLastError() { return cudaSuccess; }
API cudaError_t cudaPeekAtLastError() { return cudaSuccess; }
API cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { *free = *total = MEMORY; return cudaSuccess; }
API cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) { *least = 0, *most = -3; return cudaSuccess; }
API cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int d) {
  *p = {};
  strcpy(p->name, NAME);
  memcpy(p->uuid.bytes, uuid(d).data(), sizeof p->uuid.bytes);
  p->major = 9, p->totalGlobalMem = MEMORY, p->multiProcessorCount = 132, p->warpSize = 32, p->pciBusID = bus(d);
  p->maxThreadsPerBlock = 1024, p->maxThreadsPerMultiProcessor = 2048, p->regsPerMultiprocessor = 65536;
  p->sharedMemPerBlock = 48 << 10, p->sharedMemPerBlockOptin = p->sharedMemPerMultiprocessor = 227 << 10;
  for (int i = 0; i < 3; i++) p->maxThreadsDim[i] = 1024, p->maxGridSize[i] = i ? 65535 : INT32_MAX;
  return cudaSuccess;
}
API cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? 9 : attribute == cudaDevAttrComputeCapabilityMinor ? 0 : 1024;
  return cudaSuccess;
}
API int cuDevicePrimaryCtxGetState(int d, unsigned* flags, int* active) { *flags = 0, *active = contexts >> d & 1; return 0; }
API int cuCtxGetCurrent(void** context) { *context = &contexts; return 0; }

// Memory: the device's is the host's
static cudaError_t allocate(void** pointer, size_t size, cudaMemoryType type) {
  LOCKED;
  contexts |= 1 << device;
  *pointer = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  forever<Allocations>()[(char*)*pointer] = {size, type, device};
  return cudaSuccess;
}
static Allocation find(const void* pointer) {
  LOCKED;
  auto& all = forever<Allocations>();
  auto after = all.upper_bound((const char*)pointer);
  if (after != all.begin() && pointer < (--after)->first + after->second.size) return after->second;
  return {0, cudaMemoryTypeUnregistered, -2};
}
API cudaError_t cudaMalloc(void** pointer, size_t size) { return allocate(pointer, size, cudaMemoryTypeDevice); }
API cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) { return allocate(pointer, size, cudaMemoryTypeHost); }
API cudaError_t cudaFree(void*) { return cudaSuccess; }  // torch caches its blocks, so little leaks
API cudaError_t cudaFreeHost(void*) { return cudaSuccess; }
API cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* a, const void* pointer) {
  *a = {find(pointer).type, find(pointer).device, (void*)pointer, (void*)pointer};
  return cudaSuccess;
}
API cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  if (find(from).type == cudaMemoryTypeUnregistered) {
    enqueue(stream, [to, staged = std::string((const char*)from, size)] { memcpy(to, staged.data(), staged.size()); });
  } else {
    enqueue(stream, [=] { memmove(to, from, size); });
    if (find(to).type == cudaMemoryTypeUnregistered) resolve(stream)->drain();
  }
  return cudaSuccess;
}
API cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}
API cudaError_t cudaMemsetAsync(void* to, int byte, size_t size, cudaStream_t stream) {
  enqueue(stream, [=] { memset(to, byte, size); });
  return cudaSuccess;
}

// Streams and events
static std::atomic<long> releases;
API void simulated_gpu_release() { releases++; }
API void simulated_gpu_hold(cudaStream_t stream) {
  enqueue(stream, [held = long(releases)] { poll_until([&] { return releases > held; }), wait_until(Clock::now()); });
}
static std::atomic<int> query_fault;
static std::atomic<long> blocked_queries;
API void simulated_gpu_fail_queries(int status) { query_fault = status; }  // -1 blocks them, until the next call
API long simulated_gpu_blocked_queries() { return blocked_queries; }
static cudaError_t planted_fault() {
  if (query_fault < 0) blocked_queries++, poll_until([] { return query_fault >= 0; });
  return cudaError_t(std::max(int(query_fault), 0));
}
API cudaError_t cudaStreamCreateWithPriority(cudaStream_t* s, unsigned, int) { *s = new CUstream_st; return cudaSuccess; }
API cudaError_t cudaStreamCreateWithFlags(cudaStream_t* s, unsigned) { *s = new CUstream_st; return cudaSuccess; }
API cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { *priority = 0; return cudaSuccess; }
API cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
API cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  host_waits++;
  resolve(stream)->drain();
  return cudaSuccess;
}
API cudaError_t cudaDeviceSynchronize() {
  if (spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  host_waits++;
  for (auto* stream : [] { LOCKED; return forever<std::set<CUstream_st*>>(); }()) stream->drain();
  return cudaSuccess;
}
API cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (cudaError_t fault = planted_fault()) return fault;
  stream = resolve(stream);
  std::lock_guard<std::mutex> lock(stream->mutex);
  return stream->queue.empty() ? cudaSuccess : cudaErrorNotReady;
}
API cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t call, void* data) {
  enqueue(stream, [=] { call(data), wait_until(Clock::now()); });
  return cudaSuccess;
}
cudaEvent_t new_event() { return new CUevent_st; }
API cudaError_t cudaEventCreateWithFlags(cudaEvent_t* e, unsigned flags) {
  events_created++, *e = new_event();
  timed_events_created += !(flags & cudaEventDisableTiming);
  (*e)->timed = !(flags & cudaEventDisableTiming);
  return cudaSuccess;
}
API cudaError_t cudaEventCreate(cudaEvent_t* e) { return cudaEventCreateWithFlags(e, 0); }
API cudaError_t cudaEventDestroy(cudaEvent_t e) { delete e; return cudaSuccess; }
void record_event(cudaEvent_t e, cudaStream_t stream) {
  LOCKED;
  if ((e->capture = resolve(stream)->capture)) {
    e->edge = e->capture->nodes.size() + 1;
    e->capture->nodes.push_back({.stream = resolve(stream), .signals = e->edge});
    return;
  }
  e->recording = std::make_shared<Recording>();
  enqueue(stream, [recording = e->recording] { recording->reach(); });
}
API cudaError_t cudaEventRecord(cudaEvent_t e, cudaStream_t stream) {
  LOCKED;
  events_recorded++;
  count_if_outside_capture(resolve(stream)->capture);
  record_event(e, stream);
  return cudaSuccess;
}
API cudaError_t cudaEventRecordWithFlags(cudaEvent_t e, cudaStream_t stream, unsigned flags) {
  LOCKED;
  if (flags != cudaEventRecordExternal) return cudaEventRecord(e, stream);
  if (!resolve(stream)->capture) return cudaErrorIllegalState;
  resolve(stream)->capture->nodes.push_back({.stream = resolve(stream), .event = e});
  return cudaSuccess;
}
API cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t e, unsigned) {
  LOCKED;
  if (e->capture) {
    if (e->capture == capturing) (resolve(stream)->capture = capturing)->nodes.push_back({.stream = resolve(stream), .awaits = e->edge});
  }
  else if (e->recording) enqueue(stream, [recording = e->recording] { wait_until(recording->wait()); });
  return cudaSuccess;
}
static bool passed(cudaEvent_t e) { return !e->recording || e->recording->query(e->timed); }
API cudaError_t cudaEventQuery(cudaEvent_t e) {
  if (cudaError_t fault = planted_fault()) return fault;
  LOCKED;
  event_queries++;
  count_if_outside_capture(e->capture);
  if (spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  return e->capture ? cudaErrorCapturedEvent : passed(e) ? cudaSuccess : cudaErrorNotReady;
}
API cudaError_t cudaEventSynchronize(cudaEvent_t e) {
  { LOCKED; count_if_outside_capture(e->capture); }
  if (spoils_capture()) return cudaErrorStreamCaptureUnsupported;
  host_waits++;
  if (auto recording = [&] { LOCKED; return e->recording; }()) host_time(recording->wait());
  return cudaSuccess;
}
API cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  if (cudaError_t fault = planted_fault()) return fault;
  LOCKED;
  count_if_outside_capture(start->capture == end->capture ? start->capture : nullptr);
  if (!start->recording || !end->recording) return cudaErrorInvalidResourceHandle;
  if (!passed(start) || !passed(end)) return cudaErrorNotReady;
  const char* drift = getenv("SIMULATED_GPU_CLOCK_DRIFT");
  double true_ms = std::chrono::duration<double, std::milli>(end->recording->wait() - start->recording->wait()).count();
  *ms = true_ms * (1 + (drift ? atof(drift) : 0));
  return cudaSuccess;
}

// Graphs: a replay runs each node on the stream that it was captured on, and the origin's on the launching stream
API cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) { std::swap(*mode, thread_mode); return cudaSuccess; }
API cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  LOCKED;
  static unsigned long long ids;
  resolve(stream)->capture = capturing = new CUgraph_st{{}, resolve(stream), mode, ++ids};
  return cudaSuccess;
}
API cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  LOCKED;
  for (auto* stream : forever<std::set<CUstream_st*>>()) stream->capture = nullptr;
  *graph = std::exchange(capturing, nullptr);
  return (*graph)->broken ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}
API cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                         cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t* count) {
  LOCKED;
  CUgraph_st* capture = (size_t)stream > 2 ? stream->capture : nullptr;
  *status = capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (capture && id) *id = capture->id;
  if (capture && graph) *graph = capture;
  if (count) *count = 0;
  return cudaSuccess;
}
API cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) { return cudaStreamGetCaptureInfo(stream, status); }
API cudaError_t cudaGraphDestroy(cudaGraph_t graph) { graph->destroyed = true; return cudaSuccess; }
API cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  if (graph->destroyed) return cudaErrorInvalidValue;
  for (size_t i = 0; nodes && i < *count; i++) nodes[i] = &graph->nodes[i];
  *count = graph->nodes.size();
  return cudaSuccess;
}
API cudaError_t cudaGraphNodeGetType(cudaGraphNode_t node, cudaGraphNodeType* type) {
  *type = node->event ? cudaGraphNodeTypeEventRecord : node->task ? cudaGraphNodeTypeKernel : cudaGraphNodeTypeEmpty;
  return cudaSuccess;
}
API cudaError_t cudaGraphEventRecordNodeGetEvent(cudaGraphNode_t node, cudaEvent_t* e) { *e = node->event; return cudaSuccess; }
API cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* exec, cudaGraph_t graph, unsigned long long) {
  *exec = new CUgraphExec_st{graph};
  for (auto& node : graph->nodes) if (node.event) (*exec)->events[&node] = node.event;
  return cudaSuccess;
}
API cudaError_t cudaGraphExecEventRecordNodeSetEvent(cudaGraphExec_t exec, cudaGraphNode_t node, cudaEvent_t e) {
  if (exec->graph->destroyed || !exec->events.contains(node) || !e) return cudaErrorInvalidValue;
  exec->events[node] = e;
  return cudaSuccess;
}
API cudaError_t cudaGraphLaunch(cudaGraphExec_t exec, cudaStream_t launching) {
  LOCKED;
  std::map<int, std::shared_ptr<Recording>> edges;
  for (auto& node : exec->graph->nodes) {
    cudaStream_t stream = node.stream == exec->graph->origin ? launching : node.stream;
    if (node.event) record_event(exec->events[&node], stream);
    else if (node.signals) enqueue(stream, [edge = edges[node.signals] = std::make_shared<Recording>()] { edge->reach(); });
    else if (node.awaits) enqueue(stream, [edge = edges[node.awaits]] { wait_until(edge->wait()); });
    else enqueue(stream, node.task);
  }
  return cudaSuccess;
}

// Kernels: torch.cuda._sleep(n) occupies its stream for n nanoseconds, and the rest take no time
static const void* spin_kernel;
static thread_local cudaStream_t launch_stream;
API void** __cudaRegisterFatBinary(void*) { static void* handle; return &handle; }
API void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name, ...) {
  if (strstr(name, "spin_kernel")) spin_kernel = kernel;
}
API unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) { launch_stream = stream; return 0; }
API cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) { *stream = launch_stream; return cudaSuccess; }
API cudaError_t __cudaGetKernel(const void** handle, const void* kernel) { *handle = kernel; return cudaSuccess; }
// A launch blocks while about 1,000 kernels are pending. Every 32nd leaves a marker, to keep that cheap.
static void wait_for_room(cudaStream_t stream) {
  struct Pending { long launches = 0; std::deque<std::shared_ptr<Recording>> markers; };
  std::shared_ptr<Recording> oldest;
  {
    LOCKED;
    Pending& pending = forever<std::map<CUstream_st*, Pending>>()[resolve(stream)];
    if (resolve(stream)->capture || ++pending.launches % 32) return;
    enqueue(stream, [marker = pending.markers.emplace_back(std::make_shared<Recording>())] { marker->reach(); });
    if (pending.markers.size() <= 32) return;
    oldest = pending.markers.front(), pending.markers.pop_front();
  }
  host_time(oldest->wait());
}
API cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t, cudaStream_t stream) {
  wait_for_room(stream);
  if (kernel == spin_kernel) enqueue(stream, [nanoseconds = *(int64_t*)arguments[0]] { occupy(nanoseconds * 1e-9); });
  return cudaSuccess;
}
API cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}
API cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* a, const void*) {
  *a = {};
  a->maxThreadsPerBlock = 1024, a->numRegs = 32, a->ptxVersion = a->binaryVersion = 90;
  return cudaSuccess;
}
API cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) { *blocks = 2; return cudaSuccess; }
