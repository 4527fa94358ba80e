// The XLA FFI handler that runs jaxfold's CPU kernels on XLA's thread pool.
//
// A call has one attribute, `kernel`, the content hash under which Python registered the code. Executables outlive the
// process in JAX's compilation cache and in exports, so they never hold an address.

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

// Scalar operations that pay for waking one more thread.
constexpr int64_t kWorkPerThread = 1 << 17;
// A thread's share of the tasks is claimed in at least this many batches, which evens out unequal tasks.
constexpr int64_t kBatchesPerThread = 16;
constexpr auto kSpinTime = std::chrono::microseconds(50);
constexpr size_t kScratchAlignment = 64;
constexpr size_t kKeptScratchBytes = 8 << 20;
constexpr uintptr_t kHugePageBytes = 2 << 20;

// The table of kernels

struct Phase {
  int64_t tasks, work;
};

struct Kernel {
  void (*run)(void* const* buffers, void* scratch, int64_t phase, int64_t begin, int64_t end);
  std::vector<Phase> phases;
  size_t scratch_bytes;
  size_t operand_count;
  std::vector<int64_t> buffer_bytes;
};

struct Table {
  std::shared_mutex mutex;
  std::map<std::string, Kernel, std::less<>> kernels;
  std::atomic<void (*)(const char* name)> resolver{nullptr};
};

// Never freed: calls may still run while the process exits.
Table& table() {
  static Table& instance = *new Table;
  return instance;
}

const Kernel* Find(std::string_view name) {
  std::shared_lock lock(table().mutex);
  auto found = table().kernels.find(name);
  return found == table().kernels.end() ? nullptr : &found->second;
}

ffi::Error Missing(std::string_view name) {
  return ffi::Error(ffi::ErrorCode::kNotFound,
                    "jaxfold: CPU kernel " + std::string(name) +
                        " is neither in this process nor in the disk cache (JAXFOLD_CACHE_DIR). A kernel is specific to"
                        " the CPU model and to the versions of jaxfold, jax and numba. Lower the function again here.");
}

// What a thread needs to run a kernel

// Flushes subnormals to zero and rounds to nearest, as XLA does, so that results do not depend on the thread.
class ScopedFloatMode {
 public:
#if defined(__x86_64__)
  ScopedFloatMode() : saved_(_mm_getcsr()) { _mm_setcsr(0x9fc0); }
  ~ScopedFloatMode() { _mm_setcsr(saved_); }
#elif defined(__aarch64__)
  ScopedFloatMode() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(uint64_t{1} << 24));
  }
  ~ScopedFloatMode() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }
#endif

 private:
  uint64_t saved_ = 0;
};

// Borrows the calling thread's scratch memory, which outlives the call only if it is small.
class Scratch {
 public:
  explicit Scratch(size_t bytes) {
    if (block_.data && bytes <= block_.bytes) return;
    block_.Free();
    size_t rounded = (bytes / kScratchAlignment + 1) * kScratchAlignment;
    block_.data = std::aligned_alloc(kScratchAlignment, rounded);
    if (block_.data) block_.bytes = rounded;
  }
  ~Scratch() {
    if (block_.bytes > kKeptScratchBytes) block_.Free();
  }
  Scratch(const Scratch&) = delete;

  // Null if the allocation failed.
  void* data() const { return block_.data; }

 private:
  struct Block {
    ~Block() { Free(); }
    void Free() {
      std::free(data);
      data = nullptr;
      bytes = 0;
    }
    void* data = nullptr;
    size_t bytes = 0;
  };
  static thread_local Block block_;
};

thread_local Scratch::Block Scratch::block_;

// One phase on several threads. The caller waits only for tasks that a running thread has claimed, so a busy pool
// delays nothing. A helper that starts after the call has returned finds no task and never reads `buffers`.
class Job {
 public:
  Job(const Kernel& kernel, void* const* buffers, int64_t phase, int64_t threads)
      : kernel_(kernel), buffers_(buffers), phase_(phase), tasks_(kernel.phases[phase].tasks), threads_(threads) {}

  void Work(void* scratch) {
    int64_t largest = tasks_ / (kBatchesPerThread * threads_);
    for (int64_t begin = next_; begin < tasks_;) {
      int64_t count = std::max<int64_t>(1, std::min(largest, (tasks_ - begin) / (2 * threads_)));
      if (!next_.compare_exchange_weak(begin, begin + count)) continue;
      kernel_.run(buffers_, scratch, phase_, begin, begin + count);
      if ((done_ += count) == tasks_) {
        std::lock_guard lock(mutex_);
        finished_.notify_one();
      }
      begin = next_;
    }
  }

  // A helper without scratch memory leaves its share to the others.
  void Help() {
    if (next_ >= tasks_) return;
    Scratch scratch(kernel_.scratch_bytes);
    ScopedFloatMode mode;
    if (scratch.data()) Work(scratch.data());
  }

  void Wait() {
    auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (done_ < tasks_ && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [&] { return done_ == tasks_; });
  }

 private:
  const Kernel& kernel_;
  void* const* buffers_;
  const int64_t phase_, tasks_, threads_;
  std::atomic<int64_t> next_{0}, done_{0};
  std::mutex mutex_;
  std::condition_variable finished_;
};

// Buffers

// Faulting in a fresh result page by page can cost more than computing it, so a call asks for huge pages. The advice
// ends with the call: left on the heap, it would make the system refill the memory after it is freed.
class HugePages {
 public:
  HugePages() = default;
  HugePages(const HugePages&) = delete;
  ~HugePages() {
    for (auto [first, last] : ranges_) Advise(first, last, false);
  }

