// The XLA FFI handler that launches jaxfold's CUDA kernels. It builds without a CUDA toolkit.
//
// Besides the attributes of handler.h, a call has five. `ptx`, `cubin` and `digests` hold the launches' images and
// their content hashes, end to end. `plan` holds, for each launch in order:
//   PTX size, cubin size, blocks, threads, dynamic shared bytes, pointer count, then (buffer, byte offset) per pointer.
// Buffers are numbered through the operands and then the results. `aliases` holds, for each result, the operand whose
// contents it starts with, or -1.

#include <dlfcn.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "handler.h"

// The driver library, opened at the first use.
extern "C" {
const char* jaxfold_cuda_driver = "libcuda.so.1";
}

namespace {

using CUresult = int;
using CUcontext = struct CUctx_st*;
using CUfunction = struct CUfunc_st*;
using CUmodule = struct CUmod_st*;
using CUstream = struct CUstream_st*;

constexpr size_t kDigestSize = 64;
constexpr size_t kAlignment = 16;  // What XLA promises for a whole buffer, and what the kernels' widest accesses need.
constexpr int kMaxDynamicSharedAttribute = 8;

// The driver

void* DriverSymbol(const char* name) {
  static void* library = dlopen(jaxfold_cuda_driver, RTLD_NOW | RTLD_LOCAL);
  return library ? dlsym(library, name) : nullptr;
}

std::string Describe(CUresult result) {
  auto describe = reinterpret_cast<CUresult (*)(CUresult, const char**)>(DriverSymbol("cuGetErrorString"));
  const char* text = nullptr;
  if (describe) describe(result, &text);
  return std::string(text ? text : "unknown error") + " (" + std::to_string(result) + ")";
}

// A driver function whose failures, absence included, are XLA errors.
template <typename... Parameters>
class DriverFunction {
 public:
  DriverFunction(const char* name) : name_(name), address_(DriverSymbol(name)) {}

  ffi::Error operator()(Parameters... arguments) const {
    if (!address_) {
      return ffi::Error::Internal(std::string("jaxfold: cannot load ") + name_ + " from " + jaxfold_cuda_driver +
                                  "; an NVIDIA driver for CUDA 12 or later is needed");
    }
    CUresult result = reinterpret_cast<CUresult (*)(Parameters...)>(address_)(arguments...);
    if (result == 0) return ffi::Error::Success();
    return ffi::Error::Internal(std::string("jaxfold: ") + name_ + " failed: " + Describe(result));
  }

 private:
  const char* name_;
  void* address_;
};

struct Driver {
  DriverFunction<int*> version{"cuDriverGetVersion"};
  DriverFunction<CUstream, int*> is_capturing{"cuStreamIsCapturing"};
  DriverFunction<CUstream, CUcontext*> stream_context{"cuStreamGetCtx"};
  DriverFunction<CUcontext*> current_context{"cuCtxGetCurrent"};
  DriverFunction<CUcontext, unsigned long long*> context_id{"cuCtxGetId"};
  DriverFunction<CUcontext> push_context{"cuCtxPushCurrent_v2"};
  DriverFunction<CUcontext*> pop_context{"cuCtxPopCurrent_v2"};
  DriverFunction<CUmodule*, const void*> load_module{"cuModuleLoadData"};
  DriverFunction<CUmodule> unload_module{"cuModuleUnload"};
  DriverFunction<CUfunction*, CUmodule, const char*> get_function{"cuModuleGetFunction"};
  DriverFunction<CUfunction, int, int> set_attribute{"cuFuncSetAttribute"};
  DriverFunction<void*, void*, size_t, CUstream> copy{"cuMemcpyDtoDAsync_v2"};
  DriverFunction<CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream, void**,
                 void**>
      launch{"cuLaunchKernel"};
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

// Runs `action(context id)` with the stream's context current. An id, unlike a handle, is never reused.
template <typename Action>
ffi::Error InContextOf(CUstream stream, Action action) {
  CUcontext context;
  unsigned long long id;
  int capturing;
  // Some drivers fail to give the context of a stream that is being captured. XLA has made it current by then.
  RETURN_IF_FAILED(driver().is_capturing(stream, &capturing));
  RETURN_IF_FAILED(capturing ? driver().current_context(&context) : driver().stream_context(stream, &context));
  RETURN_IF_FAILED(driver().context_id(context, &id));
  RETURN_IF_FAILED(driver().push_context(context));
  ffi::Error outcome = action(id);
  ffi::Error popped = driver().pop_context(&context);
  return outcome.failure() ? outcome : popped;
}

// Modules

// What the handler keeps for a context. It is never freed: executables may be destroyed while the process exits.
class Context {
 public:
  static Context& Of(unsigned long long id) {
    static auto& contexts = *new std::map<unsigned long long, Context>;
    static auto& guard = *new std::mutex;
    std::lock_guard lock(guard);
    return contexts[id];
  }

