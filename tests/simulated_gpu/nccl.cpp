// NCCL between processes of one host. An operation holds its stream until its peers' streams reach it too.
#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "device.h"

constexpr int RANKS = 8;
constexpr size_t PAYLOAD = 1 << 16;  // larger messages take their time and carry no data

struct Message { size_t signature; Clock::time_point posted; char data[PAYLOAD]; };
struct Link { std::atomic<long> sent, received; Clock::time_point taken; Message message; };
struct Seat { std::atomic<long> arrived, splits; int colors[2], keys[2]; Message messages[2]; Link to[RANKS]; };
struct Shared { std::atomic<int> joined; Seat seats[RANKS]; };

struct ncclComm {
  std::string name;
  int rank, size;
  Shared* shared;
  long splits = 0;
  cudaEvent_t last = nullptr;  // NCCL runs a communicator's operations in issue order, whatever their streams
  std::atomic<long> finished{0};
  std::atomic<bool> aborted{false};
  Seat* begin() { return shared->seats; }
  Seat* end() { return shared->seats + size; }
};

// `advance` is given the time at which its stream arrived, and says whether its peers have arrived too.
struct Operation { ncclComm* comm; size_t bytes; std::function<bool(Clock::time_point)> advance; };
static thread_local int group_depth;
static thread_local std::map<cudaStream_t, std::vector<Operation>> grouped;

static double transfer_seconds(size_t bytes) {
  const char* rate = getenv("SIMULATED_GPU_BYTES_PER_SECOND");
  return 20e-6 + bytes / (rate ? atof(rate) : 1e9);
}

API ncclResult_t ncclGroupStart() { group_depth++; return ncclSuccess; }
API ncclResult_t ncclGroupEnd() {
  if (--group_depth) return ncclSuccess;
  for (auto& [stream, batch] : std::exchange(grouped, {})) {
    for (auto& each : batch) cudaStreamWaitEvent(stream, each.comm->last);
    enqueue(stream, [batch = batch] {
      auto left = batch;
      poll_until([&, arrival = stream_time] {
        std::erase_if(left, [&](Operation& each) {
          if (!each.comm->aborted) return each.advance(arrival);
          wait_until(Clock::now());
          return true;
        });
        return left.empty();
      });
      size_t bytes = 0;
      for (auto& each : batch) bytes += each.bytes;
      occupy(transfer_seconds(bytes));
    });
    for (auto& each : batch) record_event(each.comm->last, stream);
  }
  return ncclSuccess;
}
static ncclResult_t issue(cudaStream_t stream, Operation operation) {
  ncclGroupStart();
  grouped[stream].push_back(std::move(operation));
  return ncclGroupEnd();
}

static size_t width(ncclDataType_t type) {
  return type == ncclInt64 || type == ncclUint64 || type == ncclFloat64 ? 8
       : type == ncclInt32 || type == ncclUint32 || type == ncclFloat32 ? 4
       : type == ncclFloat16 || type == ncclBfloat16 ? 2 : 1;
}
static void carry(void* to, const void* from, size_t bytes) { if (to && from && bytes <= PAYLOAD) memmove(to, from, bytes); }

// Ranks that disagree on the operation or its size wait for ever, as they can in NCCL.
static ncclResult_t collective(char kind, ncclComm* c, cudaStream_t stream, const void* input, size_t bytes, size_t moved,
                               std::function<void(int rank, const char* data)> take) {
  size_t signature = bytes << 8 | kind;
  return issue(stream, {c, moved, [=, turn = 0L](Clock::time_point arrival) mutable {
    Seat& mine = c->shared->seats[c->rank];
    if (!turn) {
      if (c->finished != mine.arrived) return false;
      turn = mine.arrived + 1;
      mine.messages[turn % 2].signature = signature, mine.messages[turn % 2].posted = arrival;
      carry(mine.messages[turn % 2].data, input, bytes);
      mine.arrived = turn;
    }
    for (Seat& seat : *c) if (seat.arrived < turn || seat.messages[turn % 2].signature != signature) return false;
    for (Seat& seat : *c) wait_until(seat.messages[turn % 2].posted);
    for (int rank = 0; rank < c->size; rank++) take(rank, c->shared->seats[rank].messages[turn % 2].data);
    c->finished = turn;
    return true;
  }});
}

