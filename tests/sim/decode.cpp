#include <algorithm>
#include <sstream>

#include "sim/fault.hpp"
#include "sim/program.hpp"

namespace sim {
namespace {

std::map<std::string, Decoder>& registry() {
  static std::map<std::string, Decoder> decoders;
  return decoders;
}

}  // namespace

InstructionFamily::InstructionFamily(std::initializer_list<std::pair<const std::string, Decoder>> decoders) {
  registry().insert(decoders);
}

bool Statement::take(std::string_view modifier) {
  const auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
  if (found == modifiers.end()) return false;
  modifiers.erase(found);
  return true;
}

void Statement::ignore(std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) take(name);
}

std::string_view Statement::take_one(std::initializer_list<std::string_view> names) {
  const auto* found = std::find_if(names.begin(), names.end(), [&](std::string_view name) { return take(name); });
  return found == names.end() ? "" : *found;
}

Type Statement::take_type() {
  for (auto modifier = modifiers.begin(); modifier != modifiers.end(); ++modifier) {
    if (const auto type = Type::named(*modifier)) {
      modifiers.erase(modifier);
      return *type;
    }
  }
  fault("it has no known type");
}

void decode(Instruction& instruction, const std::string& opcode, std::vector<Operand> operands) try {
  std::size_t length = opcode.size();
  while (!registry().contains(opcode.substr(0, length))) {
    length = opcode.rfind('.', length - 1);
    require(length != std::string::npos, "no family has it");
  }
  Statement statement{.operands = std::move(operands)};
  std::istringstream rest(opcode.substr(std::min(length + 1, opcode.size())));
  for (std::string modifier; std::getline(rest, modifier, '.');) statement.modifiers.push_back(modifier);
  instruction.action = registry().at(opcode.substr(0, length))(statement);
  require(statement.modifiers.empty(), "its family does not know .{}", fmt::join(statement.modifiers, "."));
  instruction.collective = statement.collective;
  for (const Operand& operand : statement.operands) {
    instruction.registers.insert(instruction.registers.end(), operand.registers.begin(), operand.registers.end());
  }
} catch (const Fault& reason) {
  fault("unknown instruction {} on line {}: {}", opcode, instruction.line, reason.what());
}

}  // namespace sim
