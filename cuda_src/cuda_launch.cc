// The XLA FFI handler that launches jaxfold's CUDA kernels. It builds without a CUDA toolkit.
//
// A call has five attributes. `ptx`, `cubin` and `digests` hold the launches' images and their content hashes, end to
// end. `plan` holds, for each launch in order:
//   PTX size, cubin size, blocks, threads, dynamic shared bytes, pointer count, then (buffer, byte offset) per pointer.
// Buffers are numbered through the operands and then the results. `aliases` holds, for each result, the operand whose
// contents it starts with, or -1.

#include <dlfcn.h>

#include <atomic>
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

// The plan

using Numbers = ffi::Span<const int64_t>;

struct Launch {
  std::string_view ptx, cubin, digest, name;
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

// Finds the kernel's name, and returns the number of its parameters: the driver reads so many, whatever it is given.
int64_t ReadEntry(Launch& launch) {
  constexpr std::string_view kKeyword = ".entry ";
  size_t entry = launch.ptx.find(kKeyword);
  if (entry == launch.ptx.npos) return -1;
  std::string_view header = launch.ptx.substr(entry + kKeyword.size());
  header = header.substr(0, header.find(')'));
  launch.name = header.substr(0, header.find('('));
  int64_t count = 0;
  for (size_t at = header.find(".param"); at != header.npos; at = header.find(".param", at + 1)) ++count;
  return count;
}

ffi::Error Parse(std::string_view ptx, std::string_view cubin, std::string_view digests, Numbers plan,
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
    if (count != ReadEntry(launch)) return Malformed("the pointers do not match the kernel's parameters");
    for (; count > 0; --count, at += 2) {
      if (plan[at] < 0 || plan[at + 1] < 0) return Malformed("a pointer is negative");
      launch.pointers.emplace_back(plan[at], plan[at + 1]);
    }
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
ffi::Error Collect(ffi::RemainingArgs operands, ffi::RemainingRets results, Numbers aliases,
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

// Modules

// The loaded kernels, in lists that only grow at the front, so that reading needs no lock. They are never freed:
// captured graphs refer to the functions, and calls may still run while the process exits.
struct Loaded {
  unsigned long long context;
  std::string digest;
  int64_t shared_bytes;
  CUfunction function;
  const Loaded* next;
};

std::atomic<const Loaded*>& ListFor(const Launch& launch) {
  static std::atomic<const Loaded*> lists[4096];
  return lists[std::hash<std::string_view>()(launch.digest) % std::size(lists)];
}

CUfunction Find(unsigned long long context, const Launch& launch) {
  for (const Loaded* entry = ListFor(launch); entry; entry = entry->next) {
    if (entry->context == context && entry->digest == launch.digest && entry->shared_bytes == launch.shared_bytes) {
      return entry->function;
    }
  }
  return nullptr;
}

// A load can wait for its GPU's running kernels, which in a collective wait for the other GPUs. So they share no lock.
std::mutex& LoadingLock(unsigned long long context) {
  static auto& locks = *new std::map<unsigned long long, std::mutex>;
  static auto& guard = *new std::mutex;
  std::lock_guard<std::mutex> lock(guard);
  return locks[context];
}

ffi::Error Load(unsigned long long context, const Launch& launch, CUfunction& function) {
  if ((function = Find(context, launch))) return ffi::Error::Success();
  std::lock_guard<std::mutex> lock(LoadingLock(context));
  if ((function = Find(context, launch))) return ffi::Error::Success();

  // The copies are aligned and end in NUL, which attributes do not. A cubin for another GPU fails to load.
  CUmodule module;
  if (launch.cubin.empty() || driver().load_module(&module, std::string(launch.cubin).c_str()).failure()) {
    RETURN_IF_FAILED(driver().load_module(&module, std::string(launch.ptx).c_str()));
  }
  RETURN_IF_FAILED(driver().get_function(&function, module, std::string(launch.name).c_str()));
  RETURN_IF_FAILED(driver().set_attribute(function, kMaxDynamicSharedAttribute, launch.shared_bytes));
  auto* entry = new Loaded{context, std::string(launch.digest), launch.shared_bytes, function, nullptr};
  while (!ListFor(launch).compare_exchange_weak(entry->next, entry)) continue;
  return ffi::Error::Success();
}

// The stages of a call

ffi::Error Instantiate(std::string_view ptx, std::string_view cubin, std::string_view digests, Numbers plan, Numbers) {
  std::vector<Launch> launches;
  return Parse(ptx, cubin, digests, plan, launches);
}

// Loading a module can wait for running kernels, so doing it during execution could deadlock with a collective.
ffi::Error Initialize(CUstream stream, ffi::RemainingArgs, ffi::RemainingRets, std::string_view ptx,
                      std::string_view cubin, std::string_view digests, Numbers plan, Numbers) {
  std::vector<Launch> launches;
  RETURN_IF_FAILED(Parse(ptx, cubin, digests, plan, launches));
  return InContextOf(stream, [&](unsigned long long context) {
    CUfunction function;
    for (const Launch& launch : launches) RETURN_IF_FAILED(Load(context, launch, function));
    return ffi::Error::Success();
  });
}

ffi::Error Execute(CUstream stream, ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view ptx,
                   std::string_view cubin, std::string_view digests, Numbers plan, Numbers aliases) {
  std::vector<Launch> launches;
  std::vector<Buffer> buffers;
  RETURN_IF_FAILED(Parse(ptx, cubin, digests, plan, launches));
  RETURN_IF_FAILED(Collect(operands, results, aliases, buffers));
  return InContextOf(stream, [&](unsigned long long context) {
    // The kernels write only the places that change, so the rest must be there even if XLA did not alias the two.
    for (size_t n = 0; n < aliases.size(); ++n) {
      const Buffer& result = buffers[operands.size() + n];
      if (aliases[n] == -1 || !result.size || buffers[aliases[n]].data == result.data) continue;
      RETURN_IF_FAILED(driver().copy(result.data, buffers[aliases[n]].data, result.size, stream));
    }
    for (const Launch& launch : launches) {
      std::vector<char*> addresses;
      RETURN_IF_FAILED(Resolve(launch, buffers, addresses));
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
      .template Attr<Numbers>("plan")
      .template Attr<Numbers>("aliases");
}

template <typename Binding>
auto WithStreamAndBuffers(Binding binding) {
  return WithPlan(std::move(binding).template Ctx<ffi::PlatformStream<CUstream>>().RemainingArgs().RemainingRets());
}

}  // namespace

// The newest CUDA that the driver supports, as 1000 * major + 10 * minor; 0 without a driver.
extern "C" int jaxfold_cuda_driver_version() {
  int version;
  return driver().version(&version).success() ? version : 0;
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxfold_cuda_instantiate, Instantiate, WithPlan(ffi::Ffi::BindInstantiate()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxfold_cuda_initialize, Initialize, WithStreamAndBuffers(ffi::Ffi::BindInitialize()),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxfold_cuda_execute, Execute, WithStreamAndBuffers(ffi::Ffi::Bind()),
                              {ffi::Traits::kCmdBufferCompatible});
