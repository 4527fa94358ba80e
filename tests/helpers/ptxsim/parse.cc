// Reads a PTX module with one entry. Calls are inlined, and parameters live in registers.

#include <algorithm>
#include <map>
#include <sstream>
#include <unordered_map>

#include "program.h"

Type ParseType(const std::string& name) {
  static const std::unordered_map<std::string, Type> types = [] {
    std::unordered_map<std::string, Type> all = {{"pred", {'p', 1}}, {"f16", {'h', 16}},  {"f16x2", {'h', 16, 2}},
                                                 {"f32", {'f', 32}}, {"bf16", {'B', 16}}, {"bf16x2", {'B', 16, 2}},
                                                 {"f64", {'f', 64}}};
    for (char kind : {'b', 'u', 's'}) {
      for (int bits : {8, 16, 32, 64}) all[kind + std::to_string(bits)] = {kind, bits};
    }
    return all;
  }();
  auto found = types.find(name);
  return found == types.end() ? Type{} : found->second;
}

bool Statement::Take(const std::string& modifier) {
  auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
  if (found == modifiers.end()) return false;
  modifiers.erase(found);
  return true;
}

std::string Statement::TakeOne(std::initializer_list<const char*> choices) {
  for (const char* choice : choices) {
    if (Take(choice)) return choice;
  }
  return "";
}

Type Statement::TakeType() {
  for (std::string modifier : modifiers) {
    if (ParseType(modifier).kind && Take(modifier)) return ParseType(modifier);
  }
  throw Fault("unknown instruction: it names no known type");
}

void Statement::ExpectOperands(size_t count) const {
  if (operands.size() != count) throw Fault("unknown instruction: expected " + std::to_string(count) + " operands");
}

namespace {

struct Token {
  std::string text;
  int line;
};

std::vector<Token> Tokenise(const std::vector<std::string>& lines) {
  auto in_word = [](char c) { return isalnum(c) || c == '_' || c == '$' || c == '%' || c == '.'; };
  std::vector<Token> tokens;
  for (size_t number = 0; number < lines.size(); ++number) {
    std::string line = lines[number].substr(0, lines[number].find("//"));
    for (size_t start = 0, end; start < line.size(); start = end) {
      end = start + 1;
      if (isspace(line[start])) continue;
      while (in_word(line[start]) && end < line.size() && (in_word(line[end]) || !line.compare(end, 2, "::"))) {
        end += line[end] == ':' ? 2 : 1;
      }
      std::string text = line.substr(start, end - start);
      if (text == ".loc" || text == ".file" || text == ".version" || text == ".target" || text == ".address_size")
        break;
      tokens.push_back({text, static_cast<int>(number)});
    }
  }
  return tokens;
}

size_t RoundUp(size_t value, size_t multiple) { return (value + multiple - 1) / multiple * multiple; }

class Parser {
 public:
  explicit Parser(const std::string& ptx) {
    std::istringstream stream(ptx);
    for (std::string line; std::getline(stream, line);) program_.lines.push_back(line);
    tokens_ = Tokenise(program_.lines);
  }

  Program Run() {
    try {
      Module();
    } catch (const std::exception& error) {
      throw Fault(error.what() + (", at PTX line " + std::to_string(line_ + 1) + ": " + program_.lines.at(line_)));
    }
    return std::move(program_);
  }

 private:
  struct Symbol {
    Slot slot = -1;  // A register gets one at its first use.
    bool is_predicate = false;
  };
  struct Scope {
    std::unordered_map<std::string, Symbol> symbols;
    std::map<std::string, int> labels;
    std::vector<std::pair<int, std::string>> branches;
  };
  struct Variable {
    std::string name;
    Type type;
    size_t size, alignment = 1;
  };
  struct Function {
    std::vector<Variable> parameters;  // Results first.
    size_t body = 0;
  };

