// A stand-in for libcuda, and the adapter that lets XLA's CPU platform call a CUDA handler.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

#include "machine.h"
#include "xla/ffi/api/c_api.h"

namespace {

enum Result {
  kSuccess = 0,
  kInvalidValue = 1,
  kInvalidContext = 201,
  kNoBinary = 209,
  kInvalidPtx = 218,
  kUnsupportedPtxVersion = 222,
  kNotFound = 500,
  kLaunchFailed = 719,
  kCaptureUnsupported = 900
};
constexpr size_t kDefaultSharedLimit = 48 << 10;

struct Module {
  Program program;
  size_t shared_limit;
  uintptr_t context;
};

// __init__.py mirrors and explains these.
struct Settings {
  std::atomic<int> driver_version = 99000, alignment = 16, context = 1, capturing = 0, modules = 0, stall = 0,
                   capability = 90;
};
enum Stall { kNoStall, kStallNextLoad, kStalled };

struct Stream {
  uintptr_t context;  // A context's handle and its id are the same number.
  bool capturing;
};

std::mutex mutex;  // One call at a time uses the device.
Device device;
Settings settings;
thread_local Stream the_stream;
thread_local std::vector<uintptr_t> contexts;
thread_local std::string message;

int Fail(Result result, const std::string& why) {
  message = why;
  return result;
}

template <typename Action>
int Attempt(Result failure, Action action) {
  try {
    action();
    return kSuccess;
  } catch (const std::exception& error) {
    return Fail(failure, error.what());
  }
}

size_t SizeOf(const XLA_FFI_Buffer& buffer) {
  size_t size = 1;
  switch (buffer.dtype) {
    case XLA_FFI_DataType_S16:
    case XLA_FFI_DataType_U16:
    case XLA_FFI_DataType_F16:
    case XLA_FFI_DataType_BF16:
      size = 2;
      break;
    case XLA_FFI_DataType_S32:
    case XLA_FFI_DataType_U32:
    case XLA_FFI_DataType_F32:
      size = 4;
      break;
    case XLA_FFI_DataType_S64:
    case XLA_FFI_DataType_U64:
    case XLA_FFI_DataType_F64:
    case XLA_FFI_DataType_C64:
      size = 8;
      break;
    case XLA_FFI_DataType_C128:
      size = 16;
      break;
    default:
      break;
  }
  for (int64_t axis = 0; axis < buffer.rank; ++axis) size *= buffer.dims[axis];
  return size;
}

// Copies of the call's operands and then its results, with device addresses. An aliased pair shares the result's.
std::vector<XLA_FFI_Buffer> MapBuffers(const XLA_FFI_CallFrame& frame) {
  std::vector<XLA_FFI_Buffer> buffers;
  for (int64_t i = 0; i < frame.args.size; ++i) buffers.push_back(*static_cast<XLA_FFI_Buffer*>(frame.args.args[i]));
  for (int64_t i = 0; i < frame.rets.size; ++i) buffers.push_back(*static_cast<XLA_FFI_Buffer*>(frame.rets.rets[i]));
  device.buffers.clear();
  device.alignment = settings.alignment;
  for (int64_t i = 0; i < int64_t(buffers.size()); ++i) {
    BufferView view{static_cast<uint8_t*>(buffers[i].data), SizeOf(buffers[i]), i >= frame.args.size, false};
    std::vector<int64_t> aliases;
    for (int64_t operand = 0; view.writable && view.size && operand < frame.args.size; ++operand) {
      if (device.buffers[operand].data == view.data && device.buffers[operand].size) aliases.push_back(operand);
    }
    view.initialised = !aliases.empty();
    buffers[i].data = reinterpret_cast<void*>(device.Map(view));
    for (int64_t operand : aliases) buffers[operand].data = buffers[i].data;
    // An array that is passed twice has one address, so its sectors count once.
    for (int64_t other = 0; !view.writable && other < i; ++other) {
      const Buffer& earlier = device.buffers[other];
      if (earlier.data == view.data && earlier.size == view.size) buffers[i].data = buffers[other].data;
    }
  }
  return buffers;
}

XLA_FFI_Error* CheckResultsWritten(const XLA_FFI_CallFrame& frame) {
  for (int64_t i = 0; i < frame.rets.size; ++i) {
    auto& result = *static_cast<XLA_FFI_Buffer*>(frame.rets.rets[i]);
    bool is_scratch = i > 0 && i == frame.rets.size - 1 && result.dtype == XLA_FFI_DataType_U8 && result.rank == 1;
    const std::vector<uint8_t>& states = device.buffers[frame.args.size + i].states;
    auto gap = std::find(states.begin(), states.end(), Buffer::kUnwritten);
    if (is_scratch || gap == states.end()) continue;
    message = "unwritten result: byte " + std::to_string(gap - states.begin()) + " of result " + std::to_string(i);
    XLA_FFI_Error_Create_Args error{};
    error.struct_size = XLA_FFI_Error_Create_Args_STRUCT_SIZE;
    error.message = message.c_str();
    error.errc = XLA_FFI_Error_Code_INTERNAL;
    return frame.api->XLA_FFI_Error_Create(&error);
  }
  return nullptr;
}

}  // namespace

