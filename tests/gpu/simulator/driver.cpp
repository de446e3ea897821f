// A stand-in for NVIDIA's libcuda.so.1, which `cuda-bindings` loads as it would the real one.
// It is compiled against NVIDIA's header, so every signature is theirs.
//
// It is as strict as the documentation allows. Work on a stream is put off until something waits
// for it, a call needs a current context, and a kernel's fault lasts as long as the process.
#include <chrono>
#include <cstdio>
#include <functional>
#include <mutex>
#include <optional>
#include <utility>

#include "launch.hpp"

using Work = std::vector<std::function<void()>>;
using Clock = std::chrono::steady_clock;

struct CUctx_st {};
struct CUmod_st : Module { using Module::Module; };
struct CUgraph_st { Work work; };
struct CUgraphExec_st { Work work; };
struct CUevent_st { CUstream stream = nullptr; std::optional<Clock::time_point> time; };
struct CUstream_st { Work work; CUgraph captured = nullptr; };

namespace {

constexpr int kMajor = 9, kMinor = 0;
CUctx_st context;
thread_local int pushed = 0;
bool started = false;
CUresult lasting_fault = CUDA_SUCCESS;
std::mutex turn;
auto& tallies = *new std::map<std::string, u64>;

void require(bool holds, CUresult status, const char* cause) {
  if (!holds) throw Fault{status, cause};
}

CUresult call(const std::function<void()>& body, bool needs_context = true) {
  std::lock_guard held(turn);
  try {
    require(started, CUDA_ERROR_NOT_INITIALIZED, "cuInit was not called");
    require(pushed || !needs_context, CUDA_ERROR_INVALID_CONTEXT, "no context is current");
    if (lasting_fault && needs_context) return lasting_fault;
    body();
    return CUDA_SUCCESS;
  } catch (const Fault& fault) {
    std::fprintf(stderr, "simulated GPU: %s\n", fault.cause.c_str());
    return fault.status;
  }
}

void enqueue(CUstream stream, std::function<void()> work) {
  (stream->captured ? stream->captured->work : stream->work).push_back(std::move(work));
}

void finish(CUstream stream) {
  require(!stream->captured, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a wait during a capture");
  try {
    for (auto& work : std::exchange(stream->work, {})) work();
  } catch (const Fault& fault) {
    lasting_fault = fault.status;
    throw;
  }
}

template <class Handle>
CUresult destroy(Handle handle) {
  return call([=] { delete handle; });
}

}  // namespace

// For tests: how many "uploaded bytes", "recorded graphs" or "replayed graphs" there have been.
extern "C" u64 simulated_tally(const char* name) { return tallies[name]; }

CUresult cuInit(unsigned flags) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  started = !flags && !(visible && !*visible);
  return started ? CUDA_SUCCESS : flags ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = 0;
  return call([=] { require(ordinal == 0, CUDA_ERROR_INVALID_DEVICE, "there is one GPU"); }, false);
}

CUresult cuDeviceGetName(char* name, int room, CUdevice) {
  return call([=] { std::snprintf(name, room, "Simulated GPU"); }, false);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  bool is_major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
  *value = is_major ? kMajor : kMinor;
  bool is_known = is_major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR;
  return call([=] { require(is_known, CUDA_ERROR_NOT_SUPPORTED, "an unknown attribute"); }, false);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* result, CUdevice) {
  return call([=] { *result = &context; }, false);
}

CUresult cuCtxPushCurrent(CUcontext given) {
  if (given != &context) return CUDA_ERROR_INVALID_CONTEXT;
  return call([] { ++pushed; }, false);
}