  const std::string& Peek() {
    if (at_ >= tokens_.size()) throw Fault("the PTX ends too soon");
    return tokens_[at_].text;
  }
  const std::string& Next() {
    Peek();
    line_ = tokens_[at_].line;
    return tokens_[at_++].text;
  }
  bool Accept(const char* text) { return Peek() == text && !Next().empty(); }
  void Expect(const char* text) {
    if (Next() != text) throw Fault(std::string("expected ") + text);
  }
  void SkipBraces() {
    Expect("{");
    for (int depth = 1; depth; Next()) depth += (Peek() == "{") - (Peek() == "}");
  }

  Bits Number(Type type = {}) {
    bool negative = Accept("-");
    std::string text = Next();
    if (!isdigit(text[0])) throw Fault("expected a number");
    if (text.size() > 2 && strchr("fF", text[1])) return std::stoull(text.substr(2), nullptr, 16);
    bool exact = text.size() > 2 && strchr("dD", text[1]);
    if (exact || text.find('.') != text.npos) {
      double value = exact ? ToDouble(std::stoull(text.substr(2), nullptr, 16), {'f', 64}) : std::stod(text);
      return FromDouble(negative ? -value : value, {'f', type.bits == 32 ? 32 : 64});
    }
    Bits value = std::stoull(text, nullptr, 0);
    return negative ? -value : value;
  }

  // Declarations

  Slot NewSlots(size_t bytes = 8) { return std::exchange(program_.slot_count, program_.slot_count + (bytes + 7) / 8); }

  Slot Constant(Bits value) {
    auto [entry, is_new] = constants_.try_emplace(value);
    if (is_new) program_.constants.emplace_back(entry->second = NewSlots(), value);
    return entry->second;
  }

  void Define(const std::string& name, Slot slot) { scopes_.back().symbols[name] = {slot}; }

  Variable Declarator() {
    Variable variable;
    while (Peek()[0] == '.') {
      std::istringstream words(Next().substr(1));
      for (std::string word; std::getline(words, word, '.');) {
        if (word == "align") variable.alignment = Number();
        if (ParseType(word).kind) variable.type = ParseType(word);
        if (word == "v2" || word == "v4") throw Fault("vector variables are not supported");
      }
    }
    if (!variable.type.kind) throw Fault("a declaration has no known type");
    variable.name = Next();
    variable.size = variable.type.bytes();
    variable.alignment = std::max(variable.alignment, variable.size);
    if (Accept("[")) {
      variable.size *= Peek() == "]" ? 0 : Number();
      Expect("]");
    }
    return variable;
  }

  void Registers() {
    Variable variable = Declarator();
    Symbol symbol{-1, variable.type.kind == 'p'};
    for (std::string name = variable.name;; name = Next()) {
      if (Accept("<")) {
        for (Bits count = Number(); count--;) scopes_.back().symbols[name + std::to_string(count)] = symbol;
        Expect(">");
      } else {
        scopes_.back().symbols[name] = symbol;
      }
      if (!Accept(",")) break;
    }
  }

  void Table(const Variable& variable) {
    std::vector<uint8_t> bytes;
    if (Accept("=")) {
      bool is_list = Accept("{");
      do {
        Bits value = Number(variable.type);
        for (int byte = 0; byte < variable.type.bytes(); ++byte) bytes.push_back(value >> 8 * byte);
      } while (Accept(","));
      if (is_list) Expect("}");
    }
    bytes.resize(std::max(bytes.size(), variable.size));
    Define(variable.name, Constant((kFirstTableRange + program_.tables.size()) << kRangeBits));
    program_.tables.push_back(bytes);
  }

  void Declaration() {
    std::string space = Peek().substr(0, Peek().find('.', 1));
    if (space == ".pragma") {
      while (Peek() != ";") Next();
    } else if (space == ".reg") {
      Registers();
    } else {
      Variable variable = Declarator();
      auto place = [&](size_t& used) {
        used = RoundUp(used, variable.alignment) + variable.size;
        return used - variable.size;
      };
      if (space == ".param") {
        Define(variable.name, NewSlots(variable.size));
      } else if (space == ".local") {
        Define(variable.name, Constant(place(program_.local_bytes)));
      } else if (space == ".shared" && variable.size) {
        Define(variable.name, Constant(kFirstSharedAddress + place(program_.static_shared_bytes)));
      } else if (space == ".shared") {
        Define(variable.name, dynamic_shared_);
      } else if (space == ".global" || space == ".const") {
        Table(variable);
      } else {
        throw Fault("unknown directive " + space);
      }
    }
    Expect(";");
  }

