// Instructions that work on the registers of one thread. The approximate ones are computed accurately.

#include <algorithm>
#include <cfenv>
#include <cmath>
#include <limits>

#include "machine.h"

namespace {

template <typename T>
T As(Bits bits) {
  T value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

Bits BitsOf(double value) { return __builtin_bit_cast(uint64_t, value); }
Bits BitsOf(float value) { return value != value ? 0x7fffffff : __builtin_bit_cast(uint32_t, value); }

}  // namespace

double ToDouble(Bits bits, Type type) {
  if (type.kind == 'B') return As<float>(bits << 16);
  if (type.kind == 'f') return type.bits == 32 ? As<float>(bits) : As<double>(bits);
  double magnitude =
      (bits & 0x7c00) == 0x7c00 ? (bits & 0x3ff ? NAN : INFINITY) : As<double>((bits & 0x7fff) << 42) * 0x1p1008;
  return bits & 0x8000 ? -magnitude : magnitude;
}

Bits FromDouble(double value, Type type) {
  if (type.kind == 'f') return type.bits == 32 ? BitsOf(float(value)) : BitsOf(value);
  if (std::isnan(value)) return 0x7fff;
  int fraction_bits = type.kind == 'h' ? 10 : 7, least_exponent = type.kind == 'h' ? -14 : -126;
  Bits sign = std::signbit(value) ? 0x8000 : 0, infinity = 0x7fff >> fraction_bits << fraction_bits;
  if (std::isinf(value)) return sign | infinity;
  int exponent = value == 0 ? least_exponent : std::max(std::ilogb(value), least_exponent);
  Bits significand = std::fabs(std::nearbyint(std::ldexp(value, fraction_bits - exponent)));
  Bits magnitude = (Bits(exponent - least_exponent) << fraction_bits) + significand;
  if (magnitude < infinity) return sign | magnitude;
  int mode = std::fegetround();
  return sign | (mode == FE_TONEAREST || mode == (sign ? FE_DOWNWARD : FE_UPWARD) ? infinity : infinity - 1);
}

namespace {

// The action d = function(a, b, c, e), for an instruction with `arity` sources.
template <typename Function>
Action Lanewise(const Statement& statement, size_t arity, Function function) {
  statement.ExpectOperands(arity + 1);
  std::array<Slot, 5> slots;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (i <= arity && statement.operands[i].slots.size() != 1) throw Fault("unknown instruction: vector operand");
    slots[i] = statement.slot(std::min(i, arity));
  }
  return [=](Warp& warp, Mask mask) {
    Bits *d = warp[slots[0]], *a = warp[slots[1]], *b = warp[slots[2]], *c = warp[slots[3]], *e = warp[slots[4]];
    Function local = function;  // Lets the compiler keep the captures in registers.
    ForLanes(mask, [&](int lane) { d[lane] = local(a[lane], b[lane], c[lane], e[lane]); });
  };
}

#define OF_BITS(expression) [=](Bits a, Bits b, Bits c, Bits e) -> Bits { return expression; }
#define OF_FLOATS(expression) [=](auto a, auto b, auto c) { return expression; }

// Floating point

int TakeRounding(Statement& statement, const std::string& suffix = "") {
  if (statement.Take("rz" + suffix)) return FE_TOWARDZERO;
  if (statement.Take("rm" + suffix)) return FE_DOWNWARD;
  if (statement.Take("rp" + suffix)) return FE_UPWARD;
  return statement.Take("rn" + suffix) ? FE_TONEAREST : -1;
}

Bits Flush(Bits bits, Type type) {
  Bits sign = Bits{1} << (type.bits - 1);
  Bits exponent = type.bits == 64    ? Bits{0x7ff} << 52
                  : type.bits == 32  ? 0x7f800000
                  : type.kind == 'h' ? 0x7c00
                                     : 0x7f80;
  return bits & exponent ? bits : bits & sign;
}

template <typename T>
T Saturate(T value) {
  return value > 0 ? std::min<T>(value, 1) : 0;
}

template <typename Function>
Action FloatAction(Statement& statement, Type type, size_t arity, Function function) {
  bool flush = statement.Take("ftz"), saturate = statement.Take("sat");
  if (type.kind == 'f' && type.bits == 32 && !flush && !saturate) {
    return Lanewise(statement, arity, OF_BITS(BitsOf(float(function(As<float>(a), As<float>(b), As<float>(c))))));
  }
  auto element = [=](Bits a, Bits b, Bits c) {
    auto read = [&](Bits bits) { return ToDouble(flush ? Flush(bits, type) : bits, type); };
    double x = read(a), y = read(b), z = read(c);
    double result = type.bits == 32 ? double(function(float(x), float(y), float(z))) : function(x, y, z);
    Bits bits = FromDouble(saturate ? Saturate(result) : result, type);
    return flush ? Flush(bits, type) : bits;
  };
  return Lanewise(statement, arity,
                  OF_BITS(element(a, b, c) | (type.count == 2 ? element(a >> 16, b >> 16, c >> 16) << 16 : 0)));
}

template <typename T>
T Extreme(T a, T b, bool greatest, bool keep_nan) {
  if (a != a || b != b) return keep_nan ? a + b : a != a ? b : a;
  return (a == b ? std::signbit(a) : a < b) == greatest ? b : a;
}

Action DecodeFloat(Statement& statement, Type type, Instruction& instruction) {
  const std::string& name = statement.name;
  int rounding = TakeRounding(statement);
  if (rounding != FE_TONEAREST) instruction.rounding = rounding;
  auto action = [&](size_t arity, auto function) { return FloatAction(statement, type, arity, function); };
  if (name == "add") return action(2, OF_FLOATS(a + b));
  if (name == "sub") return action(2, OF_FLOATS(a - b));
  if (name == "mul") return action(2, OF_FLOATS(a * b));
  if (name == "fma" || name == "mad") return action(3, OF_FLOATS(std::fma(a, b, c)));
  if (name == "neg") return action(1, OF_FLOATS(-a));
  if (name == "abs") return action(1, OF_FLOATS(std::fabs(a)));
  if (name == "copysign") return action(2, OF_FLOATS(std::copysign(b, a)));
  if (name == "min" || name == "max") {
    bool greatest = name == "max", keep_nan = statement.Take("NaN");
    return action(2, OF_FLOATS(Extreme(a, b, greatest, keep_nan)));
  }
  if (name == "testp") {
    std::string test = statement.TakeOne({"finite", "infinite", "number", "notanumber"});
    bool finite = test == "finite" || test == "number", infinite = test == "infinite" || test == "number";
    auto holds = [=](double x) { return std::isfinite(x) ? finite : std::isinf(x) ? infinite : !finite && !infinite; };
    return Lanewise(statement, 1, OF_BITS(holds(ToDouble(a, type))));
  }
  bool approximate = statement.TakeOne({"approx", "full"}) == "approx";
  if (name == "div") return action(2, OF_FLOATS(approximate && std::fabs(b) > 0x1p126 ? a * (0 / b) : a / b));
  if (name == "rcp") return action(1, OF_FLOATS(1 / a));
  if (name == "sqrt") return action(1, OF_FLOATS(std::sqrt(a)));
  const std::pair<const char*, double (*)(double)> functions[] = {
      {"ex2", exp2}, {"lg2", log2},  {"sin", sin},
      {"cos", cos},  {"tanh", tanh}, {"rsqrt", [](double x) { return 1 / std::sqrt(x); }}};
  for (auto entry : functions) {
    if (name == entry.first) return action(1, OF_FLOATS(entry.second(a)));
  }
  return nullptr;
}

// Integers

Bits HighHalf(Bits a, Bits b, Type type) {
  auto wide = [&](Bits x) -> unsigned __int128 { return type.sign() ? __int128(int64_t(x)) : x; };
  return wide(type.Extend(a)) * wide(type.Extend(b)) >> type.bits;
}

// Division by zero does not trap on a GPU.
Bits Divide(Bits a, Bits b, Type type, bool remainder) {
  a = type.Extend(a), b = type.Extend(b);
  if (b == 0) return ~Bits{0};
  if (!type.sign()) return remainder ? a % b : a / b;
  if (int64_t(b) == -1) return remainder ? 0 : -a;
  return remainder ? int64_t(a) % int64_t(b) : int64_t(a) / int64_t(b);
}

Bits ShiftLeft(Bits value, uint32_t count) { return count < 64 ? value << count : 0; }

Bits ShiftRight(Bits value, uint32_t count, Type type) {
  if (type.sign()) return int64_t(type.Extend(value)) >> std::min(count, 63u);
  return count < 64 ? type.Extend(value) >> count : 0;
}

Bits ExtractField(Bits value, uint8_t position, uint8_t length, Type type) {
  if (length == 0) return 0;
  return Type{type.kind, std::min<int>(length, 64)}.Extend(ShiftRight(value, position, type));
}

Bits InsertField(Bits field, Bits into, uint8_t position, uint8_t length) {
  Bits mask = ShiftLeft(ShiftLeft(1, length) - 1, position);
  return (into & ~mask) | (ShiftLeft(field, position) & mask);
}

Bits Join(Bits low, Bits high) { return uint32_t(low) | high << 32; }

Bits Permute(Bits bytes, Bits selectors) {
  Bits result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    int8_t byte = bytes >> 8 * (selectors & 7);
    result |= Bits(uint8_t(selectors & 8 ? byte >> 7 : byte)) << 8 * i;
  }
  return result;
}

