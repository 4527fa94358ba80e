// Memory instructions, with the checks and the counts on every access.

#include <algorithm>
#include <cmath>

#include "machine.h"

namespace {

enum class Space { kGeneric, kGlobal, kShared, kLocal };
enum Use { kRead = 1, kWrite = 2, kAtomic = kRead | kWrite };

std::string Text(int64_t number) { return std::to_string(number); }

// One warp's accesses for one instruction. Call Count when they are done.
class Request {
 public:
  Request(Warp& warp, Use use, bool read_only_cache = false)
      : warp_(warp), block_(*warp.block), use_(use), read_only_cache_(read_only_cache) {}

  template <typename Visit>
  void ForLanesInOrder(Mask mask, Visit visit) {
    for (int turn = 0; turn < 32; ++turn) {
      warp_.lane = turn ^ block_.lane_flip;
      if (mask >> warp_.lane & 1) visit(warp_.lane);
    }
    warp_.lane = -1;
  }

  // Checks and records the current lane's access, and gives the host's address for it.
  uint8_t* Access(Space space, Bits address, unsigned size, unsigned alignment, const uint8_t* stored = nullptr) {
    if (address % alignment) throw Fault("misaligned access: " + Text(alignment) + "-byte alignment is needed");
    if (space == Space::kGeneric) {
      Bits range = address >> kRangeBits;
      space = range == kSharedRange ? Space::kShared : range == kLocalRange ? Space::kLocal : Space::kGlobal;
      if (space != Space::kGlobal) address -= range << kRangeBits;
    }
    if (space == Space::kShared) return Shared(uint32_t(address) - kFirstSharedAddress, size, stored);
    return space == Space::kLocal ? Local(address, size) : Global(address, size);
  }

  void Count() {
    Counters& counters = warp_.counters();
    std::sort(sectors_, sectors_ + sector_count_);
    counters.sectors += std::unique(sectors_, sectors_ + sector_count_) - sectors_;
    if (!shared_lanes_) return;
    ++counters.shared_requests;
    // The banks serve 128 bytes at a time, so wide accesses go by half or quarter warps. Lanes can share a word.
    int group = 128 / std::max(shared_size_, 4u);
    for (int first = 0; first < 32; first += group) {
      uint32_t words[32][32];
      int depth[32] = {}, deepest = 1;
      ForLanes(shared_lanes_ & kAllLanes >> (32 - group) << first, [&](int lane) {
        uint32_t word = shared_offsets_[lane] / 4, *queue = words[word % 32];
        int& length = depth[word % 32];
        if (std::find(queue, queue + length, word) == queue + length) queue[length++] = word;
        deepest = std::max(deepest, length);
      });
      counters.bank_conflicts += deepest - 1;
    }
  }

 private:
  static void CheckBounds(const char* space, int64_t offset, unsigned size, size_t limit, int64_t buffer = -1) {
    if (Bits(offset) <= limit && size <= limit - offset) return;
    throw Fault(std::string("out-of-bounds ") + space + " access: " + Text(size) + " bytes at offset " + Text(offset) +
                " of " + Text(limit) + (buffer < 0 ? "" : " in buffer " + Text(buffer)));
  }

  uint8_t* Global(Bits address, unsigned size) {
    Bits range = (address + (Bits{1} << (kRangeBits - 1))) >> kRangeBits;
    int64_t offset = address - (range << kRangeBits);
    if (range - kFirstTableRange < block_.tables.size() && use_ == kRead) {
      Buffer& table = block_.tables[range - kFirstTableRange];
      CheckBounds("constant", offset, size, table.size);
      return table.data + offset;
    }
    if (range - 1 >= block_.device.buffers.size())
      throw Fault("out-of-bounds global access: the address is in no buffer");
    Buffer& buffer = block_.device.buffers[range - 1];
    offset -= block_.device.alignment;
    CheckBounds("global", offset, size, buffer.size, range - 1);
    auto where = [&] { return ": offset " + Text(offset) + " in buffer " + Text(range - 1); };
    if (buffer.writable) {
      uint8_t* states = &buffer.states[offset];
      if (use_ & kRead && memchr(states, Buffer::kUnwritten, size)) {
        throw Fault("read of unwritten global memory" + where());
      }
      if (read_only_cache_ && memchr(states, Buffer::kWrittenInThisLaunch, size)) {
        throw Fault("read through the read-only cache of memory that this launch wrote" + where());
      }
      if (use_ & kWrite) memset(states, Buffer::kWrittenInThisLaunch, size);
    } else if (use_ & kWrite) {
      throw Fault("write to an operand" + where());
    }
    Counters& counters = warp_.counters();
    if (use_ & kRead) counters.global_load_bytes += size;
    if (use_ & kWrite) counters.global_store_bytes += size;
    uint8_t& touched = buffer.touched[offset / 32];
    counters.unique_sectors += __builtin_popcount(use_ & ~touched);
    touched |= use_;
    sectors_[sector_count_++] = (address - block_.device.alignment) / 32;  // XLA's allocator aligns to sectors.
    return buffer.data + offset;
  }

