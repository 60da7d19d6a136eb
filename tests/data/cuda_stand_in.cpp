// A CUDA driver and an NCCL on the CPU, for testing what happens between GPUs without any. NVIDIA's
// header holds each definition to its real signature. It has four H100s, and runs no kernel.
//
// STAND_IN_ISLANDS has a letter for each GPU. Those with the same letter have peer access.
#include <cuda.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

struct CUctx_st {
  int device;
};
struct CUstream_st {
  int device;
};

namespace {

constexpr int GPUS = 4, SWITCH = -1;
// The switch's pages are larger, so that a caller who does not ask for them fails.
constexpr size_t PAGE = 2 << 20, MULTICAST_PAGE = 4 << 20;

CUctx_st contexts[GPUS] = {{0}, {1}, {2}, {3}};
thread_local std::vector<CUcontext> pushed;
thread_local std::vector<std::tuple<void*, size_t, std::string>> receives;
thread_local bool blocks;

// Threads may outlive the process's destructors, so this is leaked.
struct State {
  std::mutex lock;
  std::map<std::string, int> counts;
  // Memory is a file. These give its GPU by its inode, and by where it is mapped.
  std::map<uint64_t, int> owners, mapped;
  std::map<std::string, std::deque<std::string>> mail;
}& state = *new State;

using Guard = std::unique_lock<std::mutex>;

int current() { return pushed.empty() ? -1 : pushed.back()->device; }

int count(const std::string& event) {
  const Guard guard(state.lock);
  return ++state.counts[event];
}

bool reaches(int device, int owner) {
  const char* const islands = getenv("STAND_IN_ISLANDS");
  return owner == SWITCH || !islands || islands[device] == islands[owner];
}

uint64_t inode(int descriptor) {
  struct stat status;
  fstat(descriptor, &status);
  return status.st_ino;
}

CUresult verdict(bool holds) { return holds ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

// What the driver does only for a stream of the current context.
CUresult on(CUstream stream) {
  return stream->device == current() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

template <class T, class Value>
CUresult give(T* result, Value value) {
  *result = (T)value;
  return CUDA_SUCCESS;
}

CUresult create(CUmemGenericAllocationHandle* handle, size_t bytes, int owner) {
  const int descriptor = memfd_create("gpu", 0);
  const Guard guard(state.lock);
  state.owners[inode(descriptor)] = owner;
  *handle = descriptor;
  return verdict(ftruncate(descriptor, bytes) == 0);
}

CUresult copy(void* to, const void* from, size_t bytes, CUstream stream) {
  memcpy(to, from, bytes);
  return on(stream);
}

struct Communicator {
  std::string id;
  int member, device;
  bool blocks;

  std::string box(int from, int to) const {
    return id + " " + std::to_string(from) + " " + std::to_string(to);
  }
};

struct Id {
  char text[128];
};

struct Config {
  size_t size;
  unsigned magic, version;
  int blocking;
};

// Says whether all that this thread awaits has come.
bool deliver() {
  const Guard guard(state.lock);
  for (; !receives.empty(); receives.pop_back()) {
    const auto& [to, bytes, name] = receives.back();
    auto& box = state.mail[name];
    if (box.empty()) return false;
    box.front().copy(static_cast<char*>(to), bytes);
    box.pop_front();
  }
  return true;
}

int close_communicator(Communicator* communicator) {
  {
    const Guard guard(state.lock);
    state.counts["closed during a call"] +=
        state.counts["calls begun"] != state.counts["calls ended"];
  }
  count(current() == communicator->device ? "closed on its GPU" : "closed on another GPU");
  delete communicator;
  return 0;
}

}  // namespace

extern "C" {

int stand_in_count(const char* event) {
  const Guard guard(state.lock);
  return state.counts[event];
}

// ---- Devices and contexts

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return give(version, 13000); }
CUresult cuDeviceGetCount(int* gpus) { return give(gpus, GPUS); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return give(device, ordinal); }
CUresult cuDeviceGetName(char* name, int room, CUdevice) {
  return verdict(snprintf(name, room, "Stand-in H100") > 0);
}
CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) { return give(uuid->bytes, device); }
CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return give(can, reaches(device, peer));
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return give(value, 9);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return give(value, 0);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return give(value, 132);
    case CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      return give(value, 1);
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  return give(name, error == CUDA_ERROR_INVALID_DEVICE ? "CUDA_ERROR_INVALID_DEVICE" : "an error");
}
CUresult cuGetErrorString(CUresult error, const char** text) {
  return give(text, error == CUDA_ERROR_INVALID_DEVICE ? "invalid device ordinal" : "refused");
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return give(context, &contexts[device]);
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  return give(context, pushed.empty() ? nullptr : pushed.back());
}
CUresult cuCtxPushCurrent(CUcontext context) {
  pushed.push_back(context);
  return CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = pushed.back();
  pushed.pop_back();
  return CUDA_SUCCESS;
}
CUresult cuCtxSynchronize() { return verdict(current() >= 0); }

// ---- Streams and kernels

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  return give(stream, new CUstream_st{current()});
}
CUresult cuStreamDestroy(CUstream stream) {
  delete stream;
  return CUDA_SUCCESS;
}
CUresult cuStreamSynchronize(CUstream stream) { return on(stream); }
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  return give(status, CU_STREAM_CAPTURE_STATUS_NONE);
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return CUDA_SUCCESS; }