CUresult cuCtxPopCurrent(CUcontext* result) {
  if (!pushed) return CUDA_ERROR_INVALID_CONTEXT;
  return call([=] { --pushed, *result = &context; }, false);
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return call([=] {
    require(size, CUDA_ERROR_INVALID_VALUE, "an empty allocation");
    require(size <= Memory::kLargest, CUDA_ERROR_OUT_OF_MEMORY, "too large an allocation");
    *address = memory.allocate(size);
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return call([=] { memory.release(address); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t size, CUstream stream) {
  return call([=] {
    tallies["uploaded bytes"] += size;
    enqueue(stream, [=] { std::memcpy(memory.at(target, size), source, size); });
  });
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t size, CUstream stream) {
  return call([=] { enqueue(stream, [=] { std::memcpy(target, memory.at(source, size), size); }); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
  auto copy = [=] { std::memcpy(memory.at(target, size), memory.at(source, size), size); };
  return call([=] { enqueue(stream, copy); });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return call([=] {
    auto loaded = std::make_unique<CUmod_st>(static_cast<const char*>(image));
    require(loaded->capability <= 10 * kMajor + kMinor, CUDA_ERROR_INVALID_PTX, "a later target");
    *module = loaded.release();
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return call([=] {
    require(module->kernels.count(name), CUDA_ERROR_NOT_FOUND, "there is no such kernel");
    *function = reinterpret_cast<CUfunction>(&module->kernels[name]);
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                        unsigned threads, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream stream, void** params, void** extra) {
  return call([=] {
    Kernel* kernel = reinterpret_cast<Kernel*>(function);
    bool is_plain = grid_y * grid_z * block_y * block_z == 1 && !shared && !extra;
    require(is_plain, CUDA_ERROR_NOT_SUPPORTED, "a launch in a form that is not simulated");
    bool fits = blocks && blocks < 1u << 31 && threads && threads <= kernel->most_threads;
    require(fits, CUDA_ERROR_INVALID_VALUE, "a grid or a block of an impossible size");
    std::vector<u64> args;
    for (size_t n = 0; n < kernel->params.size(); ++n) args.push_back(*static_cast<u64*>(params[n]));
    enqueue(stream, [=] { run_grid(*kernel, blocks, threads, args); });
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  return call([=] { *stream = new CUstream_st; });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return call([=] { finish(stream); });
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  return call([=] {
    require(!stream->captured, CUDA_ERROR_ILLEGAL_STATE, "a capture within a capture");
    stream->captured = new CUgraph_st;
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return call([=] {
    require(stream->captured, CUDA_ERROR_ILLEGAL_STATE, "no capture has begun");
    *graph = std::exchange(stream->captured, nullptr);
  });
}

CUresult cuGraphInstantiate(CUgraphExec* result, CUgraph graph, unsigned long long) {
  return call([=] { ++tallies["recorded graphs"], *result = new CUgraphExec_st{graph->work}; });
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  return call([=] {
    ++tallies["replayed graphs"];
    for (auto& work : graph->work) enqueue(stream, work);
  });
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  return call([=] { *event = new CUevent_st; });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return call([=] {
    *event = {stream, std::nullopt};
    enqueue(stream, [=] { event->time = Clock::now(); });
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return call([=] { if (event->stream) finish(event->stream); });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return call([=] {
    require(start->time && end->time, CUDA_ERROR_NOT_READY, "an event has not happened");
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  });
}

CUresult cuModuleUnload(CUmodule module) { return destroy(module); }
CUresult cuStreamDestroy(CUstream stream) { return destroy(stream); }
CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec graph) { return destroy(graph); }
CUresult cuEventDestroy(CUevent event) { return destroy(event); }

#define ENTRY(name) {#name, reinterpret_cast<void*>(name)}

CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                          CUdriverProcAddressQueryResult*) {
  static const std::map<std::string, void*> entries{
      ENTRY(cuInit), ENTRY(cuDeviceGet), ENTRY(cuDeviceGetName), ENTRY(cuDeviceGetAttribute),
      ENTRY(cuDevicePrimaryCtxRetain), ENTRY(cuCtxPushCurrent), ENTRY(cuCtxPopCurrent),
      ENTRY(cuMemAlloc), ENTRY(cuMemFree), ENTRY(cuMemcpyHtoDAsync), ENTRY(cuMemcpyDtoHAsync),
      ENTRY(cuMemcpyDtoDAsync), ENTRY(cuModuleLoadData), ENTRY(cuModuleGetFunction),
      ENTRY(cuModuleUnload), ENTRY(cuLaunchKernel), ENTRY(cuStreamCreate), ENTRY(cuStreamDestroy),
      ENTRY(cuStreamSynchronize), ENTRY(cuStreamBeginCapture), ENTRY(cuStreamEndCapture),
      ENTRY(cuGraphInstantiateWithFlags), ENTRY(cuGraphLaunch), ENTRY(cuGraphDestroy),
      ENTRY(cuGraphExecDestroy), ENTRY(cuEventCreate), ENTRY(cuEventRecord), ENTRY(cuEventDestroy),
      ENTRY(cuEventSynchronize), ENTRY(cuEventElapsedTime)};
  *function = entries.count(name) ? entries.at(name) : nullptr;
  return CUDA_SUCCESS;
}