  uint8_t* Local(Bits offset, unsigned size) {
    Thread& thread = warp_.threads[warp_.lane];
    CheckBounds("local", offset, size, thread.local.size());
    if (use_ & kRead && memchr(&thread.local_written[offset], false, size)) {
      throw Fault("read of unwritten local memory: offset " + Text(offset));
    }
    memset(&thread.local_written[offset], true, size);
    warp_.counters().local_bytes += size;
    return &thread.local[offset];
  }

  // Whether a barrier lies between an access by these lanes of a warp and the current one.
  bool HappenedBefore(uint32_t time, int warp, Mask lanes) const {
    if (time < block_.barrier_time) return true;
    if (warp != warp_.index) return false;
    bool ordered = true;
    const uint32_t* met = warp_.threads[warp_.lane].met;
    ForLanes(lanes & ~(1u << warp_.lane), [&](int lane) { ordered &= time < met[lane]; });
    return ordered;
  }

  uint8_t* Shared(Bits offset, unsigned size, const uint8_t* stored) {
    CheckBounds("shared", offset, size, block_.shared.size());
    shared_lanes_ |= 1u << warp_.lane;
    shared_offsets_[warp_.lane] = offset;
    shared_size_ = size;
    if (const ChunkHistory& chunk = block_.chunks[offset / 16]; use_ & kWrite) {
      if (chunk.products) throw Fault("write to shared memory before the wait for its wgmma: offset " + Text(offset));
      if (chunk.read_time >= block_.barrier_time) throw Fault("shared-memory race with a wgmma: offset " + Text(offset));
    }
    for (Bits at = offset; at < offset + size; ++at) {
      SharedHistory& byte = block_.history[at];
      auto fail = [&](const char* why) { throw Fault(why + (": offset " + Text(at))); };
      // Threads that store the same value agree, whichever wins.
      bool agrees = stored && byte.write_time && stored[at - offset] == block_.shared[at];
      if (byte.in_flight && !agrees) fail("access to shared memory before the wait for its asynchronous copy");
      if (use_ & kRead && !byte.write_time) fail("read of unwritten shared memory");
      if (!HappenedBefore(byte.write_time, byte.write_warp, 1u << byte.write_lane) && !agrees &&
          !(use_ == kAtomic && byte.atomic)) {
        fail("shared-memory race with another thread's write");
      }
      if (use_ & kWrite) {
        if (!HappenedBefore(byte.read_time, byte.read_warp, byte.read_lanes)) {
          fail("shared-memory race with another thread's read");
        }
        RecordWrite(byte);
      } else {
        RecordRead(byte);
      }
    }
    return &block_.shared[offset];
  }

  void RecordWrite(SharedHistory& byte) const {
    byte.write_time = block_.time;
    byte.write_warp = warp_.index;
    byte.write_lane = warp_.lane;
    byte.atomic = use_ == kAtomic;
    byte.read_time = 0;
  }

  void RecordRead(SharedHistory& byte) const {
    if (byte.read_time < block_.barrier_time) {
      byte.read_warp = warp_.index;
      byte.read_lanes = 0;
    }
    if (byte.read_warp != warp_.index) byte.read_warp = SharedHistory::kSeveralWarps;
    byte.read_lanes |= 1u << warp_.lane;
    byte.read_time = block_.time;
  }

  Warp& warp_;
  Block& block_;
  Use use_;
  bool read_only_cache_;
  Bits sectors_[32];
  int sector_count_ = 0;
  uint32_t shared_offsets_[32];
  Mask shared_lanes_ = 0;
  unsigned shared_size_ = 0;
};

struct Address {
  Slot base;
  int64_t offset;

