// Reads the PTX that NVRTC writes for a module with one kernel and no calls.
#include <algorithm>
#include <cctype>
#include <cstring>

#include "sim/fault.hpp"
#include "sim/program.hpp"

namespace sim {
namespace {

struct Token {
  std::string_view text;
  int line;
};

std::vector<Token> tokenize(std::string_view text) {
  const auto in_word = [](char c) { return std::isalnum(c) != 0 || std::strchr("_%$.", c) != nullptr; };
  std::vector<Token> tokens;
  int line = 1;
  for (std::size_t at = 0, end = 0; at < text.size(); at = end) {
    end = at + 1;
    if (text.compare(at, 2, "//") == 0) {
      end = text.find('\n', at);
    } else if (std::isspace(text[at]) != 0) {
      line += text[at] == '\n' ? 1 : 0;
    } else {
      while (in_word(text[at]) && end < text.size() && (in_word(text[end]) || text.compare(end, 2, "::") == 0)) {
        end += text[end] == ':' ? 2 : 1;
      }
      tokens.push_back({text.substr(at, end - at), line});
    }
  }
  return tokens;
}

u64 number(std::string_view text) {
  const bool float_bits = text.size() > 2 && text[0] == '0' && std::strchr("fFdD", text[1]) != nullptr;
  return std::stoull(std::string(float_bits ? text.substr(2) : text), nullptr, float_bits ? 16 : 0);
}

class Parser {
 public:
  explicit Parser(const std::string& text) : tokens_(tokenize(text)) {}

  Program parse() {
    while (!accept(".entry")) {
      require(peek() != ".func", "the module defines a function; calls are not simulated");
      if (accept(".shared")) {
        const Variable variable = parse_variable();
        require(variable.bytes == 0, "static shared memory is not simulated");
        symbols_[variable.name] = special("shared");
      } else if (accept(".global") || accept(".const")) {
        parse_table();
      } else {
        next();
      }
    }
    program_.name = next();
    while (!accept("{")) {
      if (accept(".param")) {
        require(program_.parameter_bytes == 0, "a kernel must take one parameter");
        const Variable variable = parse_variable();
        program_.parameter_bytes = variable.bytes;
        symbols_[variable.name] = special("parameter");
      } else if (next() == ".maxntid") {
        program_.max_threads = static_cast<int>(number(next()));
      }
    }
    parse_body();
    return std::move(program_);
  }

 private:
  struct Variable {
    std::string_view name;
    int bytes = 1;
  };

  /// A name's meaning in one pair of braces. Labels are known only once the whole body is read.
  struct Scope {
    int parent = -1;
    std::map<std::string_view, int> registers, labels;
  };

  struct Undecoded {
    std::string opcode;
    std::vector<Operand> operands;
    std::string_view label;
    int scope;
  };

  std::string_view peek(std::size_t ahead = 0) const {
    require(position_ + ahead < tokens_.size(), "the PTX ends early");
    return tokens_[position_ + ahead].text;
  }

  std::string_view next() {
    const std::string_view text = peek();
    ++position_;
    return text;
  }

  bool accept(std::string_view text) { return peek() == text && !next().empty(); }

  void skip_statement() {
    while (next() != ";") {
    }
  }

  template <class Key>
  int place_of(std::map<Key, int>& places, const Key& key) {
    const auto [entry, added] = places.try_emplace(key, program_.register_count);
    if (added) ++program_.register_count;
    return entry->second;
  }

  int special(const std::string& name) { return place_of(program_.specials, name); }
  int constant(u64 value) { return place_of(program_.constants, value); }

  Variable parse_variable() {
    Variable variable;
    while (peek().starts_with('.')) {
      if (accept(".align")) {
        next();
      } else if (const auto type = Type::named(next().substr(1))) {
        variable.bytes = type->bytes();
      }
    }
    variable.name = next();
    if (accept("[")) {
      variable.bytes *= peek() == "]" ? 0 : static_cast<int>(number(next()));
      next();
    }
    return variable;
  }