Bits LookUpBits(Bits a, Bits b, Bits c, Bits table) {
  Bits result = 0;
  for (int row = 0; row < 8; ++row) {
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

Bits Reverse(Bits value, int bits) {
  Bits result = 0;
  for (int bit = 0; bit < bits; ++bit) result = result << 1 | (value >> bit & 1);
  return result;
}

int BitLength(Bits value) { return value ? 64 - __builtin_clzll(value) : 0; }

// An unsigned number that orders as the value does.
Bits Rank(Bits value, Type type) { return (value & type.mask()) ^ type.sign(); }

Action DecodeInteger(Statement& statement, Type type) {
  const std::string& name = statement.name;
  auto action = [&](size_t arity, auto function) { return Lanewise(statement, arity, function); };
  if (name == "add") return action(2, OF_BITS(a + b));
  if (name == "sub") return action(2, OF_BITS(a - b));
  if (name == "neg") return action(1, OF_BITS(-a));
  if (name == "abs") return action(1, OF_BITS(a & type.sign() ? -a : a));
  if (name == "and") return action(2, OF_BITS(a & b));
  if (name == "or") return action(2, OF_BITS(a | b));
  if (name == "xor") return action(2, OF_BITS(a ^ b));
  if (name == "not") return action(1, OF_BITS(~a));
  if (name == "cnot") return action(1, OF_BITS(!(a & type.mask())));
  if (name == "shl") return action(2, OF_BITS(ShiftLeft(a, b)));
  if (name == "shr") return action(2, OF_BITS(ShiftRight(a, b, type)));
  if (name == "min") return action(2, OF_BITS(Rank(a, type) < Rank(b, type) ? a : b));
  if (name == "max") return action(2, OF_BITS(Rank(a, type) > Rank(b, type) ? a : b));
  if (name == "div") return action(2, OF_BITS(Divide(a, b, type, false)));
  if (name == "rem") return action(2, OF_BITS(Divide(a, b, type, true)));
  if (name == "popc") return action(1, OF_BITS(__builtin_popcountll(a & type.mask())));
  if (name == "clz") return action(1, OF_BITS(type.bits - BitLength(a & type.mask())));
  if (name == "brev") return action(1, OF_BITS(Reverse(a, type.bits)));
  if (name == "bfe") return action(3, OF_BITS(ExtractField(a, b, c, type)));
  if (name == "bfi") return action(4, OF_BITS(InsertField(a, b, c, e)));
  if (name == "sad") return action(3, OF_BITS(c + (Rank(a, type) < Rank(b, type) ? b - a : a - b)));
  if (name == "prmt") return action(3, OF_BITS(Permute(Join(a, b), c)));
  if (name == "lop3") return action(4, OF_BITS(LookUpBits(a, b, c, e)));
  if (name == "dp2a" || name == "dp4a") {
    Type parts{type.kind, name == "dp2a" ? 16 : 8}, bytes{statement.TakeType().kind, 8};
    int skipped = name == "dp2a" && statement.TakeOne({"lo", "hi"}) == "hi" ? 16 : 0;
    auto dot = [=](Bits a, Bits b, Bits sum) {
      for (int i = 0; i < 32 / parts.bits; ++i)
        sum += parts.Extend(a >> i * parts.bits) * bytes.Extend(b >> (skipped + 8 * i));
      return sum;
    };
    return action(3, OF_BITS(dot(a, b, c)));
  }
  if (name == "bfind") {
    bool as_shift = statement.Take("shiftamt");
    auto find = [=](int length) { return length == 0 ? -1 : as_shift ? type.bits - length : length - 1; };
    return action(1, OF_BITS(find(BitLength((a & type.sign() ? ~a : a) & type.mask()))));
  }
  if (name == "shf") {
    bool left = statement.TakeOne({"l", "r"}) == "l", clamp = statement.TakeOne({"clamp", "wrap"}) == "clamp";
    auto count = [=](uint32_t c) { return clamp ? std::min(c, 32u) : c & 31; };
    return action(3, OF_BITS(left ? Join(a, b) << count(c) >> 32 : Join(a, b) >> count(c)));
  }
  if (name == "mul" || name == "mad") {
    size_t arity = name == "mad" ? 3 : 2;
    Bits addend = name == "mad" ? ~Bits{0} : 0;
    if (statement.Take("lo")) return action(arity, OF_BITS(a * b + (c & addend)));
    if (statement.Take("wide")) return action(arity, OF_BITS(type.Extend(a) * type.Extend(b) + (c & addend)));
    if (statement.Take("hi")) return action(arity, OF_BITS(HighHalf(a, b, type) + (c & addend)));
  }
  return nullptr;
}

// Moves, comparisons and conversions

Action DecodeMove(Statement& statement, Type type) {
  statement.ExpectOperands(2);
  std::vector<Slot> to = statement.operands[0].slots, from = statement.operands[1].slots;
  if (to.size() == 1 && from.size() == 1) return Lanewise(statement, 1, OF_BITS(a));
  Type source{'b', int(type.bits / from.size())}, target{'b', int(type.bits / to.size())};
  return [=](Warp& warp, Mask mask) {
    ForLanes(mask, [&](int lane) {
      Bits whole = 0;
      for (size_t i = 0; i < from.size(); ++i) whole |= source.Extend(warp[from[i]][lane]) << i * source.bits;
      for (size_t i = 0; i < to.size(); ++i) warp[to[i]][lane] = whole >> i * target.bits;
    });
  };
}

Action DecodeComparison(Statement& statement) {
  enum { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };
  const char* const relations[] = {"",    "lt",  "eq",  "le",  "gt",  "ne",  "ge", "num",
                                   "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"};
  const char* const unsigned_relations[] = {"", "lo", "", "ls", "hi", "", "hs"};
  int accepted = 0;  // The tables are indexed by the set of outcomes that a relation accepts.
  for (int set = 1; set < 15 && !accepted; ++set) {
    if (statement.Take(relations[set]) || (set < 7 && statement.Take(unsigned_relations[set]))) accepted = set;
  }
  Bits truth = 1;
  if (statement.name == "set") {
    Type result = statement.TakeType();
    truth = result.is_float() ? FromDouble(1, result) : ~Bits{0};
  }
  Type type = statement.TakeType();
  if (!accepted || type.count != 1) return nullptr;
  std::string logic = statement.TakeOne({"and", "or", "xor"});
  int table = logic == "and" ? 0b1000 : logic == "or" ? 0b1110 : logic == "xor" ? 0b0110 : 0b1100;
  auto result = [=](auto x, auto y, Bits other) {
    bool holds = accepted & (x < y ? kLess : x == y ? kEqual : x > y ? kGreater : kUnordered);
    return table >> (2 * holds + (other & 1)) & 1 ? truth : 0;
  };
  size_t arity = logic.empty() ? 2 : 3;
  if (!type.is_float()) return Lanewise(statement, arity, OF_BITS(result(Rank(a, type), Rank(b, type), c)));
  bool flush = statement.Take("ftz");
  auto read = [=](Bits bits) { return ToDouble(flush ? Flush(bits, type) : bits, type); };
  return Lanewise(statement, arity, OF_BITS(result(read(a), read(b), c)));
}

Bits ClampToInteger(long double value, Type type) {
  long double least = -static_cast<long double>(type.sign()), greatest = type.mask() - type.sign();
  value = std::clamp(value, least, greatest);
  return value < 0 ? Bits(int64_t(value)) : Bits(value);
}

Action DecodeConversion(Statement& statement, Instruction& instruction) {
  if (statement.Take("tf32")) {
    if (!statement.Take("rna") || !statement.Take("f32")) return nullptr;
    return Lanewise(statement, 1, OF_BITS(std::isfinite(As<float>(a)) ? (a + 0x1000) & ~Bits{0x1fff} : a));
  }
  Type to = statement.TakeType(), from = statement.TakeType();
  int to_integer = TakeRounding(statement, "i"), rounding = to_integer >= 0 ? to_integer : TakeRounding(statement);
  if (rounding != FE_TONEAREST) instruction.rounding = rounding;
  bool flush = statement.Take("ftz"), saturate = statement.Take("sat");

  if (!from.is_float()) {
    auto exact = [=](Bits a) -> long double {
      if (from.sign()) return int64_t(from.Extend(a));
      return from.Extend(a);
    };
    if (to.is_float()) {
      return Lanewise(statement, 1, OF_BITS(to.bits == 32 ? BitsOf(float(exact(a))) : FromDouble(exact(a), to)));
    }
    if (saturate) return Lanewise(statement, 1, OF_BITS(ClampToInteger(exact(a), to)));
    return Lanewise(statement, 1, OF_BITS(to.Extend(from.Extend(a))));
  }
  auto element = [=](Bits bits) -> Bits {
    double value = ToDouble(flush && from.bits == 32 ? Flush(bits, from) : bits, from);
    if (to_integer >= 0) value = std::nearbyint(value);
    if (!to.is_float() && std::isnan(value)) {
      return from.bits == 64 || to.bits == 64 ? to.Extend(Bits{1} << (to.bits - 1)) : 0;
    }
    if (!to.is_float()) return ClampToInteger(value, to);
    bits = FromDouble(saturate ? Saturate(value) : value, to);
    return flush && to.bits == 32 ? Flush(bits, to) : bits;
  };
  if (to.count == 2) return Lanewise(statement, 2, OF_BITS(element(a) << 16 | element(b)));
  return Lanewise(statement, 1, OF_BITS(element(a)));
}

Action Decode(Statement& statement, Instruction& instruction) {
  if (statement.name == "trap") return [](Warp&, Mask) { throw Fault("trap"); };
  if (statement.name == "cvt") return DecodeConversion(statement, instruction);
  if (statement.name == "setp" || statement.name == "set") return DecodeComparison(statement);
  Type type = statement.TakeType();
  if (statement.name == "mov") return DecodeMove(statement, type);
  if (statement.name == "selp") return Lanewise(statement, 3, OF_BITS(c & 1 ? a : b));
  if (type.is_float()) return DecodeFloat(statement, type, instruction);
  return DecodeInteger(statement, type);
}

// add, sub and mad with the carry flag, which libdevice uses for wide products.
Action DecodeWithCarry(Statement& statement) {
  bool reads = statement.name.size() == 4, writes = statement.Take("cc");
  std::string name = statement.name.substr(0, 3);
  bool subtract = name == "sub", multiply = name == "mad", high = statement.TakeOne({"hi", "lo"}) == "hi";
  Type type = statement.TakeType();
  statement.ExpectOperands(multiply ? 4 : 3);
  Slot d = statement.slot(0), a = statement.slot(1), b = statement.slot(2), last = statement.slot(multiply ? 3 : 2);
  return [=](Warp& warp, Mask mask) {
    ForLanes(mask, [&](int lane) {
      Bits first = warp[a][lane];
      if (multiply) first = high ? HighHalf(first, warp[b][lane], type) : first * warp[b][lane];
      bool& carry = warp.threads[lane].carry;
      unsigned __int128 x = first & type.mask(), y = warp[last][lane] & type.mask();
      y += reads && carry;
      unsigned __int128 result = subtract ? x - y : x + y;
      warp[d][lane] = result;
      if (writes) carry = result >> type.bits & 1;
    });
  };
}

}  // namespace

bool DecodeArithmetic(Statement& statement, Instruction& instruction) {
  const std::string& name = statement.name;
  bool carries = name == "addc" || name == "subc" || name == "madc" ||
                 std::count(statement.modifiers.begin(), statement.modifiers.end(), "cc");
  instruction.run = carries ? DecodeWithCarry(statement) : Decode(statement, instruction);
  return bool(instruction.run);
}
