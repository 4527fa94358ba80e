// A PTX kernel, decoded into closures that each run one instruction for the active lanes of a warp.
#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

using Bits = uint64_t;
using Mask = uint32_t;  // One bit for each lane.
// A row of the register file. Literals, special registers and parameters have rows too. The bits of a row beyond the
// width that an instruction reads mean nothing.
using Slot = int;
constexpr Mask kAllLanes = ~Mask{0};
constexpr Bits kUnsetRegister = 0x7ff8dead7fc0dead;  // NaN as f32 and f64, and no valid address.

template <typename Action>
inline void ForLanes(Mask mask, Action action) {
  if (mask == kAllLanes) {
    for (int lane = 0; lane < 32; ++lane) action(lane);
  } else {
    for (; mask; mask &= mask - 1) action(__builtin_ctz(mask));
  }
}

// Every allocation has an address range of its own, so that no overrun lands in a neighbour.
constexpr int kRangeBits = 40;
constexpr Bits kFirstTableRange = 0x10000, kLocalRange = 0x20000, kSharedRange = 0x20001;
constexpr Bits kFirstSharedAddress = 1024;

// The first rows hold these, in this order.
inline const char* const kSpecialRegisters[] = {
    "%tid.x",    "%tid.y",    "%tid.z",    "%ntid.x", "%ntid.y", "%ntid.z",      "%ctaid.x",     "%ctaid.y", "%ctaid.z",
    "%nctaid.x", "%nctaid.y", "%nctaid.z", "%laneid", "%warpid", "%lanemask_lt", "%lanemask_le", "WARP_SZ",  "_"};

struct Type {
  char kind = 0;  // b, u, s, f, p (predicate), h (f16) or B (bf16)
  int bits = 0;
  int count = 1;  // 2 for packed pairs

  int bytes() const { return bits * count / 8; }
  bool is_half() const { return kind == 'h' || kind == 'B'; }
  bool is_float() const { return kind == 'f' || is_half(); }
  Bits mask() const { return ~Bits{0} >> (64 - bits * count); }
  Bits sign() const { return kind == 's' ? Bits{1} << (bits - 1) : 0; }
  Bits Extend(Bits value) const { return ((value & mask()) ^ sign()) - sign(); }
};

Type ParseType(const std::string& name);  // Of kind 0 if the name is no type.
double ToDouble(Bits bits, Type type);
Bits FromDouble(double value, Type type);  // Rounds in the current mode.

struct Operand {
  std::vector<Slot> slots;  // Several for {a, b} and for a|b.
  int64_t offset = 0;       // Of [base+offset].
  bool is_predicate = false, is_address = false;
};

// An instruction's text. A decoder takes the modifiers that it understands, and any that are left refuse it.
struct Statement {
  std::string name;
  std::vector<std::string> modifiers;
  std::vector<Operand> operands;

  bool Take(const std::string& modifier);
  std::string TakeOne(std::initializer_list<const char*> choices);
  Type TakeType();
  Slot slot(size_t operand) const { return operands.at(operand).slots.at(0); }
  void ExpectOperands(size_t count) const;
};

struct Warp;
using Action = std::function<void(Warp&, Mask)>;

enum class Flow { kPlain, kBranch, kExit, kCollective, kBarrier };

struct Instruction {
  Action run;
  Flow flow = Flow::kPlain;
  Slot guard = -1;
  bool guard_negated = false;
  int target = -1;    // Of a branch.
  Slot members = -1;  // The lanes that a collective waits for, if not the whole warp.
  int rounding = -1;  // A <cfenv> mode, if not to nearest.
  Action resume;      // What a barrier does once the whole block has arrived.
  int line = 0;
  std::vector<Slot> results;  // The registers that it writes, unless it is a `wgmma`.
};

struct Program {
  std::string name;
  std::vector<std::string> lines;
  std::vector<Instruction> instructions;
  int slot_count = 0;
  std::vector<std::pair<Slot, Bits>> constants;
  std::vector<std::pair<Slot, int>> parameters;  // With their sizes.
  std::vector<std::vector<uint8_t>> tables;
  size_t static_shared_bytes = 0, dynamic_shared_offset = 0, local_bytes = 0;
  unsigned max_threads = 1024;
  bool has_warpgroups = false;
};

Program Parse(const std::string& ptx);

// Each returns false if the instruction is not of its family.
bool DecodeArithmetic(Statement& statement, Instruction& instruction);
bool DecodeMemory(Statement& statement, Instruction& instruction);
bool DecodeCollective(Statement& statement, Instruction& instruction);
bool DecodeWarpgroup(Statement& statement, Instruction& instruction);
