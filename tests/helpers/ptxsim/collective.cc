// Instructions that a warp or a block runs together. The scheduler has gathered the lanes by the time one runs.

#include <algorithm>

#include "machine.h"

namespace {

// The action d = function(warp, lane, the lane's members), with every result found before any is written.
template <typename Function>
Action AmongMembers(const Statement& statement, Instruction& instruction, Function function) {
  Slot result = statement.slot(0), members = instruction.members = statement.slot(statement.operands.size() - 1);
  return [=](Warp& warp, Mask mask) {
    Bits results[32];
    ForLanes(mask, [&](int lane) { results[lane] = function(warp, lane, Mask(warp[members][lane]) & mask); });
    ForLanes(mask, [&](int lane) { warp[result][lane] = results[lane]; });
  };
}

Action Shuffle(Statement& statement, Instruction& instruction) {
  statement.ExpectOperands(5);
  std::string mode = statement.TakeOne({"up", "down", "bfly", "idx"});
  if (mode.empty() || !statement.Take("b32")) return nullptr;
  std::vector<Slot> results = statement.operands[0].slots;
  Slot value = statement.slot(1), choice = statement.slot(2), limits = statement.slot(3);
  Slot members = instruction.members = statement.slot(4);
  return [=, kind = mode[0]](Warp& warp, Mask mask) {
    std::array<Bits, 32> values = warp.registers[value];
    ForLanes(mask, [&](int lane) {
      int b = warp[choice][lane] & 31, clamp = warp[limits][lane] & 31, segment = warp[limits][lane] >> 8 & 31;
      int first = lane & segment, bound = first | (clamp & ~segment);
      int source = kind == 'u' ? lane - b : kind == 'd' ? lane + b : kind == 'b' ? lane ^ b : first | (b & ~segment);
      bool in_range = kind == 'u' ? source >= bound : source <= bound;
      if (!in_range) source = lane;
      if (!((mask & warp[members][lane]) >> source & 1)) {
        throw Fault("divergent warp instruction: a shuffle reads a lane that takes no part");
      }
      warp[results[0]][lane] = values[source];
      if (results.size() > 1) warp[results[1]][lane] = in_range;
    });
  };
}

Action Vote(Statement& statement, Instruction& instruction) {
  statement.ExpectOperands(3);
  statement.TakeType();
  std::string mode = statement.TakeOne({"all", "any", "uni", "ballot"});
  Slot vote = statement.slot(1);
  bool ballot = mode == "ballot", if_all = mode != "any", if_none = mode == "uni";
  return AmongMembers(statement, instruction, [=](Warp& warp, int, Mask members) -> Bits {
    Mask votes = 0;
    ForLanes(members, [&](int lane) { votes |= Mask(warp[vote][lane] & 1) << lane; });
    return ballot ? votes : votes == members || (votes ? !if_all : if_none);
  });
}

Action Match(Statement& statement, Instruction& instruction) {
  statement.ExpectOperands(3);
  if (!statement.Take("any")) return nullptr;
  Bits significant = statement.TakeType().mask();
  Slot value = statement.slot(1);
  return AmongMembers(statement, instruction, [=](Warp& warp, int lane, Mask members) {
    Mask same = 0;
    ForLanes(members,
             [&](int other) { same |= Mask(!((warp[value][lane] ^ warp[value][other]) & significant)) << other; });
    return same;
  });
}

Action Reduce(Statement& statement, Instruction& instruction) {
  statement.ExpectOperands(3);
  Type type = statement.TakeType();
  if (type.is_float()) return nullptr;
  using Combine = int64_t (*)(int64_t, int64_t);
  const std::pair<const char*, Combine> operations[] = {{"add", [](int64_t a, int64_t b) { return a + b; }},
                                                        {"and", [](int64_t a, int64_t b) { return a & b; }},
                                                        {"or", [](int64_t a, int64_t b) { return a | b; }},
                                                        {"xor", [](int64_t a, int64_t b) { return a ^ b; }},
                                                        {"min", [](int64_t a, int64_t b) { return std::min(a, b); }},
                                                        {"max", [](int64_t a, int64_t b) { return std::max(a, b); }}};
  Slot value = statement.slot(1);
  for (auto operation : operations) {
    if (!statement.Take(operation.first)) continue;
    return AmongMembers(statement, instruction, [=](Warp& warp, int lane, Mask members) {
      int64_t total = type.Extend(warp[value][lane]);
      ForLanes(members & ~(1u << lane),
               [&](int other) { total = operation.second(total, type.Extend(warp[value][other])); });
      return total;
    });
  }
  return nullptr;
}

// D = A B + C for a 16 x K matrix A and a K x 8 matrix B. A register holds two 16-bit elements or one TF32 element.
Action MultiplyMatrices(Statement& statement) {
  statement.ExpectOperands(4);
  const std::vector<std::string>& m = statement.modifiers;
  if (m.size() != 8 || m != std::vector<std::string>{"aligned", m[1], "row", "col", "f32", m[5], m[5], "f32"}) {
    return nullptr;
  }
  bool tf32 = m[5] == "tf32";
  Type type = tf32 ? Type{'f', 32} : ParseType(m[5]);
  int depth = m[1] == "m16n8k16" ? 16 : m[1] == "m16n8k8" ? 8 : 0, packed = tf32 ? 1 : 2;
  if (!depth || (tf32 ? depth != 8 : !type.is_half() || type.count != 1)) return nullptr;
  statement.modifiers.clear();
  std::vector<Slot> d = statement.operands[0].slots, a = statement.operands[1].slots;
  std::vector<Slot> b = statement.operands[2].slots, c = statement.operands[3].slots;
  if (d.size() != 4 || c.size() != 4 || int(b.size()) * 4 * packed != depth || a.size() != 2 * b.size()) return nullptr;

  return [=](Warp& warp, Mask mask) {
    if (mask != kAllLanes) throw Fault("divergent warp instruction: mma needs 32 lanes");
    double left[16][16], right[16][8], sums[16][8];
    for (int lane = 0; lane < 32; ++lane) {
      int group = lane / 4, member = lane % 4;
      for (int half = 0; half < packed; ++half) {
        auto read = [&](Slot slot) { return ToDouble(warp[slot][lane] >> 16 * half & (tf32 ? ~0x1fff : ~0), type); };
        for (size_t i = 0; i < a.size(); ++i)
          left[group + i % 2 * 8][(member + i / 2 * 4) * packed + half] = read(a[i]);
        for (size_t i = 0; i < b.size(); ++i) right[(member + i * 4) * packed + half][group] = read(b[i]);
      }
      for (int i = 0; i < 4; ++i) sums[group + i / 2 * 8][member * 2 + i % 2] = ToDouble(warp[c[i]][lane], {'f', 32});
    }
    for (int row = 0; row < 16; ++row) {
      for (int k = 0; k < depth; ++k) {
        for (int column = 0; column < 8; ++column) sums[row][column] += left[row][k] * right[k][column];
      }
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i)
        warp[d[i]][lane] = FromDouble(sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2], {'f', 32});
    }
    warp.counters().mma_products += 16 * 8 * depth;
  };
}

