// A HIP runtime on the CPU, for testing the back end without an AMD GPU. ROCm's header holds each
// definition to its real signature. It has three devices, and the only kernel that it can run is
// `pack` for fp32.
#include <hip/hip_runtime_api.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <set>
#include <utility>
#include <vector>

using Work = std::vector<std::function<void()>>;

struct ihipStream_t {
  int device;
  Work* recording = nullptr;
};
struct ihipEvent_t {
  std::chrono::steady_clock::time_point at;
};
struct ihipModule_t {
  int device;
};

namespace {

thread_local int current_device = 0;
thread_local hipStreamCaptureMode capture_mode = hipStreamCaptureModeGlobal;
thread_local int captures = 0;
thread_local std::set<void*> imported;

// As from ROCm 7 on, a later success does not clear it.
thread_local hipError_t last_error = hipSuccess;

hipError_t verdict(bool holds) { return holds ? hipSuccess : last_error = hipErrorInvalidValue; }

hipError_t submit(hipStream_t stream, std::function<void()> work) {
  if (stream->device != current_device) return hipErrorInvalidDevice;
  stream->recording ? stream->recording->push_back(work) : work();
  return hipSuccess;
}

struct View {
  float* data;
  long long stride[3];
};

template <class T>
T argument(void** arguments, int index) {
  return *static_cast<T*>(arguments[index]);
}

template <class T>
hipError_t give(T* result, T value) {
  *result = value;
  return hipSuccess;
}

template <class T>
hipError_t destroy(T* object) {
  delete object;
  return hipSuccess;
}

}  // namespace

const char* hipGetErrorName(hipError_t error) {
  return error == hipErrorInvalidValue ? "hipErrorInvalidValue" : "another error";
}
const char* hipGetErrorString(hipError_t) { return "refused by the stand-in"; }
hipError_t hipGetDeviceCount(int* count) { return give(count, 3); }
hipError_t hipGetDevice(int* device) { return give(device, current_device); }
hipError_t hipSetDevice(int device) { return give(&current_device, device); }
hipError_t hipDeviceGetName(char* name, int size, hipDevice_t) {
  return verdict(strncpy(name, "stand-in", size));
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device) {
  if (attribute == hipDeviceAttributeComputeCapabilityMajor)
    return give(value, device < 2 ? 9 : 11);
  if (attribute == hipDeviceAttributeComputeCapabilityMinor)
    return give(value, device < 2 ? 4 + device : 0);
  return attribute == hipDeviceAttributeMultiprocessorCount ? give(value, 304)
                                                            : hipErrorInvalidValue;
}

hipError_t hipMalloc(void** memory, size_t bytes) {
  return (*memory = malloc(bytes)) ? hipSuccess : hipErrorOutOfMemory;
}

hipError_t hipFree(void* memory) {
  free(memory);
  return hipSuccess;
}

hipError_t hipExtMallocWithFlags(void** memory, size_t bytes, unsigned flags) {
  return give(memory, memset(malloc(bytes), flags == hipDeviceMallocUncached, bytes));
}

hipError_t hipHostMalloc(void** memory, size_t bytes, unsigned) { return hipMalloc(memory, bytes); }
hipError_t hipHostFree(void* memory) { return hipFree(memory); }
hipError_t hipHostRegister(void*, size_t bytes, unsigned) { return verdict(bytes > 0); }
hipError_t hipHostGetDevicePointer(void** device, void* host, unsigned) {
  return give(device, host);
}
hipError_t hipHostUnregister(void*) { return hipSuccess; }
hipError_t hipStreamWaitEvent(hipStream_t, hipEvent_t, unsigned) { return hipSuccess; }
hipError_t hipDeviceSynchronize() { return hipSuccess; }
hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

hipError_t hipDeviceGetPCIBusId(char* bus, int size, int device) {
  return verdict(snprintf(bus, size, "0000:0%d:00.0", device) > 0);
}

hipError_t hipDeviceEnablePeerAccess(int peer, unsigned) {
  static thread_local std::set<int> enabled;
  if (peer == current_device) return hipErrorInvalidDevice;
  return enabled.insert(peer).second ? hipSuccess : hipErrorPeerAccessAlreadyEnabled;
}

