#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "sim/types.hpp"

namespace sim {

struct Warp;

/// Runs an instruction on the lanes of `mask`. Returns false if it has to wait, and is then called again.
using Action = std::function<bool(Warp&, Mask)>;

/// Constants, special registers and symbols are given registers too, so that every operand reads the same way.
struct Operand {
  std::vector<int> registers;  ///< One; the members of a vector; or an address's base, then its coordinates.
  i64 offset = 0;              ///< An address's offset, a constant's value, or a label's place.
  bool negated = false;
};

/// An instruction as written. A decoder takes the modifiers it understands; any that are left make it unknown.
struct Statement {
  std::vector<std::string> modifiers;
  std::vector<Operand> operands;
  bool collective = false;  ///< Set by a decoder: the lanes of the warp wait for each other first.

  bool take(std::string_view modifier);
  /// Takes those that change nothing in a simulator that runs one warp at a time.
  void ignore(std::initializer_list<std::string_view> names);
  /// The first of `names` that is present, or "".
  std::string_view take_one(std::initializer_list<std::string_view> names);
  Type take_type();
  int reg(int operand) const { return operands.at(operand).registers.at(0); }
};

using Decoder = Action (*)(Statement&);

/// A file of instructions/ registers its decoders by defining one of these. The longest matching name wins.
struct InstructionFamily {
  InstructionFamily(std::initializer_list<std::pair<const std::string, Decoder>> decoders);
};

struct Instruction {
  std::string text;
  int line = 0;
  int guard = -1;  ///< A predicate register, or -1.
  bool guard_negated = false, collective = false;
  std::vector<int> registers;
  Action action;
};

/// Decodes `opcode`, such as "add.rn.f32". Faults, by name, if it is unknown.
void decode(Instruction& instruction, const std::string& opcode, std::vector<Operand> operands);

/// One kernel.
struct Program {
  std::string name;
  std::vector<Instruction> instructions;
  int register_count = 0;
  std::map<u64, int> constants;
  /// Registers that a launch fills: "%tid.x" and the like, and "parameter".
  std::map<std::string, int> specials;
  int parameter_bytes = 0, local_bytes = 0, max_threads = 1024;
  std::vector<std::vector<u8>> tables;  ///< Initialised global arrays.
};

Program parse_ptx(const std::string& text);

}  // namespace sim