Action WarpBarrier(Statement& statement, Instruction& instruction) {
  Slot members = instruction.members = statement.slot(0);
  return [=](Warp& warp, Mask mask) {
    uint32_t time = ++warp.block->time;
    ForLanes(mask, [&](int lane) {
      ForLanes(warp[members][lane], [&](int other) { warp.threads[lane].met[other] = time; });
    });
  };
}

Action BlockBarrier(Statement& statement, Instruction& instruction) {
  instruction.flow = Flow::kBarrier;
  statement.Take("cta");
  statement.Take("aligned");
  if (statement.Take("sync")) {
    statement.ExpectOperands(1);
    return [](Warp&, Mask) {};
  }
  if (!statement.Take("red")) return nullptr;
  statement.ExpectOperands(3);
  statement.TakeType();
  std::string operation = statement.TakeOne({"popc", "and", "or"});
  Slot result = statement.slot(0), vote = statement.slot(2);
  instruction.resume = [=](Warp& warp, Mask) {
    int count = warp.block->in_favour;
    warp.registers[result].fill(operation == "popc" ? count
                                : operation == "or" ? count > 0
                                                    : count == warp.block->arrived);
  };
  return [=](Warp& warp, Mask mask) {
    warp.block->arrived += __builtin_popcount(mask);
    ForLanes(mask, [&](int lane) { warp.block->in_favour += warp[vote][lane] & 1; });
  };
}

}  // namespace

bool DecodeCollective(Statement& statement, Instruction& instruction) {
  const std::string& name = statement.name;
  if (name == "activemask") {
    statement.TakeType();
    instruction.run = [result = statement.slot(0)](Warp& warp, Mask mask) {
      ForLanes(mask, [&](int lane) { warp[result][lane] = mask; });
    };
    return true;
  }
  bool is_barrier = name == "bar" || name == "barrier";
  if (is_barrier && !statement.Take("warp")) {
    instruction.run = BlockBarrier(statement, instruction);
  } else if (statement.Take("sync")) {
    instruction.flow = Flow::kCollective;
    if (is_barrier) instruction.run = WarpBarrier(statement, instruction);
    if (name == "shfl") instruction.run = Shuffle(statement, instruction);
    if (name == "vote") instruction.run = Vote(statement, instruction);
    if (name == "match") instruction.run = Match(statement, instruction);
    if (name == "redux") instruction.run = Reduce(statement, instruction);
    if (name == "mma") instruction.run = MultiplyMatrices(statement);
  } else {
    return false;
  }
  if (!instruction.run) throw Fault("unknown instruction");
  return true;
}
