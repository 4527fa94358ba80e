// The state of a running kernel.
#pragma once

#include <array>

#include "program.h"

// __init__.py mirrors Order, Counters and BufferView.
enum class Order { kForward, kReverse, kShuffled };

struct Counters {
  uint64_t launches, thread_instructions, global_load_bytes, global_store_bytes, sectors, unique_sectors, local_bytes,
      shared_requests, bank_conflicts, atomics, mma_products, wgmma_products;
};

struct BufferView {
  uint8_t* data;
  uint64_t size;
  bool writable, initialised;
};

struct Buffer : BufferView {
  enum State : uint8_t { kUnwritten, kWritten, kWrittenInThisLaunch };
  std::vector<uint8_t> states;   // For each byte, if the buffer is writable.
  std::vector<uint8_t> touched;  // For each sector, the ways in which this launch has accessed it.

  explicit Buffer(BufferView view) : BufferView(view), states(writable ? size : 0, initialised) {}
};

// The buffers of one call, and the settings that outlive it.
struct Device {
  std::vector<Buffer> buffers;
  Order order = Order::kForward;
  Counters counters{};
  Bits alignment = 16;  // Buffers start this far into their ranges, and so are no better aligned.

  Bits Map(BufferView view) {
    buffers.emplace_back(view);
    return (Bits{buffers.size()} << kRangeBits) + alignment;
  }
};

// The last accesses to a byte of shared memory. Time advances at each block or warp barrier, and 0 means never.
struct SharedHistory {
  static constexpr uint8_t kSeveralWarps = 255;
  uint32_t write_time = 0, read_time = 0;
  Mask read_lanes = 0;
  uint8_t write_warp = 0, write_lane = 0, read_warp = 0;
  bool atomic : 1;
  bool in_flight : 1;
};

// What `wgmma` has done with 16 bytes of shared memory.
struct ChunkHistory {
  uint32_t products = 0;  // Those that still read them.
  uint32_t read_time = 0;
};

struct Block {
  Device& device;
  std::vector<Buffer> tables;
  std::vector<uint8_t> shared;
  std::vector<SharedHistory> history;
  std::vector<ChunkHistory> chunks;
  uint32_t time = 1, barrier_time = 1;
  uint32_t published[32] = {};     // For each warp, the time of its last proxy fence that a barrier has followed.
  int lane_flip = 0;               // Lanes access memory in the order of lane ^ lane_flip.
  int arrived = 0, in_favour = 0;  // The votes at a reducing barrier.
};

struct AsyncCopy {
  uint32_t offset, size, group;
};

struct Thread {
  std::vector<uint8_t> local, local_written;
  std::vector<AsyncCopy> copies;
  uint32_t committed_groups = 0;
  bool carry = false;
  uint32_t met[32] = {};  // The time of the last warp barrier shared with each lane.
};

// Lanes that are at the same instruction.
struct Path {
  int pc;
  Mask lanes;
  bool waiting = false;
};

// A `wgmma` that has not been waited for.
struct Product {
  uint32_t group;
  std::vector<Slot> sums, factors;
  std::vector<uint32_t> chunks;
};

struct RegisterUse {
  uint32_t products = 0;       // Those that still use it.
  uint32_t written_after = 0;  // How many `wgmma.fence`s came before its last write.
  std::array<Bits, 32> result;
};

struct Warp {
  Block* block;
  int index;
  Mask lanes;
  int lane = -1;  // The lane that is accessing memory, for messages.
  std::vector<Path> paths;
  std::vector<std::array<Bits, 32>> registers;
  Thread threads[32];
  std::vector<Product> products;
  std::vector<RegisterUse> uses;  // Only if the kernel has a `wgmma`.
  uint32_t fences = 0, committed_products = 0;
  uint32_t proxy_fence_time = 0, barrier_before_proxy_fence = 0;
  Bits product_trace = 0;  // A hash of what the four warps of a group must agree on.

  Bits* operator[](Slot slot) { return registers[slot].data(); }
  Counters& counters() { return block->device.counters; }
};

// Checks and records that `product` reads the 16 bytes at this address of shared memory.
const uint8_t* ReadForProduct(Warp& warp, Bits address, Product& product);

using Extent = std::array<unsigned, 3>;

void Launch(Device& device, const Program& program, Extent grid, Extent block, size_t shared_bytes, void** arguments);
