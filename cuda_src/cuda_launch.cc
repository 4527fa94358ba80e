// The XLA FFI handler that launches jaxfold's CUDA kernels. It builds without a CUDA toolkit.
//
// A call has four attributes. `ptx`, `cubin` and `digests` hold the launches' images and their content hashes, end to
// end. `plan` holds, for each launch in order:
//   PTX size, cubin size, blocks, threads, dynamic shared bytes, pointer count, then (buffer, byte offset) per pointer.
// Buffers are numbered through the operands and then the results.

#include <dlfcn.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

// The driver library, opened at the first use.
extern "C" {
const char* jaxfold_cuda_driver = "libcuda.so.1";
}

#define RETURN_IF_FAILED(expression) \
  if (ffi::Error error = (expression); error.failure()) return error

namespace {

using CUresult = int;
using CUcontext = struct CUctx_st*;
using CUfunction = struct CUfunc_st*;
using CUmodule = struct CUmod_st*;
using CUstream = struct CUstream_st*;

constexpr char kKernelName[] = "kernel";
constexpr size_t kDigestSize = 64;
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
  DriverFunction<CUstream, CUcontext*> stream_context{"cuStreamGetCtx"};
  DriverFunction<CUcontext, unsigned long long*> context_id{"cuCtxGetId"};
  DriverFunction<CUcontext> push_context{"cuCtxPushCurrent_v2"};
  DriverFunction<CUcontext*> pop_context{"cuCtxPopCurrent_v2"};
  DriverFunction<CUmodule*, const void*> load_module{"cuModuleLoadData"};
  DriverFunction<CUfunction*, CUmodule, const char*> get_function{"cuModuleGetFunction"};
  DriverFunction<CUfunction, int, int> set_attribute{"cuFuncSetAttribute"};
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
  RETURN_IF_FAILED(driver().stream_context(stream, &context));
  RETURN_IF_FAILED(driver().context_id(context, &id));
  RETURN_IF_FAILED(driver().push_context(context));
  ffi::Error outcome = action(id);
  ffi::Error popped = driver().pop_context(&context);
  return outcome.failure() ? outcome : popped;
}

// The plan

using Plan = ffi::Span<const int64_t>;

