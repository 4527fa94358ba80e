// The XLA FFI handler that runs jaxfold's CPU kernels on XLA's thread pool.
//
// Besides the attributes of handler.h, a call has `code`, an object file; `needs`, what that requires of a processor;
// and `plan`: the scratch bytes, the numbers of operands and results, each buffer's bytes, then each phase's tasks and
// work.

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "handler.h"

namespace {

// Scalar operations that pay for waking one more thread.
constexpr int64_t kWorkPerThread = 1 << 17;
// A thread's share of the tasks is claimed in at least this many batches, which evens out unequal tasks.
constexpr int64_t kBatchesPerThread = 16;
constexpr auto kSpinTime = std::chrono::microseconds(50);
constexpr size_t kScratchAlignment = 64;
constexpr size_t kKeptScratchBytes = 8 << 20;
constexpr uintptr_t kHugePageBytes = 2 << 20;

// Kernels

using Entry = void (*)(void* const* buffers, void* scratch, int64_t phase, int64_t begin, int64_t end);

// What the loader fills in: `run` and the engine that holds its memory, or else `error`. _cpu/launch.py mirrors it.
struct Loaded {
  Entry run;
  void* engine;
  void (*dispose)(void* engine);
  char error[1024];
};

using Loader = void (*)(const char* needs, const char* code, size_t size, Loaded* loaded);

std::atomic<Loader> loader{nullptr};
std::mutex& unloading = *new std::mutex;  // Never freed: executables may be destroyed while the process exits.
bool is_exiting = false;

// Loaded code. Any thread may drop the last executable, at any time, so unloading does not involve Python.
class Code {
 public:
  ~Code() { Unload(engine_, dispose_); }

  // The loader takes the GIL, so no lock is held around it. Of two threads that load at once, the first one wins.
  ffi::Error Load(const std::string& needs, std::string_view object) {
    if (run_) return ffi::Error::Success();
    Loaded loaded{nullptr, nullptr, nullptr, "loading it was interrupted"};
    if (Loader load = loader) load(needs.c_str(), object.data(), object.size(), &loaded);
    if (!loaded.run) {
      return ffi::Error(ffi::ErrorCode::kFailedPrecondition,
                        std::string("jaxfold: this CPU kernel cannot run here: ") + loaded.error);
    }
    if (Entry none = nullptr; run_.compare_exchange_strong(none, loaded.run)) {
      engine_ = loaded.engine;
      dispose_ = loaded.dispose;
    } else {
      Unload(loaded.engine, loaded.dispose);
    }
    return ffi::Error::Success();
  }

  Entry run() const { return run_; }

 private:
  static void Unload(void* engine, void (*dispose)(void*)) {
    std::lock_guard lock(unloading);
    if (engine && !is_exiting) dispose(engine);
  }

  std::atomic<Entry> run_{nullptr};
  void* engine_ = nullptr;
  void (*dispose_)(void*) = nullptr;
};

struct Phase {
  int64_t tasks, work;
};

struct Kernel {
  static inline ffi::TypeId id;

  std::shared_ptr<Code> code;
  std::vector<Phase> phases;
  size_t scratch_bytes;
  size_t operand_count;
  std::vector<int64_t> buffer_bytes;

  ffi::Error Parse(ffi::Dictionary attributes) {
    std::string_view object, needs;
    Numbers plan;
    RETURN_IF_FAILED(Read(attributes, "code", object));
    RETURN_IF_FAILED(Read(attributes, "needs", needs));
    RETURN_IF_FAILED(Read(attributes, "plan", plan));
    if (plan.size() < 3 || *std::min_element(plan.begin(), plan.end()) < 0) return Damaged("its plan is malformed");
    size_t rest = plan.size() - 3, count = static_cast<size_t>(plan[1]) + plan[2];
    if (count > rest || (rest - count) % 2) return Damaged("its plan is malformed");
    scratch_bytes = plan[0];
    operand_count = plan[1];
    buffer_bytes.assign(plan.begin() + 3, plan.begin() + 3 + count);
    for (size_t at = 3 + count; at < plan.size(); at += 2) phases.push_back({plan[at], plan[at + 1]});
    code = Shared<Code>(std::string(needs).append(object));
    return code->Load(std::string(needs), object);
  }
};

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
// delays nothing. A helper may outlive the call and its executable: it then finds no task, and so touches neither the
// code nor `buffers`. All else that it reads is a copy.
class Job {
 public:
  Job(const Kernel& kernel, void* const* buffers, int64_t phase, int64_t threads)
      : run_(kernel.code->run()),
        scratch_bytes_(kernel.scratch_bytes),
        buffers_(buffers),
        phase_(phase),
        tasks_(kernel.phases[phase].tasks),
        threads_(threads) {}

  void Work(void* scratch) {
    int64_t largest = tasks_ / (kBatchesPerThread * threads_);
    for (int64_t begin = next_; begin < tasks_;) {
      int64_t count = std::max<int64_t>(1, std::min(largest, (tasks_ - begin) / (2 * threads_)));
      if (!next_.compare_exchange_weak(begin, begin + count)) continue;
      run_(buffers_, scratch, phase_, begin, begin + count);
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
    Scratch scratch(scratch_bytes_);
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
  const Entry run_;
  const size_t scratch_bytes_;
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

// The call

ffi::Error Execute(ffi::ThreadPool pool, Kernel* kernel, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  std::vector<void*> buffers;
  HugePages pages;
  RETURN_IF_FAILED(Collect(*kernel, operands, results, buffers, pages));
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
      kernel->code->run()(buffers.data(), scratch.data(), phase, 0, tasks);
    }
  }
  return ffi::Error::Success();
}

}  // namespace

extern "C" void jaxfold_cpu_set_loader(Loader load) { loader = load; }

// Ends all unloading, since LLVM's own state is about to be destroyed.
extern "C" void jaxfold_cpu_exit() {
  std::lock_guard lock(unloading);
  is_exiting = true;
}

extern "C" XLA_FFI_Error* jaxfold_cpu_instantiate(XLA_FFI_CallFrame* frame) {
  return Instantiate<Kernel>("jaxfold_cpu_kernel", frame);
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxfold_cpu_execute, Execute,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Ctx<ffi::State<Kernel>>().RemainingArgs().RemainingRets());