hipError_t hipMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                            size_t width, size_t height, hipMemcpyKind, hipStream_t stream) {
  return submit(stream, [=] {
    for (size_t row = 0; row < height; ++row)
      memcpy(static_cast<char*>(to) + row * to_pitch,
             static_cast<const char*>(from) + row * from_pitch, width);
  });
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind,
                          hipStream_t stream) {
  return hipMemcpy2DAsync(to, bytes, from, bytes, bytes, 1, kind, stream);
}

hipError_t hipMemset2DAsync(void* to, size_t pitch, int value, size_t width, size_t height,
                            hipStream_t stream) {
  return submit(stream, [=] {
    for (size_t row = 0; row < height; ++row)
      memset(static_cast<char*>(to) + row * pitch, value, width);
  });
}

hipError_t hipMemsetAsync(void* to, int value, size_t bytes, hipStream_t stream) {
  return hipMemset2DAsync(to, bytes, value, bytes, 1, stream);
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* memory) {
  return verdict(memcpy(handle->reserved + 40, &memory, sizeof memory));
}

hipError_t hipIpcOpenMemHandle(void** memory, hipIpcMemHandle_t handle, unsigned flags) {
  memcpy(memory, handle.reserved + 40, sizeof *memory);
  return verdict(flags == hipIpcMemLazyEnablePeerAccess && imported.insert(*memory).second);
}

hipError_t hipIpcCloseMemHandle(void* memory) { return verdict(imported.erase(memory)); }

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned) {
  return give(stream, new ihipStream_t{current_device});
}
hipError_t hipStreamDestroy(hipStream_t stream) { return destroy(stream); }
hipError_t hipStreamSynchronize(hipStream_t stream) { return verdict(!stream->recording); }

hipError_t hipEventCreate(hipEvent_t* event) { return give(event, new ihipEvent_t); }
hipError_t hipEventSynchronize(hipEvent_t) { return hipSuccess; }
hipError_t hipEventDestroy(hipEvent_t event) { return destroy(event); }

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  return submit(stream, [=] { event->at = std::chrono::steady_clock::now(); });
}

hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t end) {
  return give(milliseconds, std::chrono::duration<float, std::milli>(end->at - start->at).count());
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  if (captures > 0 && capture_mode != hipStreamCaptureModeRelaxed)
    return hipErrorStreamCaptureUnsupported;
  return memcmp(image, "\177ELF", 4) ? hipErrorInvalidImage
                                     : give(module, new ihipModule_t{current_device});
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  return strcmp(name, "pack") ? hipErrorNotFound
                              : give(function, reinterpret_cast<hipFunction_t>(module));
}

hipError_t hipModuleUnload(hipModule_t module) { return destroy(module); }

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned blocks, unsigned, unsigned,
                                 unsigned threads, unsigned, unsigned, unsigned, hipStream_t stream,
                                 void** arguments, void**) {
  if (reinterpret_cast<hipModule_t>(function)->device != current_device)
    return hipErrorInvalidDevice;
  if (blocks != 1 || threads != 256) return hipErrorInvalidConfiguration;
  const View from = argument<View>(arguments, 0), to = argument<View>(arguments, 1);
  const int rows = argument<int>(arguments, 3), columns = argument<int>(arguments, 4);
  const float factor = argument<float>(arguments, 5);
  return submit(stream, [=] {
    for (int i = 0; i < rows * columns; ++i)
      to.data[i / columns * to.stride[1] + i % columns] =
          factor * from.data[i / columns * from.stride[1] + i % columns];
  });
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return hipSuccess;
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
  return give(status,
              stream->recording ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone);
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode) {
  ++captures;
  return give(&stream->recording, new Work);
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  --captures;
  *graph = reinterpret_cast<hipGraph_t>(stream->recording);
  return give<Work*>(&stream->recording, nullptr);
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* executable, hipGraph_t graph,
                                        unsigned long long) {
  return give(executable,
              reinterpret_cast<hipGraphExec_t>(new Work(*reinterpret_cast<Work*>(graph))));
}

hipError_t hipGraphDestroy(hipGraph_t graph) { return destroy(reinterpret_cast<Work*>(graph)); }
hipError_t hipGraphExecDestroy(hipGraphExec_t graph) {
  return destroy(reinterpret_cast<Work*>(graph));
}

hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t stream) {
  return submit(stream, [=] {
    for (const auto& work : *reinterpret_cast<Work*>(graph)) work();
  });
}
