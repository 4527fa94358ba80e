// `wgmma`. Each warp computes its 16 of the 64 rows when the instruction starts, and gets them only at the wait.
// Until then its accumulators hold NaNs, and nothing may write to them or to the factors.

#include <algorithm>
#include <cstdio>

#include "machine.h"

namespace {

constexpr int kChunk = 16;  // Bytes, the unit of descriptors and of swizzles.

// Calls visit(row or column, term, element) for a factor in shared memory, as the PTX manual lays those out.
template <typename Visit>
void ReadFactor(Warp& warp, Bits descriptor, bool transposed, int size, int first, int count, Product& product,
                Visit visit) {
  auto field = [&](int bit) { return (descriptor >> bit & 0x3fff) * kChunk; };
  Bits start = field(0), leading = field(16), stride = field(32), mode = descriptor >> 62;
  if (!mode || descriptor >> 49 & 7) throw Fault("unknown instruction: a descriptor has no swizzle, or a base offset");
  int width = 256 >> mode, each = kChunk / size, depth = 32 / size;
  for (int outer = first; outer < first + count; outer += transposed ? each : 1) {
    for (int term = 0; term < depth; term += transposed ? 1 : each) {
      Bits address = transposed ? outer * size / width * leading + outer * size % width + term / 8 * stride +
                                      term % 8 * width
                                : outer / 8 * stride + outer % 8 * width + term * size;
      address += start;
      address ^= (address >> 7 & (width / kChunk - 1)) * kChunk;
      const uint8_t* bytes = ReadForProduct(warp, address, product);
      for (int n = 0; n < each; ++n) {
        Bits element = 0;
        memcpy(&element, bytes + n * size, size);
        visit(outer - first + n * transposed, term + n * !transposed, element);
      }
    }
  }
}

void Claim(Warp& warp, Slot slot, bool is_read) {
  RegisterUse& use = warp.uses[slot];
  if (!warp.fences || (is_read && !use.products && use.written_after == warp.fences)) {
    throw Fault("wgmma uses a register that was written since the last wgmma.fence");
  }
  ++use.products;
}

Action Multiply(Statement& statement) {
  std::vector<std::string> m = std::exchange(statement.modifiers, {});
  int columns = 0, depth = 0;
  if (m.size() != 4 || sscanf(m[0].c_str(), "m64n%dk%d", &columns, &depth) != 2 || m[1] != "f32" || m[2] != m[3]) {
    return nullptr;
  }
  bool tf32 = m[2] == "tf32";
  Type type = tf32 ? Type{'f', 32} : ParseType(m[2]);
  std::vector<Slot> d = statement.operands.at(0).slots, a = statement.operands.at(1).slots;
  bool in_registers = a.size() == 4;
  if (!(tf32 || type.is_half()) || depth * type.bytes() != 32 || columns > 256 || int(d.size()) * 2 != columns) {
    return nullptr;
  }
  statement.ExpectOperands(tf32 ? 6 : 8 - in_registers);
  Slot b = statement.slot(2), adds = statement.slot(3), signs[] = {statement.slot(4), statement.slot(5)};
  Slot turn_a = tf32 || in_registers ? -1 : statement.slot(6);
  Slot turn_b = tf32 ? -1 : statement.slot(7 - in_registers);

  return [=](Warp& warp, Mask) {
    auto uniform = [&](Slot slot) -> Bits {
      if (slot < 0) return 0;
      if (std::count(warp[slot], warp[slot] + 32, warp[slot][0]) != 32) throw Fault("divergent wgmma operand");
      warp.product_trace = warp.product_trace * 31 + warp[slot][0];
      return warp[slot][0];
    };
    auto value = [&](Bits bits) { return ToDouble(tf32 ? bits & ~Bits{0x1fff} : bits, type); };
    if (uniform(signs[0]) != 1 || uniform(signs[1]) != 1) throw Fault("unknown instruction: a negated factor");
    Product product{warp.committed_products, d, in_registers ? a : std::vector<Slot>{}};
    double left[16][16], right[16][256], sums[16][256];
    int size = type.bytes(), packed = 4 / size;
    if (!in_registers) {
      ReadFactor(warp, uniform(a[0]), uniform(turn_a), size, warp.index % 4 * 16, 16, product,
                 [&](int row, int term, Bits bits) { left[row][term] = value(bits); });
    }
    ReadFactor(warp, uniform(b), uniform(turn_b), size, 0, columns, product,
               [&](int column, int term, Bits bits) { right[term][column] = value(bits); });
    for (size_t i = 0; i < product.factors.size(); ++i) {
      Claim(warp, a[i], true);
      for (int lane = 0; lane < 32; ++lane) {
        for (int half = 0; half < packed; ++half) {
          left[lane / 4 + i % 2 * 8][(lane % 4 + i / 2 * 4) * packed + half] = value(warp[a[i]][lane] >> 16 * half);
        }
      }
    }

    auto sum = [&](size_t i, int lane) -> double& {
      return sums[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2];
    };
    for (size_t i = 0; i < d.size(); ++i) {
      RegisterUse& use = warp.uses[d[i]];
      if (!use.products) use.result = warp.registers[d[i]];
      Claim(warp, d[i], warp[adds][0] & 1);
      warp.registers[d[i]].fill(kUnsetRegister);
      for (int lane = 0; lane < 32; ++lane) {
        sum(i, lane) = warp[adds][lane] & 1 ? ToDouble(use.result[lane], {'f', 32}) : 0;
      }
    }
    for (int row = 0; row < 16; ++row) {
      for (int k = 0; k < depth; ++k) {
        for (int column = 0; column < columns; ++column) sums[row][column] += left[row][k] * right[k][column];
      }
    }
    for (size_t i = 0; i < d.size(); ++i) {
      for (int lane = 0; lane < 32; ++lane) warp.uses[d[i]].result[lane] = FromDouble(sum(i, lane), {'f', 32});
    }
    warp.products.push_back(std::move(product));
    warp.counters().mma_products += 16 * columns * depth;
    warp.counters().wgmma_products += 16 * columns * depth;
  };
}

void Finish(Warp& warp, uint32_t groups_left) {
  auto product = warp.products.begin();
  for (; product != warp.products.end() && product->group + groups_left < warp.committed_products; ++product) {
    for (Slot slot : product->factors) --warp.uses[slot].products;
    for (Slot slot : product->sums) {
      if (!--warp.uses[slot].products) warp.registers[slot] = warp.uses[slot].result;
    }
    for (uint32_t chunk : product->chunks) {
      ChunkHistory& history = warp.block->chunks[chunk];
      --history.products;
      history.read_time = warp.block->time;
    }
  }
  warp.products.erase(warp.products.begin(), product);
}

}  // namespace

bool DecodeWarpgroup(Statement& statement, Instruction& instruction) {
  if (statement.name != "wgmma") return false;
  if (!statement.Take("sync") || !statement.Take("aligned")) throw Fault("unknown instruction");
  instruction.flow = Flow::kCollective;
  if (statement.Take("fence")) {
    instruction.run = [](Warp& warp, Mask) { ++warp.fences; };
  } else if (statement.Take("commit_group")) {
    instruction.run = [](Warp& warp, Mask) { ++warp.committed_products; };
  } else if (statement.Take("wait_group")) {
    instruction.run = [left = statement.slot(0)](Warp& warp, Mask) { Finish(warp, warp[left][0]); };
  } else if (statement.Take("mma_async")) {
    instruction.run = Multiply(statement);
  }
  if (!instruction.run) throw Fault("unknown instruction");
  return true;
}