  void Prefer(void* data, size_t bytes) {
    if (bytes < 2 * kHugePageBytes || !OnlyOnAdvice()) return;
    uintptr_t address = reinterpret_cast<uintptr_t>(data);
    uintptr_t first = (address + kHugePageBytes - 1) & -kHugePageBytes, last = (address + bytes) & -kHugePageBytes;
    ranges_.emplace_back(first, last);
    Advise(first, last, true);
  }

 private:
  // Advice can be reversed but not removed. In this mode of the system the two are the same; the others need none.
  static bool OnlyOnAdvice() {
    static const bool answer = [] {
      std::string modes;
      std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), modes);
      return modes.find("[madvise]") != std::string::npos;
    }();
    return answer;
  }

  static void Advise([[maybe_unused]] uintptr_t first, [[maybe_unused]] uintptr_t last, [[maybe_unused]] bool huge) {
#ifdef MADV_HUGEPAGE
    madvise(reinterpret_cast<void*>(first), last - first, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
  }

  std::vector<std::pair<uintptr_t, uintptr_t>> ranges_;
};

ffi::Error Collect(const Kernel& kernel, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   std::vector<void*>& buffers, HugePages& pages) {
  size_t count = kernel.buffer_bytes.size();
  if (operands.size() != kernel.operand_count || operands.size() + results.size() != count) {
    return ffi::Error::InvalidArgument("jaxfold: the kernel was built for " + std::to_string(kernel.operand_count) +
                                       " operands and " + std::to_string(count - kernel.operand_count) +
                                       " results, but got " + std::to_string(operands.size()) + " and " +
                                       std::to_string(results.size()));
  }
  buffers.reserve(count);
  for (size_t at = 0; at < count; ++at) {
    bool is_result = at >= operands.size();
    ffi::AnyBuffer buffer = is_result ? *results.get<ffi::AnyBuffer>(at - operands.size()).value()
                                      : operands.get<ffi::AnyBuffer>(at).value();
    size_t bytes = buffer.size_bytes();
    if (bytes != static_cast<size_t>(kernel.buffer_bytes[at])) {
      return ffi::Error::InvalidArgument("jaxfold: the kernel was built for " + std::to_string(kernel.buffer_bytes[at]) +
                                         " bytes in buffer " + std::to_string(at) + ", but got " +
                                         std::to_string(bytes));
    }
    void* data = buffer.untyped_data();
    // A result that is updated in place already has its pages.
    if (is_result && std::find(buffers.begin(), buffers.end(), data) == buffers.end()) pages.Prefer(data, bytes);
    buffers.push_back(data);
  }
  return ffi::Error::Success();
}

// The stages of a call

// The resolver takes the GIL, so it runs here, at compile time, and never during execution.
ffi::Error Instantiate(std::string_view name) {
  auto resolver = table().resolver.load();
  if (!Find(name) && resolver) resolver(std::string(name).c_str());
  return Find(name) ? ffi::Error::Success() : Missing(name);
}

ffi::Error Execute(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   std::string_view name) {
  const Kernel* kernel = Find(name);
  if (!kernel) return Missing(name);
  std::vector<void*> buffers;
  HugePages pages;
  if (ffi::Error error = Collect(*kernel, operands, results, buffers, pages); error.failure()) return error;
  Scratch scratch(kernel->scratch_bytes);
  if (!scratch.data()) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted,
                      "jaxfold: cannot allocate " + std::to_string(kernel->scratch_bytes) + " bytes of scratch memory");
  }
  ScopedFloatMode mode;
  for (size_t phase = 0; phase < kernel->phases.size(); ++phase) {
    auto [tasks, work] = kernel->phases[phase];
    int64_t threads = std::min(tasks, work / kWorkPerThread);
    if (threads > 1) threads = std::min(threads, pool.num_threads());
    if (threads > 1) {
      auto job = std::make_shared<Job>(*kernel, buffers.data(), phase, threads);
      // Without a pool, `Schedule` would run the helper here, where it must not borrow the scratch memory again.
      for (int64_t helper = 1; helper < threads; ++helper) {
        pool.Schedule([job, caller = std::this_thread::get_id()] {
          if (std::this_thread::get_id() != caller) job->Help();
        });
      }
      job->Work(scratch.data());
      job->Wait();
    } else if (tasks > 0) {
      kernel->run(buffers.data(), scratch.data(), phase, 0, tasks);
    }
  }
  return ffi::Error::Success();
}

}  // namespace

// `plan` holds the scratch bytes, the numbers of operands, results and phases, each buffer's bytes, and then each
// phase's tasks and work. The first registration of a name stays.
extern "C" void jaxfold_cpu_register(const char* name, decltype(Kernel::run) run, const int64_t* plan) {
  const int64_t* sizes = plan + 4;
  const int64_t* phases = sizes + plan[1] + plan[2];
  Kernel kernel{run, {}, static_cast<size_t>(plan[0]), static_cast<size_t>(plan[1]), {sizes, phases}};
  for (int64_t at = 0; at < plan[3]; ++at) kernel.phases.push_back({phases[2 * at], phases[2 * at + 1]});
  std::unique_lock lock(table().mutex);
  table().kernels.emplace(name, std::move(kernel));
}

// `resolver` is asked to register a kernel that the table lacks. It may be null.
extern "C" void jaxfold_cpu_set_resolver(void (*resolver)(const char* name)) { table().resolver = resolver; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxfold_cpu_instantiate, Instantiate,
                              ffi::Ffi::BindInstantiate().Attr<std::string_view>("kernel"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxfold_cpu_execute, Execute,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attr<std::string_view>("kernel"));
