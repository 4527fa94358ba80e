// Schedules blocks, warps and divergent lanes. Blocks run one at a time, and a warp runs until its next barrier.

#include "machine.h"

#include <algorithm>
#include <cfenv>
#include <climits>
#include <numeric>

namespace {

constexpr uint64_t kMostInstructionsPerBlock = uint64_t{1} << 33;

std::array<unsigned, 3> Coordinates(size_t index, Extent extent) {
  return {unsigned(index % extent[0]), unsigned(index / extent[0] % extent[1]),
          unsigned(index / extent[0] / extent[1])};
}

class Launcher {
 public:
  Launcher(Device& device, const Program& program, Extent grid, Extent shape, size_t shared_bytes, void** arguments)
      : program_(program), grid_(grid), block_{device} {
    unsigned threads = shape[0] * shape[1] * shape[2];
    if (threads == 0 || threads > program.max_threads) throw Fault("the block exceeds the kernel's launch bounds");
    if (program.has_warpgroups && threads % 128) throw Fault("wgmma needs whole groups of 128 threads");
    for (auto& table : program.tables) {
      block_.tables.emplace_back(BufferView{const_cast<uint8_t*>(table.data()), table.size(), false, true});
    }
    block_.shared.resize(shared_bytes ? program.dynamic_shared_offset + shared_bytes : program.static_shared_bytes);
    warps_.resize((threads + 31) / 32);
    for (size_t index = 0; index < warps_.size(); ++index) {
      Warp& warp = warps_[index];
      warp.block = &block_;
      warp.index = index;
      warp.lanes = kAllLanes >> (32 - std::min<size_t>(32, threads - 32 * index));
      FillRegisters(warp, shape, arguments);
    }
  }

  void Run() {
    for (unsigned index : InOrder(size_t{grid_[0]} * grid_[1] * grid_[2])) {
      try {
        RunBlock(index);
      } catch (const Fault& fault) {
        std::fesetround(FE_TONEAREST);
        std::string who = warp_->lane < 0 ? "warp " + std::to_string(warp_->index)
                                          : "thread " + std::to_string(32 * warp_->index + warp_->lane);
        int line = program_.instructions[pc_].line;
        throw Fault(fault.what() + (", in block " + std::to_string(index) + ", " + who + ", at PTX line " +
                                    std::to_string(line + 1) + ": " + program_.lines[line]));
      }
    }
  }

 private:
  static constexpr Slot kBlockIndex = 6;

  void FillRegisters(Warp& warp, Extent shape, void** arguments) {
    std::array<Bits, 32> unset;
    unset.fill(kUnsetRegister);
    warp.registers.assign(program_.slot_count, unset);
    for (auto [slot, value] : program_.constants) warp.registers[slot].fill(value);
    for (auto [slot, size] : program_.parameters) {
      Bits value = 0;
      memcpy(&value, *arguments++, size);
      warp.registers[slot].fill(value);
    }
    for (unsigned lane = 0; lane < 32; ++lane) {
      auto [x, y, z] = Coordinates(32 * warp.index + lane, shape);
      Slot slot = 0;
      for (unsigned value : {x, y, z, shape[0], shape[1], shape[2], 0u, 0u, 0u, grid_[0], grid_[1], grid_[2], lane,
                             unsigned(warp.index), (1u << lane) - 1, (2u << lane) - 1, 32u}) {
        warp[slot++][lane] = value;
      }
      warp.threads[lane].local.resize(program_.local_bytes);
    }
  }

  unsigned Random() {
    seed_ = seed_ * 6364136223846793005 + 1442695040888963407;
    return seed_ >> 33;
  }

  std::vector<unsigned> InOrder(size_t count) {
    std::vector<unsigned> indices(count);
    std::iota(indices.begin(), indices.end(), 0);
    if (block_.device.order == Order::kReverse) {
      std::reverse(indices.begin(), indices.end());
      block_.lane_flip = 31;
    } else if (block_.device.order == Order::kShuffled) {
      for (size_t left = count; left > 1; --left) std::swap(indices[left - 1], indices[Random() % left]);
      block_.lane_flip = Random() % 32;
    }
    return indices;
  }

  void RunBlock(unsigned index) {
    block_.history.assign(block_.shared.size(), SharedHistory{});
    block_.chunks.assign(block_.shared.size() / 16 + 1, ChunkHistory{});
    limit_ = block_.device.counters.thread_instructions + kMostInstructionsPerBlock;
    for (Warp& warp : warps_) {
      warp.paths = {{0, warp.lanes}};
      warp.uses.assign(program_.has_warpgroups ? program_.slot_count : 0, RegisterUse{});
      warp.fences = 0;
      for (int axis = 0; axis < 3; ++axis) warp.registers[kBlockIndex + axis].fill(Coordinates(index, grid_)[axis]);
      for (Thread& thread : warp.threads) {
        thread.local_written.assign(program_.local_bytes, false);
        thread.copies.clear();
      }
    }
    do {
      block_.barrier_time = ++block_.time;
      block_.arrived = block_.in_favour = 0;
      for (unsigned warp : InOrder(warps_.size())) RunWarp(warps_[warp]);
    } while (PassBarrier());
  }