// A module and its function stand for the context that has loaded them.
CUresult cuModuleLoadData(CUmodule* module, const void*) { return give(module, pushed.back()); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  return give(function, module);
}
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void**, void**) {
  count("launched on " + std::to_string(current()));
  return (CUcontext)function == pushed.back() ? on(config->hStream) : CUDA_ERROR_INVALID_HANDLE;
}

// ---- Ordinary memory

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return give(address, aligned_alloc(256, (bytes + 255) / 256 * 256));
}
CUresult cuMemFree(CUdeviceptr address) { return cuMemFreeHost((void*)address); }
CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned) {
  return give(address, malloc(bytes));
}
CUresult cuMemFreeHost(void* address) {
  free(address);
  return CUDA_SUCCESS;
}
CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char byte, size_t bytes, CUstream stream) {
  memset((void*)address, byte, bytes);
  return on(stream);
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return copy((void*)to, from, bytes, stream);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return copy(to, (void*)from, bytes, stream);
}

// ---- Memory that GPUs share. A handle is a file's descriptor.

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return give(bytes, PAGE);
}
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* properties, unsigned long long) {
  count(properties->allocFlags.gpuDirectRDMACapable ? "with GPUDirect" : "without GPUDirect");
  return bytes % PAGE ? CUDA_ERROR_INVALID_VALUE : create(handle, bytes, properties->location.id);
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return verdict(close(handle) == 0); }
CUresult cuMemExportToShareableHandle(void* descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType, unsigned long long) {
  return give(static_cast<int*>(descriptor), dup(handle));
}
CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* descriptor,
                                        CUmemAllocationHandleType) {
  return give(handle, dup((intptr_t)descriptor));
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t alignment, CUdeviceptr,
                             unsigned long long) {
  // Just as aligned as was asked for, and no more.
  const size_t unit = std::max(alignment, PAGE);
  const void* const room = mmap(0, bytes + 3 * unit, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return give(address, ((size_t)room / (2 * unit) + 1) * 2 * unit + unit);
}
CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  return verdict(munmap((void*)address, bytes) == 0);
}
CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  const Guard guard(state.lock);
  state.mapped[address] = state.owners[inode(handle)];
  return verdict(mmap((void*)address, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, handle, 0) !=
                 MAP_FAILED);
}
CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc* access, size_t) {
  const Guard guard(state.lock);
  if (!reaches(access->location.id, state.mapped[address])) return CUDA_ERROR_INVALID_DEVICE;
  return verdict(mprotect((void*)address, bytes, PROT_READ | PROT_WRITE) == 0);
}
CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  return verdict(mprotect((void*)address, bytes, PROT_NONE) == 0);
}

CUresult cuMulticastGetGranularity(size_t* bytes, const CUmulticastObjectProp*,
                                   CUmulticastGranularity_flags) {
  return give(bytes, MULTICAST_PAGE);
}
CUresult cuMulticastCreate(CUmemGenericAllocationHandle* handle,
                           const CUmulticastObjectProp* properties) {
  count("multicast objects");
  const size_t bytes = properties->size;
  return bytes % MULTICAST_PAGE ? CUDA_ERROR_INVALID_VALUE : create(handle, bytes, SWITCH);
}
CUresult cuMulticastAddDevice(CUmemGenericAllocationHandle, CUdevice) { return CUDA_SUCCESS; }
CUresult cuMulticastBindAddr(CUmemGenericAllocationHandle, size_t, CUdeviceptr address,
                             size_t bytes, unsigned long long) {
  return verdict((address | bytes) % MULTICAST_PAGE == 0);
}
CUresult cuMulticastUnbind(CUmemGenericAllocationHandle, CUdevice, size_t, size_t) {
  return CUDA_SUCCESS;
}

// ---- NCCL, between the threads of this process. Its statuses are 0 for success, 5 for misuse
// and 7 for a call in progress.

int ncclGetVersion(int* version) { return give(version, 22809); }
const char* ncclGetErrorString(int) { return "invalid usage"; }
const char* ncclGetLastError(void*) { return ""; }
int ncclGetUniqueId(Id* id) { return sprintf(id->text, "%d", count("ids")) < 0; }
int ncclCommInitRankConfig(Communicator** made, int, Id id, int member, const Config* config) {
  if (current() < 0 || config->magic != 0xcafebeef) return 5;
  return give(made, new Communicator{id.text, member, current(), config->blocking != 0});
}
int ncclCommGetAsyncError(Communicator*, int* status) { return give(status, deliver() ? 0 : 7); }
int ncclCommDestroy(Communicator* communicator) { return close_communicator(communicator); }
int ncclCommAbort(Communicator* communicator) { return close_communicator(communicator); }

int ncclGroupStart() { return 0; }
int ncclSend(const char* from, size_t bytes, int, int peer, Communicator* own, CUstream stream) {
  const Guard guard(state.lock);
  state.mail[own->box(own->member, peer)].emplace_back(from, bytes);
  return on(stream) || own->device != current() ? 5 : 0;
}
int ncclRecv(void* to, size_t bytes, int, int peer, Communicator* own, CUstream) {
  blocks = own->blocks;
  receives.emplace_back(to, bytes, own->box(peer, own->member));
  return 0;
}
int ncclGroupEnd() {
  count("calls begun");
  for (int tries = 0; blocks && !deliver() && tries < 5000; ++tries) usleep(1000);
  count("calls ended");
  return deliver() ? 0 : 7;
}

}  // extern "C"