  void ParameterList(Function& function) {
    if (!Accept("(")) return;
    while (!Accept(")")) {
      function.parameters.push_back(Declarator());
      Accept(",");
    }
  }

  void Module() {
    scopes_.emplace_back();
    for (const char* name : kSpecialRegisters) Define(name, NewSlots());
    dynamic_shared_ = NewSlots();
    while (at_ < tokens_.size()) {
      if (Accept(".visible") || Accept(".extern") || Accept(".weak") || Accept(".common")) continue;
      if (Accept(".section")) {
        Next();
        SkipBraces();
      } else if (Peek() == ".entry" || Peek() == ".func") {
        FunctionHeader();
      } else {
        Declaration();
      }
    }
    if (program_.name.empty()) throw Fault("the PTX has no entry");
    std::vector<Slot> arguments;
    for (const Variable& parameter : functions_[program_.name].parameters) {
      if (parameter.size > 8) throw Fault("aggregate kernel parameters are not supported");
      arguments.push_back(NewSlots());
      program_.parameters.emplace_back(arguments.back(), parameter.size);
    }
    Inline(program_.name, arguments);
    Emit().flow = Flow::kExit;
    program_.dynamic_shared_offset = RoundUp(program_.static_shared_bytes, 128);
    program_.constants.emplace_back(dynamic_shared_, kFirstSharedAddress + program_.dynamic_shared_offset);
  }

  void FunctionHeader() {
    bool is_entry = Next() == ".entry";
    if (is_entry && !program_.name.empty()) throw Fault("a module must have one entry");
    Function function;
    ParameterList(function);
    std::string name = Next();
    ParameterList(function);
    if (is_entry) program_.name = name;
    while (Peek() != "{" && Peek() != ";") {
      if (Accept(".maxntid") || Accept(".reqntid")) {
        program_.max_threads = Number();
        while (Accept(",")) program_.max_threads *= Number();
      } else {
        Next();
      }
    }
    if (Accept(";")) return;
    function.body = at_;
    functions_[name] = function;
    SkipBraces();
  }

  // Bodies

  void Inline(const std::string& name, const std::vector<Slot>& arguments) {
    if (!functions_.count(name)) throw Fault("call of " + name + ", which is not defined");
    if (scopes_.size() > 100) throw Fault("recursion is not supported");
    const Function& function = functions_[name];
    scopes_.emplace_back();
    for (size_t i = 0; i < function.parameters.size(); ++i) Define(function.parameters[i].name, arguments.at(i));
    size_t resume = std::exchange(at_, function.body);
    Braces();
    scopes_.back().labels["<return>"] = program_.instructions.size();
    CloseScope();
    at_ = resume;
  }

  void Braces() {
    Expect("{");
    scopes_.emplace_back();
    while (!Accept("}")) {
      if (Accept(";")) continue;
      if (Peek() == "{") {
        Braces();
      } else if (Peek()[0] == '.') {
        Declaration();
      } else if (tokens_.at(at_ + 1).text == ":") {
        scopes_.back().labels[Next()] = program_.instructions.size();
        Next();
      } else {
        OneInstruction();
      }
    }
    CloseScope();
  }

  void CloseScope() {
    Scope scope = std::move(scopes_.back());
    scopes_.pop_back();
    for (auto& [index, label] : scope.branches) {
      if (scope.labels.count(label)) {
        program_.instructions[index].target = scope.labels[label];
      } else if (scopes_.size() > 1) {
        scopes_.back().branches.emplace_back(index, label);
      } else {
        throw Fault("unknown label " + label);
      }
    }
  }