extern "C" {

// For Python

XLA_FFI_Handler *ptxsim_handler_initialize, *ptxsim_handler_execute;

Settings* ptxsim_settings() { return &settings; }

// Gives the handler what the GPU platform would: a stream, device addresses and an initialize stage.
XLA_FFI_Error* ptxsim_execute(XLA_FFI_CallFrame* original) {
  if (original->extension_start && original->extension_start->type == XLA_FFI_Extension_Metadata) {
    return ptxsim_handler_execute(original);
  }
  the_stream = {uintptr_t(settings.context), false};
  XLA_FFI_Api api = *original->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* arguments) -> XLA_FFI_Error* {
    arguments->stream = &the_stream;
    return nullptr;
  };
  XLA_FFI_CallFrame frame = *original;
  frame.api = &api;
  frame.stage = XLA_FFI_ExecutionStage_INITIALIZE;
  if (XLA_FFI_Error* error = ptxsim_handler_initialize(&frame)) return error;

  std::lock_guard<std::mutex> lock(mutex);
  std::vector<XLA_FFI_Buffer> buffers = MapBuffers(*original);
  std::vector<void*> pointers;
  for (XLA_FFI_Buffer& buffer : buffers) pointers.push_back(&buffer);
  frame.args.args = pointers.data();
  frame.rets.rets = pointers.data() + frame.args.size;
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  // Only a capture is sure to have its context current.
  if ((the_stream.capturing = settings.capturing)) contexts = {the_stream.context};
  XLA_FFI_Error* error = ptxsim_handler_execute(&frame);
  contexts.clear();
  return error ? error : CheckResultsWritten(frame);
}

// Runs a kernel directly, and returns its fault if it has one. An argument that is not `writable` is passed by value.
const char* ptxsim_run(const char* ptx, const Extent* grid, const Extent* block, size_t shared_bytes,
                       const BufferView* views, size_t count) {
  std::lock_guard<std::mutex> lock(mutex);
  int result = Attempt(kLaunchFailed, [&] {
    Program program = Parse(ptx);
    if (program.parameters.size() != count)
      throw Fault("expected " + std::to_string(program.parameters.size()) + " arguments");
    device.buffers.clear();
    device.alignment = settings.alignment;
    std::vector<Bits> values(count);
    std::vector<void*> arguments;
    for (size_t i = 0; i < count; ++i) {
      values[i] = device.Map(views[i]);
      if (!views[i].writable) memcpy(&values[i], views[i].data, std::min(views[i].size, sizeof(Bits)));
      arguments.push_back(&values[i]);
    }
    Launch(device, program, *grid, *block, shared_bytes, arguments.data());
  });
  return result == kSuccess ? nullptr : message.c_str();
}

Order ptxsim_exchange_order(Order order) {
  std::lock_guard<std::mutex> lock(mutex);
  return std::exchange(device.order, order);
}

void ptxsim_read_counters(Counters* counters) {
  std::lock_guard<std::mutex> lock(mutex);
  *counters = device.counters;
}

// The driver API

int cuGetErrorString(int, const char** text) {
  *text = message.c_str();
  return kSuccess;
}

int cuDriverGetVersion(int* version) {
  *version = settings.driver_version;
  return kSuccess;
}

int cuStreamIsCapturing(Stream* stream, int* status) {
  if (stream != &the_stream) return Fail(kInvalidValue, "the stream is not XLA's");
  *status = stream->capturing;
  return kSuccess;
}