  void parse_table() {
    const Variable variable = parse_variable();
    if (accept("=") && accept("{")) {
      std::vector<u8>& table = program_.tables.emplace_back();
      do table.push_back(static_cast<u8>(number(next())));
      while (accept(","));
      table.resize(variable.bytes);
      symbols_[variable.name] = constant(reinterpret_cast<u64>(table.data()));
    }
    skip_statement();
  }

  void parse_body() {
    scopes_.emplace_back();
    while (scope_ >= 0) {
      if (accept("{")) {
        scopes_.push_back({.parent = scope_});
        scope_ = static_cast<int>(scopes_.size()) - 1;
      } else if (accept("}")) {
        scope_ = scopes_[scope_].parent;
      } else if (accept(".reg")) {
        for (std::string_view name = next(); name != ";"; name = next()) scopes_[scope_].registers[name] = -1;
      } else if (accept(".local")) {
        const Variable variable = parse_variable();
        symbols_[variable.name] = constant(program_.local_bytes);
        program_.local_bytes += (variable.bytes + 15) / 16 * 16;
        skip_statement();
      } else if (peek() == ".pragma") {
        skip_statement();
      } else if (peek(1) == ":") {
        scopes_[scope_].labels[next()] = static_cast<int>(undecoded_.size());
        next();
      } else {
        parse_instruction();
      }
    }
    for (std::size_t i = 0; i < undecoded_.size(); ++i) {
      Undecoded& entry = undecoded_[i];
      if (!entry.label.empty()) {
        while (!scopes_.at(entry.scope).labels.contains(entry.label)) entry.scope = scopes_[entry.scope].parent;
        entry.operands.push_back({.offset = scopes_[entry.scope].labels[entry.label]});
      }
      decode(program_.instructions[i], entry.opcode, std::move(entry.operands));
    }
  }

  void parse_instruction() {
    Instruction& instruction = program_.instructions.emplace_back();
    instruction.line = tokens_[position_].line;
    if (accept("@")) {
      instruction.guard_negated = accept("!");
      instruction.guard = register_named(next());
    }
    const char* start = peek().data();
    Undecoded entry{.opcode = std::string(next()), .scope = scope_};
    if (entry.opcode.starts_with("bra")) entry.label = next();
    while (peek() != ";") {
      entry.operands.push_back(parse_operand());
      accept(",");
    }
    instruction.text.assign(start, std::min(next().data(), start + 120));
    undecoded_.push_back(std::move(entry));
  }

  Operand parse_operand() {
    Operand operand{.negated = accept("!")};
    const bool address = accept("[");
    if (address || peek() != "{") parse_value(operand);
    if (accept("|")) parse_value(operand);
    if (address) {
      operand.offset = 0;
      if (accept("+")) operand.offset = static_cast<i64>(accept("-") ? -number(next()) : number(next()));
      accept(",");
    }
    if ((address || operand.registers.empty()) && accept("{")) {
      do parse_value(operand);
      while (accept(","));
      next();
    }
    if (address) next();
    return operand;
  }

  void parse_value(Operand& operand) {
    const bool negative = accept("-");
    const std::string_view text = next();
    if (std::isdigit(text[0]) == 0) return operand.registers.push_back(register_named(text));
    operand.offset = static_cast<i64>(negative ? -number(text) : number(text));
    operand.registers.push_back(constant(operand.offset));
  }

  int register_named(std::string_view name) {
    if (const auto symbol = symbols_.find(name); symbol != symbols_.end()) return symbol->second;
    // "%r<100>" declares %r0 to %r99. A register gets its place when it is first used.
    const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
    for (int scope = scope_; scope >= 0; scope = scopes_[scope].parent) {
      auto& registers = scopes_[scope].registers;
      if (!registers.contains(name) && !registers.contains(stem)) continue;
      int& place = registers.try_emplace(name, -1).first->second;
      return place = place < 0 ? program_.register_count++ : place;
    }
    return special(std::string(name));
  }

  std::vector<Token> tokens_;
  std::size_t position_ = 0;
  Program program_;
  std::map<std::string_view, int> symbols_;
  std::vector<Scope> scopes_;
  int scope_ = 0;
  std::vector<Undecoded> undecoded_;
};

}  // namespace

Program parse_ptx(const std::string& text) { return Parser(text).parse(); }

}  // namespace sim