struct Launch {
  std::string_view ptx, cubin, digest;
  int64_t blocks, threads, shared_bytes;
  std::vector<std::pair<int64_t, int64_t>> pointers;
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

// The driver reads as many arguments as the kernel declares, however many it was given.
int64_t CountParameters(std::string_view ptx) {
  size_t entry = ptx.find(std::string(".entry ") + kKernelName + "(");
  if (entry == ptx.npos) return -1;
  std::string_view header = ptx.substr(entry, ptx.find(')', entry) - entry);
  int64_t count = 0;
  for (size_t at = header.find(".param"); at != header.npos; at = header.find(".param", at + 1)) ++count;
  return count;
}

ffi::Error Parse(std::string_view ptx, std::string_view cubin, std::string_view digests, Plan plan,
                 std::vector<Launch>& launches) {
  for (size_t at = 0; at < plan.size();) {
    if (plan.size() - at < 6) return Malformed("a launch is cut short");
    Launch launch;
    if (!Take(ptx, plan[at++], launch.ptx) || !Take(cubin, plan[at++], launch.cubin) ||
        !Take(digests, kDigestSize, launch.digest)) {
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
    if (count != CountParameters(launch.ptx)) return Malformed("the pointers do not match the kernel's parameters");
    for (; count > 0; --count, at += 2) {
      if (plan[at] < 0 || plan[at + 1] < 0) return Malformed("a pointer is negative");
      launch.pointers.emplace_back(plan[at], plan[at + 1]);
    }
    launches.push_back(std::move(launch));
  }
  if (!ptx.empty() || !cubin.empty() || !digests.empty()) return Malformed("an image belongs to no launch");
  return ffi::Error::Success();
}

ffi::Error Resolve(const Launch& launch, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   std::vector<char*>& addresses) {
  for (auto [index, offset] : launch.pointers) {
    size_t position = index;
    if (position >= operands.size() + results.size()) return Malformed("a pointer names no buffer");
    ffi::AnyBuffer buffer = position < operands.size()
                                ? operands.get<ffi::AnyBuffer>(position).value()
                                : *results.get<ffi::AnyBuffer>(position - operands.size()).value();
    if (static_cast<size_t>(offset) > buffer.size_bytes()) return Malformed("a pointer lies outside its buffer");
    addresses.push_back(static_cast<char*>(buffer.untyped_data()) + offset);
  }
  return ffi::Error::Success();
}

// Modules

ffi::Error Load(unsigned long long context, const Launch& launch, CUfunction& function) {
  struct Loaded {
    CUfunction function = nullptr;
    int64_t shared_limit = 0;
  };
  // Never freed: captured graphs refer to the functions, and calls may still run while the process exits.
  static auto& cache = *new std::map<std::pair<unsigned long long, std::string>, Loaded>;
  static auto& mutex = *new std::mutex;

  std::lock_guard<std::mutex> lock(mutex);
  Loaded& loaded = cache[{context, std::string(launch.digest)}];
  if (!loaded.function) {
    // The copies are aligned and end in NUL, which attributes do not. A cubin for another GPU fails to load.
    CUmodule module;
    if (launch.cubin.empty() || driver().load_module(&module, std::string(launch.cubin).c_str()).failure()) {
      RETURN_IF_FAILED(driver().load_module(&module, std::string(launch.ptx).c_str()));
    }
    RETURN_IF_FAILED(driver().get_function(&function, module, kKernelName));
    loaded.function = function;
  }
  if (launch.shared_bytes > loaded.shared_limit) {
    RETURN_IF_FAILED(driver().set_attribute(loaded.function, kMaxDynamicSharedAttribute, launch.shared_bytes));
    loaded.shared_limit = launch.shared_bytes;
  }
  function = loaded.function;
  return ffi::Error::Success();
}

// The stages of a call

ffi::Error Instantiate(std::string_view ptx, std::string_view cubin, std::string_view digests, Plan plan) {
  std::vector<Launch> launches;
  return Parse(ptx, cubin, digests, plan, launches);
}

// Loading a module can wait for running kernels, so doing it during execution could deadlock with a collective.
ffi::Error Initialize(CUstream stream, ffi::RemainingArgs, ffi::RemainingRets, std::string_view ptx,
                      std::string_view cubin, std::string_view digests, Plan plan) {
  std::vector<Launch> launches;
  RETURN_IF_FAILED(Parse(ptx, cubin, digests, plan, launches));
  return InContextOf(stream, [&](unsigned long long context) {
    CUfunction function;
    for (const Launch& launch : launches) RETURN_IF_FAILED(Load(context, launch, function));
    return ffi::Error::Success();
  });
}

ffi::Error Execute(CUstream stream, ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view ptx,
                   std::string_view cubin, std::string_view digests, Plan plan) {
  std::vector<Launch> launches;
  RETURN_IF_FAILED(Parse(ptx, cubin, digests, plan, launches));
  return InContextOf(stream, [&](unsigned long long context) {
    for (const Launch& launch : launches) {
      std::vector<char*> addresses;
      RETURN_IF_FAILED(Resolve(launch, operands, results, addresses));
      if (launch.blocks == 0) continue;
      CUfunction function;
      RETURN_IF_FAILED(Load(context, launch, function));
      std::vector<void*> arguments;
      for (char*& address : addresses) arguments.push_back(&address);
      RETURN_IF_FAILED(driver().launch(function, launch.blocks, 1, 1, launch.threads, 1, 1, launch.shared_bytes, stream,
                                       arguments.data(), nullptr));
    }
    return ffi::Error::Success();
  });
}

template <typename Binding>
auto WithPlan(Binding binding) {
  return std::move(binding)
      .template Attr<std::string_view>("ptx")
      .template Attr<std::string_view>("cubin")
      .template Attr<std::string_view>("digests")
      .template Attr<Plan>("plan");
}

template <typename Binding>
auto WithStreamAndBuffers(Binding binding) {
  return WithPlan(std::move(binding).template Ctx<ffi::PlatformStream<CUstream>>().RemainingArgs().RemainingRets());
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxfold_cuda_instantiate, Instantiate, WithPlan(ffi::Ffi::BindInstantiate()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxfold_cuda_initialize, Initialize, WithStreamAndBuffers(ffi::Ffi::BindInitialize()),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxfold_cuda_execute, Execute, WithStreamAndBuffers(ffi::Ffi::Bind()),
                              {ffi::Traits::kCmdBufferCompatible});