  Instruction& Emit(Instruction instruction = {}) {
    instruction.line = line_;
    return program_.instructions.emplace_back(std::move(instruction));
  }

  Symbol Lookup(const std::string& name) {
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      auto found = scope->symbols.find(name);
      if (found == scope->symbols.end()) continue;
      if (found->second.slot < 0) found->second.slot = NewSlots();
      return found->second;
    }
    throw Fault("unknown name " + name);
  }

  Symbol Scalar(Type type) {
    if (Peek() == "-" || isdigit(Peek()[0])) return {Constant(Number(type))};
    if (!Accept("!")) return Lookup(Next());
    Slot negation = NewSlots();
    Decode({"not", {"pred"}, {{{negation}}, {{Lookup(Next()).slot}}}}, {});
    return {negation, true};
  }

  Operand OneOperand(Type type) {
    Operand operand;
    bool is_address = Accept("["), is_vector = Accept("{");
    do {
      Symbol symbol = Scalar(type);
      operand.slots.push_back(symbol.slot);
      operand.is_predicate = symbol.is_predicate;
    } while (Accept(is_vector ? "," : "|"));
    if (is_vector) Expect("}");
    if ((operand.is_address = is_address)) {
      if (Accept("+") || Peek() == "-") operand.offset = Number();
      Expect("]");
    }
    return operand;
  }

  void Call() {
    std::string name;
    std::vector<Slot> arguments;
    for (bool in_list = false; Peek() != ";";) {
      const std::string& token = Next();
      if (token == "(" || token == ")") {
        in_list = token == "(";
      } else if (token != "," && in_list) {
        arguments.push_back(Lookup(token).slot);
      } else if (token != ",") {
        name = token;
      }
    }
    Inline(name, arguments);
  }

  void OneInstruction() {
    Instruction instruction;
    if (Accept("@")) {
      instruction.guard_negated = Accept("!");
      instruction.guard = Lookup(Next()).slot;
    }
    Statement statement;
    std::istringstream words(Next());
    std::getline(words, statement.name, '.');
    for (std::string word; std::getline(words, word, '.');) statement.modifiers.push_back(word);

    if (statement.name == "call" && instruction.guard < 0) {
      Call();
    } else if (statement.name == "bra" || statement.name == "ret") {
      scopes_.back().branches.emplace_back(program_.instructions.size(), statement.name == "ret" ? "<return>" : Next());
      Emit(instruction).flow = Flow::kBranch;
    } else if (statement.name == "exit") {
      Emit(instruction).flow = Flow::kExit;
    } else {
      Type literal_type = statement.modifiers.empty() ? Type{} : ParseType(statement.modifiers.back());
      while (Peek() != ";") {
        statement.operands.push_back(OneOperand(literal_type));
        if (Peek() != ";") Expect(",");
      }
      Decode(std::move(statement), std::move(instruction));
    }
    Expect(";");
  }

  void Decode(Statement statement, Instruction instruction) {
    if (DecodeWarpgroup(statement, instruction)) {
      program_.has_warpgroups = true;
    } else if (!DecodeMemory(statement, instruction) && !DecodeCollective(statement, instruction) &&
               !DecodeArithmetic(statement, instruction)) {
      throw Fault("unknown instruction");
    } else if (statement.operands.size() > 1 && !statement.operands[0].is_address) {
      instruction.results = statement.operands[0].slots;
    }
    if (!statement.modifiers.empty()) throw Fault("unknown instruction: modifier ." + statement.modifiers[0]);
    Emit(std::move(instruction));
  }

  Program program_;
  std::vector<Token> tokens_;
  size_t at_ = 0;
  int line_ = 0;
  std::vector<Scope> scopes_;
  std::map<std::string, Function> functions_;
  std::unordered_map<Bits, Slot> constants_;
  Slot dynamic_shared_ = -1;
};

}  // namespace

Program Parse(const std::string& ptx) { return Parser(ptx).Run(); }