  // Unloading waits for running kernels as loading does, and needs a live context. The thread that drops an executable
  // can count on neither, so its modules go just before the context's next load.
  void Retire(CUmodule module) {
    std::lock_guard lock(retiring_);
    retired_.push_back(module);
  }

  void UnloadRetired() {
    std::unique_lock lock(retiring_);
    std::vector<CUmodule> modules = std::exchange(retired_, {});
    lock.unlock();
    for (CUmodule module : modules) driver().unload_module(module);  // A failure only costs the module's memory.
  }

  // A load can wait for its GPU's running kernels, which in a collective wait for other GPUs. So GPUs share no lock.
  std::mutex loading;

 private:
  std::mutex retiring_;
  std::vector<CUmodule> retired_;
};

// A kernel, and its module in each context that has run it. Graphs that captured it go with their executable.
class Kernel {
 public:
  // The copies are aligned and end in NUL, which attributes do not.
  Kernel(std::string_view ptx, std::string_view cubin, std::string_view name, int shared_bytes)
      : ptx_(ptx), cubin_(cubin), name_(name), shared_bytes_(shared_bytes) {}

  ~Kernel() {
    for (const Loaded* entry = loaded_; entry; delete std::exchange(entry, entry->next)) {
      Context::Of(entry->context).Retire(entry->module);
    }
  }

  // The context must be current.
  ffi::Error Load(unsigned long long id, CUfunction& function) {
    if ((function = Find(id))) return ffi::Error::Success();
    Context& context = Context::Of(id);
    std::lock_guard lock(context.loading);
    if ((function = Find(id))) return ffi::Error::Success();
    context.UnloadRetired();

    CUmodule module;
    // A cubin for another GPU fails to load.
    if (cubin_.empty() || driver().load_module(&module, cubin_.c_str()).failure()) {
      RETURN_IF_FAILED(driver().load_module(&module, ptx_.c_str()));
    }
    ffi::Error outcome = driver().get_function(&function, module, name_.c_str());
    if (outcome.success()) outcome = driver().set_attribute(function, kMaxDynamicSharedAttribute, shared_bytes_);
    if (outcome.failure()) {
      context.Retire(module);
      return outcome;
    }
    auto* entry = new Loaded{id, module, function, nullptr};
    while (!loaded_.compare_exchange_weak(entry->next, entry)) continue;
    return outcome;
  }

 private:
  // A list that only grows at the front, so that reading needs no lock.
  struct Loaded {
    unsigned long long context;
    CUmodule module;
    CUfunction function;
    const Loaded* next;
  };

  CUfunction Find(unsigned long long context) const {
    for (const Loaded* entry = loaded_; entry; entry = entry->next) {
      if (entry->context == context) return entry->function;
    }
    return nullptr;
  }

  const std::string ptx_, cubin_, name_;
  const int shared_bytes_;
  std::atomic<const Loaded*> loaded_{nullptr};
};

// The plan

struct Launch {
  std::shared_ptr<Kernel> kernel;
  int64_t blocks, threads, shared_bytes;
  std::vector<std::pair<int64_t, int64_t>> pointers;
};

struct Plan {
  static inline ffi::TypeId id;

  std::vector<Launch> launches;
  std::vector<int64_t> aliases;