  explicit Address(const Operand& operand) : base(operand.slots.at(0)), offset(operand.offset) {}
  Bits operator()(Warp& warp, int lane) const { return warp[base][lane] + offset; }
};

Space TakeSpace(Statement& statement) {
  if (!statement.TakeOne({"shared", "shared::cta"}).empty()) return Space::kShared;
  if (!statement.TakeOne({"global", "const"}).empty()) return Space::kGlobal;
  return statement.Take("local") ? Space::kLocal : Space::kGeneric;
}

// Caching and ordering make no difference when one thread runs at a time.
void DropHints(Statement& statement) {
  statement.TakeOne({"volatile", "weak", "relaxed", "acquire", "release", "acq_rel", "sc"});
  statement.TakeOne({"cta", "gpu", "sys", "gl"});
  statement.TakeOne({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  statement.TakeOne({"L1::evict_normal", "L1::evict_first", "L1::evict_last", "L1::no_allocate"});
  statement.TakeOne({"L2::64B", "L2::128B", "L2::256B"});
}

size_t TakeVectorLength(Statement& statement) { return statement.Take("v4") ? 4 : statement.Take("v2") ? 2 : 1; }

// A parameter is a run of registers, eight bytes in each.
Action ParameterAccess(bool load, Type type, std::vector<Slot> values, Address address) {
  return [=](Warp& warp, Mask mask) {
    for (size_t i = 0; i < values.size(); ++i) {
      int64_t byte = address.offset + i * type.bytes(), shift = byte % 8 * 8;
      Bits *parameter = warp.registers.at(address.base + byte / 8).data(), *value = warp[values[i]];
      ForLanes(mask, [&](int lane) {
        if (load) {
          value[lane] = type.Extend(parameter[lane] >> shift);
        } else {
          parameter[lane] = (parameter[lane] & ~(type.mask() << shift)) | (value[lane] & type.mask()) << shift;
        }
      });
    }
  };
}

Action LoadOrStore(Statement& statement) {
  bool load = statement.name == "ld";
  statement.ExpectOperands(2);
  DropHints(statement);
  Type type = statement.TakeType();
  std::vector<Slot> values = statement.operands[load ? 0 : 1].slots;
  Address address(statement.operands[load ? 1 : 0]);
  unsigned width = type.bytes(), size = width * values.size();
  if (values.size() != TakeVectorLength(statement) || size == 0 || size > 16) return nullptr;
  if (!statement.TakeOne({"param", "param::entry", "param::func"}).empty()) {
    return ParameterAccess(load, type, values, address);
  }
  Space space = TakeSpace(statement);
  bool read_only_cache = statement.Take("nc");
  return [=](Warp& warp, Mask mask) {
    Request request(warp, load ? kRead : kWrite, read_only_cache);
    request.ForLanesInOrder(mask, [&](int lane) {
      uint8_t bytes[16 + sizeof(Bits)] = {};
      if (load) {
        memcpy(bytes, request.Access(space, address(warp, lane), size, size), size);
        for (size_t i = 0; i < values.size(); ++i) {
          Bits value;
          memcpy(&value, bytes + i * width, sizeof value);
          warp[values[i]][lane] = type.Extend(value);
        }
      } else {
        for (size_t i = 0; i < values.size(); ++i) memcpy(bytes + i * width, &warp[values[i]][lane], sizeof(Bits));
        memcpy(request.Access(space, address(warp, lane), size, size, bytes), bytes, size);
      }
    });
    request.Count();
  };
}

using Update = std::function<Bits(Bits old, Bits operand, Bits replacement)>;

Update AtomicUpdate(const std::string& operation, Type type, Space space) {
  if (type.is_float()) {
    if (operation != "add") return nullptr;
    bool flush = type.kind == 'f' && type.bits == 32 && space == Space::kGlobal;
    auto flushed = [=](double x) { return flush && std::fabs(x) < 0x1p-126 ? x * 0 : x; };
    auto add = [=](Bits a, Bits b) {
      return FromDouble(flushed(flushed(ToDouble(a, type)) + flushed(ToDouble(b, type))), type);
    };
    return [=](Bits a, Bits b, Bits) { return add(a, b) | (type.count == 2 ? add(a >> 16, b >> 16) << 16 : 0); };
  }
  auto less = [=](Bits a, Bits b) { return (a ^ type.sign()) < (b ^ type.sign()); };
  if (operation == "add") return [](Bits a, Bits b, Bits) { return a + b; };
  if (operation == "and") return [](Bits a, Bits b, Bits) { return a & b; };
  if (operation == "or") return [](Bits a, Bits b, Bits) { return a | b; };
  if (operation == "xor") return [](Bits a, Bits b, Bits) { return a ^ b; };
  if (operation == "min") return [=](Bits a, Bits b, Bits) { return less(a, b) ? a : b; };
  if (operation == "max") return [=](Bits a, Bits b, Bits) { return less(a, b) ? b : a; };
  if (operation == "inc") return [](Bits a, Bits b, Bits) { return a >= b ? 0 : a + 1; };
  if (operation == "exch") return [](Bits, Bits b, Bits) { return b; };
  if (operation == "cas") return [](Bits a, Bits b, Bits c) { return a == b ? c : a; };
  return nullptr;
}

Action Atomic(Statement& statement) {
  DropHints(statement);
  statement.Take("noftz");
  Space space = TakeSpace(statement);
  Type type = statement.TakeType();
  std::string operation = statement.TakeOne({"add", "and", "or", "xor", "min", "max", "inc", "exch", "cas"});
  Update update = AtomicUpdate(operation, type, space);
  if (!update) return nullptr;
  size_t first = statement.name == "atom";
  statement.ExpectOperands(first + 2 + (operation == "cas"));
  Address address(statement.operands[first]);
  Slot result = first ? statement.slot(0) : -1, operand = statement.slot(first + 1);
  Slot replacement = statement.slot(statement.operands.size() - 1);
  return [=](Warp& warp, Mask mask) {
    Request request(warp, kAtomic);
    request.ForLanesInOrder(mask, [&](int lane) {
      uint8_t* memory = request.Access(space, address(warp, lane), type.bytes(), type.bytes());
      Bits old = 0;
      memcpy(&old, memory, type.bytes());
      Bits updated = update(old, warp[operand][lane] & type.mask(), warp[replacement][lane]);
      memcpy(memory, &updated, type.bytes());
      if (result >= 0) warp[result][lane] = old;
    });
    request.Count();
    warp.counters().atomics += __builtin_popcount(mask);
  };
}

Action ConvertAddress(Statement& statement) {
  bool from_generic = statement.Take("to");
  Space space = TakeSpace(statement);
  if (!statement.Take("u64")) return nullptr;
  Bits window = (space == Space::kShared ? kSharedRange : space == Space::kLocal ? kLocalRange : 0) << kRangeBits;
  Slot to = statement.slot(0), from = statement.slot(1);
  return [=](Warp& warp, Mask mask) {
    ForLanes(mask, [&](int lane) { warp[to][lane] = warp[from][lane] + (from_generic ? -window : window); });
  };
}

// The destination of an asynchronous copy may not be touched from its start to its wait, and counts as written then.
Action StartCopy(Statement& statement) {
  DropHints(statement);
  if (TakeSpace(statement) != Space::kShared || !statement.Take("global")) return nullptr;
  bool partial = statement.operands.size() == 4;
  statement.ExpectOperands(3 + partial);
  Address to(statement.operands[0]), from(statement.operands[1]);
  Slot size_slot = statement.slot(2), source_size = statement.slot(2 + partial);
  bool is_skip_flag = statement.operands.back().is_predicate;
  return [=](Warp& warp, Mask mask) {
    Request reads(warp, kRead), writes(warp, kWrite);
    reads.ForLanesInOrder(mask, [&](int lane) {
      uint32_t size = warp[size_slot][lane], taken = warp[source_size][lane];
      if (is_skip_flag) taken = taken & 1 ? 0 : size;
      if ((size != 4 && size != 8 && size != 16) || taken > size) throw Fault("bad size for an asynchronous copy");
      uint8_t bytes[16] = {};
      if (taken) memcpy(bytes, reads.Access(Space::kGlobal, from(warp, lane), taken, size), taken);
      uint8_t* memory = writes.Access(Space::kShared, to(warp, lane), size, size, bytes);
      memcpy(memory, bytes, size);
      uint32_t offset = memory - warp.block->shared.data();
      for (uint32_t at = offset; at < offset + size; ++at) warp.block->history[at].in_flight = true;
      warp.threads[lane].copies.push_back({offset, size, warp.threads[lane].committed_groups});
    });
    reads.Count();
    writes.Count();
  };
}

void FinishCopies(Warp& warp, int lane, uint32_t groups_left) {
  Thread& thread = warp.threads[lane];
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group + groups_left < thread.committed_groups; ++copy) {
    for (uint32_t at = copy->offset; at < copy->offset + copy->size; ++at) {
      warp.block->history[at].in_flight = false;
      warp.block->history[at].write_time = warp.block->time;
    }
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

Action AsynchronousCopy(Statement& statement) {
  std::string step = statement.TakeOne({"commit_group", "wait_group", "wait_all"});
  if (step.empty()) return StartCopy(statement);
  bool commit = step != "wait_group", wait = step != "commit_group";
  Slot groups_left = commit ? -1 : statement.slot(0);
  return [=](Warp& warp, Mask mask) {
    ForLanes(mask, [&](int lane) {
      warp.threads[lane].committed_groups += commit;
      if (wait) FinishCopies(warp, lane, commit ? 0 : warp[groups_left][lane]);
    });
  };
}

// Lane 8m + r gives the address of row r of matrix m. Lane 4r + c receives that row's elements 2c and 2c + 1.
Action LoadMatrices(Statement& statement) {
  for (const char* modifier : {"sync", "aligned", "m8n8", "b16"}) {
    if (!statement.Take(modifier)) return nullptr;
  }
  statement.ExpectOperands(2);
  std::vector<Slot> results = statement.operands[0].slots;
  if (statement.TakeOne({"x1", "x2", "x4"}) != "x" + Text(results.size())) return nullptr;
  bool transpose = statement.Take("trans");
  Space space = TakeSpace(statement);
  Address address(statement.operands[1]);
  return [=](Warp& warp, Mask mask) {
    if (mask != kAllLanes) throw Fault("divergent warp instruction: ldmatrix needs 32 lanes");
    uint16_t rows[32][8];
    Request request(warp, kRead);
    request.ForLanesInOrder(kAllLanes >> (32 - 8 * results.size()), [&](int lane) {
      memcpy(rows[lane], request.Access(space, address(warp, lane), 16, 16), 16);
    });
    request.Count();
    for (size_t matrix = 0; matrix < results.size(); ++matrix) {
      auto element = [&](int r, int c) -> Bits {
        return transpose ? rows[8 * matrix + c][r] : rows[8 * matrix + r][c];
      };
      for (int lane = 0; lane < 32; ++lane) {
        warp[results[matrix]][lane] = element(lane / 4, lane % 4 * 2) | element(lane / 4, lane % 4 * 2 + 1) << 16;
      }
    }
  };
}

}  // namespace

// `wgmma` sees an ordinary write once a barrier has followed it, with a proxy fence on either side of that barrier.
const uint8_t* ReadForProduct(Warp& warp, Bits address, Product& product) {
  Block& block = *warp.block;
  Bits offset = address - kFirstSharedAddress;
  auto fail = [&](const char* why) { throw Fault(why + (": offset " + Text(offset))); };
  if (offset > block.shared.size() || offset + 16 > block.shared.size()) fail("out-of-bounds shared access by wgmma");
  for (Bits at = offset; at < offset + 16; ++at) {
    const SharedHistory& byte = block.history[at];
    if (byte.in_flight) fail("access to shared memory before the wait for its asynchronous copy");
    if (!byte.write_time) fail("read of unwritten shared memory");
    if (byte.write_time >= block.barrier_time) fail("shared-memory race with a write");
    if (byte.write_time >= std::max(block.published[byte.write_warp], warp.barrier_before_proxy_fence)) {
      fail("wgmma reads shared memory that was written since the last proxy fence");
    }
  }
  ++block.chunks[offset / 16].products;
  product.chunks.push_back(offset / 16);
  return &block.shared[offset];
}

bool DecodeMemory(Statement& statement, Instruction& instruction) {
  const std::string& name = statement.name;
  if (name == "ld" || name == "st") {
    instruction.run = LoadOrStore(statement);
  } else if (name == "atom" || name == "red") {
    instruction.run = Atomic(statement);
  } else if (name == "cvta") {
    instruction.run = ConvertAddress(statement);
  } else if (name == "cp" && statement.Take("async")) {
    instruction.run = AsynchronousCopy(statement);
  } else if (name == "ldmatrix") {
    instruction.run = LoadMatrices(statement);
    instruction.flow = Flow::kCollective;
  } else if (name == "fence" && statement.Take("proxy") && statement.Take("async")) {
    statement.Take("shared::cta");
    instruction.flow = Flow::kCollective;
    instruction.run = [](Warp& warp, Mask) {
      warp.proxy_fence_time = ++warp.block->time;
      warp.barrier_before_proxy_fence = warp.block->barrier_time;
    };
  } else if (name == "membar" || name == "fence" || name == "prefetch") {
    DropHints(statement);
    statement.Take("global");
    statement.TakeOne({"L1", "L2"});
    instruction.run = [](Warp&, Mask) {};
  } else {
    return false;
  }
  if (!instruction.run) throw Fault("unknown instruction");
  return true;
}
