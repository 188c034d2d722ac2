#include "graph/declarations.hpp"

#include <algorithm>

#include "core/device_type.hpp"
#include "core/fail.hpp"
#include "expr/program.hpp"

namespace warploom::graph {

int Declarations::word(const Index& value) {
  if (std::ranges::count(words_, value) == 0) words_.push_back(value);
  return static_cast<int>(std::ranges::find(words_, value) - words_.begin());
}

std::string Declarations::index_code(const Index& index) {
  if (index.constant()) return fmt::format("Offset({})", index.number());
  if (index.coordinates() == 0) return fmt::format("at.word({})", word(index));
  if (index.kind() == Index::Kind::coordinate)
    return std::array{"at.batch", "at.row", "at.column", "at.part"}.at(index.number());
  const std::string a = index_code(index.operands()[0]), b = index_code(index.operands()[1]);
  switch (index.kind()) {
    case Index::Kind::add: return fmt::format("({} + {})", a, b);
    case Index::Kind::multiply: return fmt::format("{} * {}", a, b);
    case Index::Kind::divide: return fmt::format("at.divide({}, {})", a, b);
    case Index::Kind::modulo: return fmt::format("at.modulo({}, {})", a, b);
    default: return fmt::format("({} * {} + {})", a, b, index_code(index.operands()[2]));
  }
}

std::string Declarations::wanted_code(const Access& access) {
  std::string code = "true";
  for (const Guard& guard : access.guards) {
    const std::string value = index_code(guard.value);
    code += fmt::format(" && at.below({}, {})", value, index_code(guard.limit));
  }
  if (access.grain.rows > 1) code += fmt::format(" && at.modulo(at.row, {}) == 0", access.grain.rows);
  if (access.grain.columns > 1) code += fmt::format(" && at.modulo(at.column, {}) == 0", access.grain.columns);
  return code;
}

void Declarations::add_access(const std::string& name, const Access& access, Expr::Type type, bool copies) {
  const Buffer& buffer = buffers_[access.buffer];
  const AccessPattern pattern = pattern_in(tuning_, program_, access, buffer);
  if (const int side = device::kTileSideThreads * tuning_.tile_rows;
      program_.tiled && tuning_.ragged && pattern.direction != device::kApart) {
    staged_bytes_ = std::max(staged_bytes_, side * (side * size_of(buffer.dtype) + 16));
  }
  const int address = word(Index::symbol(buffer.symbol));
  const std::string offset = index_code(access.offset), wanted = wanted_code(access);
  text_ += fmt::format(R"(  struct {} {{
    using Element = {};
    using Value = {};
    static constexpr int kAddress = {}, kRowSpan = {}, kColumnSpan = {}, kDirection = {};
    static constexpr bool kCopies = {};
    template <class Place> static WL_DEVICE Offset offset([[maybe_unused]] const Place& at) {{ return {}; }}
    template <class Place> static WL_DEVICE bool wanted([[maybe_unused]] const Place& at) {{ return {}; }}
  }};
)",
                       name, device_type(buffer.dtype), device_type(type), address, pattern.row_span,
                       pattern.column_span, static_cast<int>(pattern.direction), copies, offset, wanted);
}

void Declarations::add_rule(const std::string& name, const Expr::Node& node, Grain grain, bool folds_batch) {
  text_ +=
      fmt::format(R"(  struct {} {{
    using Value = {};
    static constexpr int kRows = {}, kColumns = {};
    static constexpr bool kFoldsBatch = {};
    static WL_DEVICE Value identity() {{ return {}; }}
    static WL_DEVICE Value combine(Value a, Value b) {{ return {}; }}
  }};
)",
                  name, device_type(node.type), grain.rows, grain.columns, folds_batch,
                  constant_code(node.type, node.value), operation_code(node, std::array<std::string, 2>{"a", "b"}));
}

}  // namespace warploom::graph