// A reduction returns this rank's own input.
API ncclResult_t ncclAllReduce(const void* in, void* out, size_t n, ncclDataType_t t, ncclRedOp_t, ncclComm_t c, cudaStream_t s) {
  size_t bytes = n * width(t);
  return collective('a', c, s, in, bytes, bytes, [=](int rank, const char* data) { if (rank == c->rank) carry(out, data, bytes); });
}
API ncclResult_t ncclReduce(const void* in, void*, size_t n, ncclDataType_t t, ncclRedOp_t, int, ncclComm_t c, cudaStream_t s) {
  return collective('r', c, s, in, n * width(t), n * width(t), [](int, const char*) {});
}
API ncclResult_t ncclReduceScatter(const void* in, void*, size_t n, ncclDataType_t t, ncclRedOp_t, ncclComm_t c, cudaStream_t s) {
  return collective('s', c, s, in, n * width(t), n * width(t) * c->size, [](int, const char*) {});
}
API ncclResult_t ncclAlltoAll(const void* in, void*, size_t n, ncclDataType_t t, ncclComm_t c, cudaStream_t s) {
  return collective('t', c, s, in, n * width(t), n * width(t) * c->size, [](int, const char*) {});
}
API ncclResult_t ncclAllGather(const void* in, void* out, size_t n, ncclDataType_t t, ncclComm_t c, cudaStream_t s) {
  size_t bytes = n * width(t);
  return collective('g', c, s, in, bytes, bytes * c->size, [=](int rank, const char* data) { carry((char*)out + rank * bytes, data, bytes); });
}
API ncclResult_t ncclBroadcast(const void* in, void* out, size_t n, ncclDataType_t t, int root, ncclComm_t c, cudaStream_t s) {
  size_t bytes = n * width(t);
  return collective('b', c, s, in, bytes, bytes, [=](int rank, const char* data) { if (rank == root) carry(out, data, bytes); });
}
API ncclResult_t ncclBcast(void* buffer, size_t n, ncclDataType_t t, int root, ncclComm_t c, cudaStream_t s) {
  return ncclBroadcast(buffer, buffer, n, t, root, c, s);
}

API ncclResult_t ncclSend(const void* in, size_t n, ncclDataType_t t, int peer, ncclComm_t c, cudaStream_t s) {
  Link* link = &c->shared->seats[c->rank].to[peer];
  return issue(s, {c, n * width(t), [=, turn = 0L](Clock::time_point arrival) mutable {
    if (!turn && link->sent == link->received) {
      carry(link->message.data, in, n * width(t));
      link->message.posted = arrival, turn = ++link->sent;
    }
    if (!turn || link->received < turn) return false;
    wait_until(link->taken);
    return true;
  }});
}
API ncclResult_t ncclRecv(void* out, size_t n, ncclDataType_t t, int peer, ncclComm_t c, cudaStream_t s) {
  Link* link = &c->shared->seats[peer].to[c->rank];
  return issue(s, {c, n * width(t), [=](Clock::time_point arrival) {
    if (link->sent == link->received) return false;
    wait_until(link->taken = std::max(arrival, link->message.posted));
    carry(out, link->message.data, n * width(t));
    return ++link->received > 0;
  }});
}

static ncclResult_t join(ncclComm_t* comm, const std::string& name, int size, int rank) {
  if (size > RANKS) return ncclInvalidArgument;
  int file = shm_open(name.c_str(), O_CREAT | O_RDWR, 0600);
  if (file < 0 || ftruncate(file, sizeof(Shared))) return ncclSystemError;
  auto* shared = (Shared*)mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  if (++shared->joined == size) shm_unlink(name.c_str());
  poll_until([&] { return shared->joined == size; });
  *comm = new ncclComm{name, rank, size, shared};
  (*comm)->last = new_event();
  return ncclSuccess;
}
API ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  snprintf(id->internal, sizeof id->internal, "/simulated-gpu-%d-%u", getpid(), std::random_device()());
  return ncclSuccess;
}
API ncclResult_t ncclCommInitRank(ncclComm_t* c, int size, ncclUniqueId id, int rank) { return join(c, id.internal, size, rank); }
API ncclResult_t ncclCommInitRankConfig(ncclComm_t* c, int size, ncclUniqueId id, int rank, ncclConfig_t*) { return join(c, id.internal, size, rank); }
API ncclResult_t ncclCommSplit(ncclComm_t c, int color, int key, ncclComm_t* part, ncclConfig_t*) {
  long turn = ++c->splits;
  Seat& mine = c->shared->seats[c->rank];
  mine.colors[turn % 2] = color, mine.keys[turn % 2] = key, mine.splits = turn;
  poll_until([&] { return std::all_of(c->begin(), c->end(), [&](Seat& seat) { return seat.splits >= turn; }); });
  *part = nullptr;
  if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  int size = 0, rank = 0;
  for (Seat& seat : *c) {
    if (seat.colors[turn % 2] == color) size++, rank += std::pair(seat.keys[turn % 2], &seat) < std::pair(key, &mine);
  }
  return join(part, c->name + "." + std::to_string(turn) + "." + std::to_string(color), size, rank);
}
API ncclResult_t ncclCommAbort(ncclComm_t c) { if (c) c->aborted = true; return ncclSuccess; }
API ncclResult_t ncclCommCount(const ncclComm_t c, int* size) { *size = c->size; return ncclSuccess; }
API ncclResult_t ncclCommUserRank(const ncclComm_t c, int* rank) { *rank = c->rank; return ncclSuccess; }
API ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { *error = ncclSuccess; return ncclSuccess; }
