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
#include <set>
#include <utility>

#include "launch.hpp"

using Work = std::deque<std::function<void()>>;
using Clock = std::chrono::steady_clock;

struct CUctx_st {};
struct CUmod_st : Module { using Module::Module; };
struct CUgraph_st { Work work; };
struct CUgraphExec_st { Work work; };
struct CUstream_st { Work work; };
struct Mark { CUstream stream; std::optional<Clock::time_point> time; };
struct CUevent_st { std::shared_ptr<Mark> mark; };

namespace {

constexpr int kMajor = 9, kMinor = 0, kMostShared = 99 << 10;  // the least among the targets
CUctx_st context;
thread_local int pushed = 0;
bool started = false;
CUresult lasting_fault = CUDA_SUCCESS;
std::mutex turn;
CUstream_st& default_stream = *new CUstream_st;
auto& streams = *new std::set<CUstream>{&default_stream};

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

Work& work_of(CUstream stream) {
  if (!stream || stream == CU_STREAM_LEGACY) return default_stream.work;
  require(streams.count(stream), CUDA_ERROR_INVALID_HANDLE, "a stream that was destroyed");
  return stream->work;
}

void enqueue(CUstream stream, std::function<void()> work) {
  work_of(stream).push_back(std::move(work));
}

void advance(CUstream stream) {
  auto work = std::move(work_of(stream).front());
  work_of(stream).pop_front();
  try {
    work();
  } catch (const Fault& fault) {
    lasting_fault = fault.status;
    throw;
  }
}

void finish(CUstream stream) {
  while (!work_of(stream).empty()) advance(stream);
}

void reach(const Mark& mark) {
  while (!mark.time) advance(mark.stream);
}

// Freeing memory or code waits for the whole device.
void finish_all() {
  ++tallies["device waits"];
  for (CUstream stream : streams) finish(stream);
}

template <class Handle>
CUresult destroy(Handle handle) {
  return call([=] { delete handle; });
}

}  // namespace

// For tests: how many "allocations", "device waits", "uploaded bytes", "downloaded bytes",
// "recorded graphs", "replayed graphs" or "bank conflicts" (of `ldmatrix`) there have been.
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
    ++tallies["allocations"], *address = memory.allocate(size);
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return call([=] { finish_all(), memory.release(address); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t size, CUstream stream) {
  return call([=] {
    tallies["uploaded bytes"] += size;
    enqueue(stream, [=] { std::memcpy(memory.at(target, size), source, size); });
  });
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t size, CUstream stream) {
  return call([=] {
    tallies["downloaded bytes"] += size;
    enqueue(stream, [=] { std::memcpy(target, memory.at(source, size), size); });
  });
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

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return call([=] {
    bool is_known = attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    require(is_known && value <= kMostShared, CUDA_ERROR_INVALID_VALUE, "an impossible attribute");
    reinterpret_cast<Kernel*>(function)->most_asked = value;
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  return call([=] { streams.insert(*stream = new CUstream_st); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return call([=] { finish(stream); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return call([=] { enqueue(stream, [mark = event->mark] { reach(*mark); }); });
}

CUresult cuGraphCreate(CUgraph* graph, unsigned) {
  return call([=] { *graph = new CUgraph_st; });
}

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* before,
                              size_t count, const CUDA_KERNEL_NODE_PARAMS* given) {
  return call([=] {
    Kernel* kernel = reinterpret_cast<Kernel*>(given->func);
    unsigned blocks = given->gridDimX, threads = given->blockDimX, asked = given->sharedMemBytes;
    size_t position = graph->work.size();
    bool is_chain = count == (position > 0) && (!count || size_t(before[0]) == position);
    bool is_flat = given->gridDimY * given->gridDimZ * given->blockDimY * given->blockDimZ == 1;
    require(is_chain && is_flat && !given->extra, CUDA_ERROR_NOT_SUPPORTED, "an unusual launch");
    bool fits = blocks && blocks < 1u << 31 && threads && threads <= kernel->most_threads;
    require(fits, CUDA_ERROR_INVALID_VALUE, "a grid or a block of an impossible size");
    require(asked <= kernel->most_asked, CUDA_ERROR_INVALID_VALUE, "too much shared memory");
    require(kernel->params.size() <= 512, CUDA_ERROR_INVALID_VALUE, "over 4 KiB of parameters");
    std::vector<u64> args;
    for (size_t n = 0; n < kernel->params.size(); ++n)
      args.push_back(*static_cast<u64*>(given->kernelParams[n]));
    graph->work.push_back([=] { run_grid(*kernel, blocks, threads, asked, args); });
    *node = CUgraphNode(position + 1);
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
    event->mark = std::make_shared<Mark>(stream, std::nullopt);
    enqueue(stream, [mark = event->mark] { mark->time = Clock::now(); });
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return call([=] { reach(*event->mark); });
}

CUresult cuEventQuery(CUevent event) {
  bool has_happened = false;
  CUresult status = call([&] { has_happened = event->mark->time.has_value(); });
  return status || has_happened ? status : CUDA_ERROR_NOT_READY;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return call([=] {
    auto first = start->mark->time, last = end->mark->time;
    require(first && last, CUDA_ERROR_NOT_READY, "an event has not happened");
    *milliseconds = std::chrono::duration<float, std::milli>(*last - *first).count();
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return call([=] { finish(stream), streams.erase(stream), delete stream; });
}

CUresult cuModuleUnload(CUmodule module) {
  return call([=] { finish_all(), delete module; });
}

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
      ENTRY(cuModuleUnload), ENTRY(cuFuncSetAttribute), ENTRY(cuStreamCreate), ENTRY(cuStreamDestroy),
      ENTRY(cuStreamSynchronize), ENTRY(cuStreamWaitEvent), ENTRY(cuGraphCreate),
      ENTRY(cuGraphAddKernelNode), ENTRY(cuEventQuery),
      ENTRY(cuGraphInstantiateWithFlags), ENTRY(cuGraphLaunch), ENTRY(cuGraphDestroy),
      ENTRY(cuGraphExecDestroy), ENTRY(cuEventCreate), ENTRY(cuEventRecord), ENTRY(cuEventDestroy),
      ENTRY(cuEventSynchronize), ENTRY(cuEventElapsedTime), ENTRY(cuGetProcAddress)};
  *function = entries.count(name) ? entries.at(name) : nullptr;
  return CUDA_SUCCESS;
}