  // Returns false if the block has finished instead.
  bool PassBarrier() {
    for (Warp& warp : warps_) {
      block_.published[warp.index] = warp.proxy_fence_time;
      if (warp.product_trace != warps_[warp.index & ~3].product_trace) {
        throw Fault("divergent wgmma: the warps of a group differ");
      }
      if (warp.paths.empty() && !warp.products.empty()) throw Fault("a wgmma is never waited for");
    }
    auto waiting = std::find_if(warps_.begin(), warps_.end(), [](Warp& warp) { return !warp.paths.empty(); });
    if (waiting == warps_.end()) return false;
    pc_ = waiting->paths[0].pc;
    const Instruction& barrier = program_.instructions[pc_];
    for (Warp& warp : warps_) {
      warp_ = &warp;
      if (warp.paths.empty() || warp.paths[0].pc != pc_) throw Fault("divergent barrier: a warp does not reach it");
      if (barrier.resume) barrier.resume(warp, warp.lanes);
      warp.paths = {{pc_ + 1, warp.lanes}};
    }
    return true;
  }

  // Ends with no path, or with the whole warp at a barrier. The path that is furthest behind runs first, so that
  // lanes meet again after a branch, and make their memory requests together as they would on a GPU.
  void RunWarp(Warp& warp) {
    warp_ = &warp;
    std::vector<Path>& paths = warp.paths;
    while (!paths.empty()) {
      auto next = std::min_element(paths.begin(), paths.end(), [](const Path& a, const Path& b) {
        return std::pair(a.waiting, a.pc) < std::pair(b.waiting, b.pc);
      });
      Path path = *next;
      pc_ = path.pc;
      if (path.waiting) {
        if (program_.instructions[pc_].flow == Flow::kCollective) {
          throw Fault("divergent warp instruction: some of its lanes do not reach it");
        }
        if (path.lanes != warp.lanes) throw Fault("divergent barrier: some lanes do not reach it");
        return;
      }
      paths.erase(next);
      RunPath(warp, path.lanes);
    }
  }

  static void Park(Warp& warp, Path path) {
    if (!path.lanes) return;
    for (Path& other : warp.paths) {
      if (other.pc != path.pc) continue;
      other = {path.pc, other.lanes | path.lanes};
      return;
    }
    warp.paths.push_back(path);
  }

  static bool AllArrived(Warp& warp, const Instruction& instruction, Mask active) {
    if (instruction.members < 0) return active == warp.lanes;
    Mask needed = 0;
    ForLanes(active, [&](int lane) {
      Mask members = warp[instruction.members][lane];
      if (!(members >> lane & 1)) throw Fault("divergent warp instruction: a lane is not in its own member mask");
      needed |= members;
    });
    return !(needed & warp.lanes & ~active);
  }

  static void NoteWrites(Warp& warp, const Instruction& instruction) {
    for (Slot slot : instruction.results) {
      if (warp.uses[slot].products) throw Fault("write to a register before the wait for its wgmma");
      warp.uses[slot].written_after = warp.fences;
    }
  }

  // Runs until the lanes branch, wait, or catch up with others.
  void RunPath(Warp& warp, Mask lanes) {
    int meeting = INT_MAX;
    for (const Path& other : warp.paths) {
      if (other.pc > pc_) meeting = std::min(meeting, other.pc);
    }
    uint64_t& executed = warp.counters().thread_instructions;
    if (executed > limit_) throw Fault("the kernel does not finish");
    for (; pc_ != meeting; ++pc_) {
      const Instruction& instruction = program_.instructions[pc_];
      Mask active = lanes;
      if (instruction.guard >= 0) {
        Mask set = 0;
        for (int lane = 0; lane < 32; ++lane) set |= Mask(warp[instruction.guard][lane] & 1) << lane;
        active &= instruction.guard_negated ? ~set : set;
      }
      executed += __builtin_popcount(lanes);
      if (!active) continue;
      if (program_.has_warpgroups) NoteWrites(warp, instruction);
      if (instruction.flow == Flow::kPlain) {
        if (instruction.rounding >= 0) std::fesetround(instruction.rounding);
        instruction.run(warp, active);
        if (instruction.rounding >= 0) std::fesetround(FE_TONEAREST);
        continue;
      }
      if (instruction.flow == Flow::kBranch) {
        Park(warp, {instruction.target, active});
      } else if (instruction.flow != Flow::kExit) {
        bool complete = AllArrived(warp, instruction, active);
        if (complete) instruction.run(warp, active);
        if (complete && instruction.flow == Flow::kCollective) continue;
        Park(warp, {pc_, active, true});
      }
      return Park(warp, {pc_ + 1, lanes & ~active});
    }
    Park(warp, {pc_, lanes});
  }

  const Program& program_;
  Extent grid_;
  Block block_;
  std::vector<Warp> warps_;
  Warp* warp_ = nullptr;
  int pc_ = 0;
  uint64_t limit_ = 0, seed_ = 1;
};

}  // namespace

void Launch(Device& device, const Program& program, Extent grid, Extent block, size_t shared_bytes, void** arguments) {
  for (Buffer& buffer : device.buffers) {
    buffer.touched.assign(buffer.size / 32 + 1, 0);
    for (uint8_t& state : buffer.states) state = state != Buffer::kUnwritten;
  }
  // XLA's threads flush subnormal numbers to zero, which a GPU does only on request.
  struct DefaultFloats {
    std::fenv_t saved;
    DefaultFloats() { std::fegetenv(&saved), std::fesetenv(FE_DFL_ENV); }
    ~DefaultFloats() { std::fesetenv(&saved); }
  } environment;
  ++device.counters.launches;
  Launcher(device, program, grid, block, shared_bytes, arguments).Run();
}