  ffi::Error Parse(ffi::Dictionary attributes);
};

ffi::Error Malformed(const std::string& why) {
  return ffi::Error::InvalidArgument("jaxfold: malformed launch plan: " + why);
}

bool Take(std::string_view& from, int64_t size, std::string_view& into) {
  if (size < 0 || static_cast<size_t>(size) > from.size()) return false;
  into = from.substr(0, size);
  from.remove_prefix(size);
  return true;
}

// Finds the kernel's name, and returns the number of its parameters: the driver reads so many, whatever it is given.
int64_t ReadEntry(std::string_view ptx, std::string_view& name) {
  constexpr std::string_view kKeyword = ".entry ";
  size_t entry = ptx.find(kKeyword);
  if (entry == ptx.npos) return -1;
  std::string_view header = ptx.substr(entry + kKeyword.size());
  header = header.substr(0, header.find(')'));
  name = header.substr(0, header.find('('));
  int64_t count = 0;
  for (size_t at = header.find(".param"); at != header.npos; at = header.find(".param", at + 1)) ++count;
  return count;
}

ffi::Error Plan::Parse(ffi::Dictionary attributes) {
  std::string_view ptx, cubin, digests;
  Numbers plan, sources;
  RETURN_IF_FAILED(Read(attributes, "ptx", ptx));
  RETURN_IF_FAILED(Read(attributes, "cubin", cubin));
  RETURN_IF_FAILED(Read(attributes, "digests", digests));
  RETURN_IF_FAILED(Read(attributes, "plan", plan));
  RETURN_IF_FAILED(Read(attributes, "aliases", sources));
  aliases.assign(sources.begin(), sources.end());
  for (size_t at = 0; at < plan.size();) {
    if (plan.size() - at < 6) return Malformed("a launch is cut short");
    Launch launch;
    std::string_view source, binary, digest, name;
    if (!Take(ptx, plan[at++], source) || !Take(cubin, plan[at++], binary) || !Take(digests, kDigestSize, digest)) {
      return Malformed("an image lies outside its attribute");
    }
    launch.blocks = plan[at++];
    launch.threads = plan[at++];
    launch.shared_bytes = plan[at++];
    int64_t count = plan[at++];
    if (launch.blocks < 0 || launch.blocks > INT32_MAX) return Malformed("blocks must be in [0, 2^31)");
    if (launch.threads < 1 || launch.threads > 1024) return Malformed("threads must be in [1, 1024]");
    if (launch.shared_bytes < 0 || launch.shared_bytes > INT32_MAX) return Malformed("shared bytes are out of range");
    if (count < 0 || static_cast<size_t>(count) > (plan.size() - at) / 2) return Malformed("a launch is cut short");
    if (count != ReadEntry(source, name)) return Malformed("the pointers do not match the kernel's parameters");
    for (; count > 0; --count, at += 2) {
      if (plan[at] < 0 || plan[at + 1] < 0) return Malformed("a pointer is negative");
      launch.pointers.emplace_back(plan[at], plan[at + 1]);
    }
    std::string key = std::string(digest) + std::to_string(launch.shared_bytes);
    launch.kernel = Shared<Kernel>(key, source, binary, name, launch.shared_bytes);
    launches.push_back(std::move(launch));
  }
  if (!ptx.empty() || !cubin.empty() || !digests.empty()) return Malformed("an image belongs to no launch");
  return ffi::Error::Success();
}

// Buffers

struct Buffer {
  char* data;
  size_t size;

  explicit Buffer(ffi::AnyBuffer buffer) : data(static_cast<char*>(buffer.untyped_data())), size(buffer.size_bytes()) {}