int cuStreamGetCtx(Stream* stream, uintptr_t* context) {
  if (stream != &the_stream) return Fail(kInvalidValue, "the stream is not XLA's");
  if (stream->capturing) return Fail(kCaptureUnsupported, "the stream is being captured");
  *context = stream->context;
  return kSuccess;
}

int cuCtxGetCurrent(uintptr_t* context) {
  *context = contexts.empty() ? 0 : contexts.back();
  return kSuccess;
}

int cuCtxGetId(uintptr_t context, unsigned long long* id) {
  *id = context;
  return context ? kSuccess : Fail(kInvalidContext, "invalid context");
}

int cuCtxPushCurrent_v2(uintptr_t context) {
  if (!context) return Fail(kInvalidContext, "invalid context");
  contexts.push_back(context);
  return kSuccess;
}

int cuCtxPopCurrent_v2(uintptr_t* context) {
  if (contexts.empty()) return Fail(kInvalidContext, "no context is current");
  *context = contexts.back();
  contexts.pop_back();
  return kSuccess;
}

int cuMemcpyDtoDAsync_v2(Bits to, Bits from, size_t size, Stream* stream) {
  if (stream != &the_stream) return Fail(kInvalidValue, "the stream is not XLA's");
  Buffer &target = device.buffers.at((to >> kRangeBits) - 1), &source = device.buffers.at((from >> kRangeBits) - 1);
  if (!target.writable || size != target.size || size != source.size) return Fail(kInvalidValue, "not a whole buffer");
  memcpy(target.data, source.data, size);
  target.states.assign(size, Buffer::kWritten);
  return kSuccess;
}

// It loads what the oldest supported driver would, that of CUDA 12.0: code for capability 8.0, and on Hopper for 9.0a.
int cuModuleLoadData(Module** module, const char* image) {
  if (contexts.empty()) return Fail(kInvalidContext, "no context is current");
  if (the_stream.capturing) return Fail(kCaptureUnsupported, "the stream is being captured");
  if (int expected = kStallNextLoad; settings.stall.compare_exchange_strong(expected, kStalled)) {
    while (settings.stall == kStalled) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  if (!strncmp(image, "\177ELF", 4)) return Fail(kNoBinary, "the simulator runs only PTX");
  auto number_after = [&](const char* words) {
    const char* found = strstr(image, words);
    return found ? atof(found + strlen(words)) : 0;
  };
  if (number_after(".version ") > 8) return Fail(kUnsupportedPtxVersion, "the PTX is newer than the driver");
  if (number_after(".target sm_") > 80 && !(settings.capability == 90 && strstr(image, ".target sm_90a"))) {
    return Fail(kInvalidPtx, "the PTX is for another GPU");
  }
  return Attempt(kInvalidPtx, [&] {
    *module = new Module{Parse(image), 0, contexts.back()};
    (*module)->shared_limit = kDefaultSharedLimit - (*module)->program.static_shared_bytes;
    ++settings.modules;
  });
}

int cuModuleUnload(Module* module) {
  if (contexts.empty() || contexts.back() != module->context) return Fail(kInvalidContext, "another context's module");
  if (the_stream.capturing) return Fail(kCaptureUnsupported, "the stream is being captured");
  delete module;
  --settings.modules;
  return kSuccess;
}

int cuModuleGetFunction(Module** function, Module* module, const char* name) {
  *function = module;
  return module->program.name == name ? kSuccess : Fail(kNotFound, "named symbol not found");
}

int cuFuncSetAttribute(Module* function, int attribute, int value) {
  constexpr int kMaxDynamicShared = 8;
  size_t most = (settings.capability == 90 ? 227 : settings.capability == 80 ? 163 : 99) << 10;
  if (attribute != kMaxDynamicShared || value + function->program.static_shared_bytes > most) {
    return Fail(kInvalidValue, "invalid argument");
  }
  function->shared_limit = value;
  return kSuccess;
}

int cuLaunchKernel(Module* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** arguments, void**) {
  if (stream != &the_stream) return Fail(kInvalidValue, "the stream is not XLA's");
  if (function->context != the_stream.context) return Fail(kInvalidContext, "the function is another context's");
  if (!grid_x || !grid_y || !grid_z || shared_bytes > function->shared_limit)
    return Fail(kInvalidValue, "invalid argument");
  return Attempt(kLaunchFailed, [&] {
    Launch(device, function->program, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, arguments);
  });
}

}  // extern "C"