  bool Overlaps(const Buffer& other) const {
    return size && other.size && data < other.data + other.size && other.data < data + size;
  }
};

ffi::Error Unexpected(const std::string& what) {
  return ffi::Error::Internal("jaxfold: XLA passed " + what +
                              ". Please report this; implementation=\"xla\" avoids it in the meantime");
}

// The lowering keeps XLA from passing windows of other buffers. If a later XLA still does, no kernel may run on them.
ffi::Error Collect(ffi::RemainingArgs operands, ffi::RemainingRets results, const std::vector<int64_t>& aliases,
                   std::vector<Buffer>& buffers) {
  if (aliases.size() != results.size()) return Malformed("the aliases do not match the results");
  for (size_t n = 0; n < operands.size(); ++n) buffers.emplace_back(operands.get<ffi::AnyBuffer>(n).value());
  for (size_t n = 0; n < results.size(); ++n) {
    Buffer result(*results.get<ffi::AnyBuffer>(n).value());
    size_t alias = aliases[n];
    if (aliases[n] != -1 && (alias >= operands.size() || buffers[alias].size != result.size)) {
      return Malformed("an alias names no operand of its result's size");
    }
    for (size_t other = 0; other < buffers.size(); ++other) {
      bool is_in_place = other == alias && buffers[other].data == result.data;
      if (!is_in_place && result.Overlaps(buffers[other])) return Unexpected("a result that overlaps another buffer");
    }
    buffers.push_back(result);
  }
  for (const Buffer& buffer : buffers) {
    if (buffer.size && reinterpret_cast<uintptr_t>(buffer.data) % kAlignment) return Unexpected("a misaligned buffer");
  }
  return ffi::Error::Success();
}

ffi::Error Resolve(const Launch& launch, const std::vector<Buffer>& buffers, std::vector<char*>& addresses) {
  for (auto [index, offset] : launch.pointers) {
    if (static_cast<size_t>(index) >= buffers.size()) return Malformed("a pointer names no buffer");
    if (static_cast<size_t>(offset) > buffers[index].size) return Malformed("a pointer lies outside its buffer");
    addresses.push_back(buffers[index].data + offset);
  }
  return ffi::Error::Success();
}

// The stages of a call

// Loading a module can wait for running kernels, so doing it during execution could deadlock with a collective.
ffi::Error Initialize(CUstream stream, Plan* plan, ffi::RemainingArgs, ffi::RemainingRets) {
  return InContextOf(stream, [&](unsigned long long context) {
    CUfunction function;
    for (const Launch& launch : plan->launches) RETURN_IF_FAILED(launch.kernel->Load(context, function));
    return ffi::Error::Success();
  });
}

ffi::Error Execute(CUstream stream, Plan* plan, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  const std::vector<int64_t>& aliases = plan->aliases;
  std::vector<Buffer> buffers;
  RETURN_IF_FAILED(Collect(operands, results, aliases, buffers));
  return InContextOf(stream, [&](unsigned long long context) {
    // The kernels write only the places that change, so the rest must be there even if XLA did not alias the two.
    for (size_t n = 0; n < aliases.size(); ++n) {
      const Buffer& result = buffers[operands.size() + n];
      if (aliases[n] == -1 || !result.size || buffers[aliases[n]].data == result.data) continue;
      RETURN_IF_FAILED(driver().copy(result.data, buffers[aliases[n]].data, result.size, stream));
    }
    for (const Launch& launch : plan->launches) {
      std::vector<char*> addresses;
      RETURN_IF_FAILED(Resolve(launch, buffers, addresses));
      if (launch.blocks == 0) continue;
      CUfunction function;
      RETURN_IF_FAILED(launch.kernel->Load(context, function));
      std::vector<void*> arguments;
      for (char*& address : addresses) arguments.push_back(&address);
      RETURN_IF_FAILED(driver().launch(function, launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes, stream,
                                       arguments.data(), nullptr));
    }
    return ffi::Error::Success();
  });
}

template <typename Binding>
auto WithCall(Binding binding) {
  return std::move(binding)
      .template Ctx<ffi::PlatformStream<CUstream>>()
      .template Ctx<ffi::State<Plan>>()
      .RemainingArgs()
      .RemainingRets();
}

}  // namespace

// The newest CUDA that the driver supports, as 1000 * major + 10 * minor; 0 without a driver.
extern "C" int jaxfold_cuda_driver_version() {
  int version;
  return driver().version(&version).success() ? version : 0;
}

extern "C" XLA_FFI_Error* jaxfold_cuda_instantiate(XLA_FFI_CallFrame* frame) {
  return Instantiate<Plan>("jaxfold_cuda_plan", frame);
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxfold_cuda_initialize, Initialize, WithCall(ffi::Ffi::BindInitialize()),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxfold_cuda_execute, Execute, WithCall(ffi::Ffi::Bind()),
                              {ffi::Traits::kCmdBufferCompatible});
