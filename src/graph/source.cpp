// Prints a program as the `Config` of kernel/fused_kernel.cuh.
#include "graph/source.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "core/device_type.hpp"
#include "core/fail.hpp"
#include "expr/program.hpp"

namespace warploom::graph {
namespace {

using Kind = Step::Kind;

/// A result that is rounded to 16 bits or fewer can use the approximate instructions.
std::string with_math(std::string code, const Expr::Node& node) {
  if (code.starts_with("Math::")) code.insert(0, node.dtype == f16 || node.dtype == bf16 ? "Fast" : "Precise");
  return code;
}

class Printer {
 public:
  Printer(const Program& program, std::span<const Buffer> buffers, const Tuning& tuning)
      : program_(program), steps_(program.steps), buffers_(buffers), tuning_(tuning) {}

  FusedSource print() {
    std::string declarations, finish;
    for (int i = 0; i < std::ssize(program_.stores); ++i) {
      const Store& store = program_.stores[i];
      declare_access(fmt::format("Store{}", i), store.access, steps_[store.step].node->type);
      if (store.share == nullptr) continue;
      declare_rule(fmt::format("Share{}", i), *store.share, store.access.grain, store.folds_batch);
      declarations += fmt::format("    typename Kernel::template Part<Share{0}, Store{0}> share{0};\n", i);
      finish += fmt::format("    share{}.finish(thread, exchange);\n", i);
      note_exchange(values_in(store.access.grain));
    }
    print_round();

    const int words = std::max(static_cast<int>(words_.size()), 1),
              entry_bytes = static_cast<int>(sizeof(device::Geometry)) + 8 * words + 4;
    if (entry_bytes > device::kMostArgumentBytes - 8)
      reject("Graph: a kernel needs {} arguments, which is too many", words);
    const int entries = tuning_.form.many ? (device::kMostArgumentBytes - 8) / entry_bytes : 1;
    KernelSource source(program_.reduces_rows ? "fused_row"
                        : program_.tiled      ? "fused_tile"
                                              : "fused_map",
                        "graph/kernel/fused_kernel.cuh");
    source.type("Offset", tuning_.form.large ? "i64" : "int")
        .constant("kWords", words)
        .constant("kEntries", entries)
        .constant("kWidth", tuning_.width)
        .constant("kTileRows", tuning_.tile_rows)
        .constant("kVectors", tuning_.vectors)
        .constant("kLaneBits", tuning_.lane_bits)
        .constant("kResidentBlocks", tuning_.resident_blocks)
        .constant("kRagged", tuning_.ragged)
        .constant("kMasked", tuning_.masked)
        .constant("kChunks", tuning_.chunks)
        .constant("kRounds", tuning_.rounds)
        .constant("kClustered", tuning_.clustered)
        .constant("kExchanged", exchanged_)
        .function(structs_)
        .function(
            fmt::format("  template <class Kernel, class Thread, class Exchange>\n  static WL_DEVICE void run(Thread& "
                        "thread, Exchange& exchange) {{\n{}    thread.for_rows([&] {{\n{}    }});\n{}  }}\n",
                        declarations, code_, finish));
    return {source, words_, entries, exchanged_};
  }

 private:
  template <class... Values>
  void line(int depth, fmt::format_string<Values...> format, Values&&... values) {
    code_ += std::string(6 + 2 * static_cast<std::size_t>(depth), ' ') +
             fmt::format(format, std::forward<Values>(values)...) + "\n";
  }

  int word(const Index& value) {
    if (std::ranges::count(words_, value) == 0) words_.push_back(value);
    return static_cast<int>(std::ranges::find(words_, value) - words_.begin());
  }

  std::string index_code(const Index& index) {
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

  std::string wanted_code(const Access& access) {
    std::string code = "true";
    for (const Guard& guard : access.guards) {
      const std::string value = index_code(guard.value);
      code += fmt::format(" && at.below({}, {})", value, index_code(guard.limit));
    }
    if (access.grain.rows > 1) code += fmt::format(" && at.modulo(at.row, {}) == 0", access.grain.rows);
    if (access.grain.columns > 1) code += fmt::format(" && at.modulo(at.column, {}) == 0", access.grain.columns);
    return code;
  }

  void declare_access(const std::string& name, const Access& access, Expr::Type type) {
    const Buffer& buffer = buffers_[access.buffer];
    const auto span = [](int grain, int width) { return grain == 0 ? width : std::min(grain, width); };
    std::vector<Multiple> needs;
    const AccessPattern pattern =
        tuning_.form.aligned
            ? pattern_of(access, buffer, tuning_.tile_rows, tuning_.width, needs)
            : AccessPattern{span(access.grain.rows, tuning_.tile_rows), span(access.grain.columns, tuning_.width)};
    const int address = word(Index::symbol(buffer.symbol));
    const std::string offset = index_code(access.offset), wanted = wanted_code(access);
    structs_ += fmt::format(R"(  struct {} {{
    using Element = {};
    using Value = {};
    static constexpr int kAddress = {}, kRowSpan = {}, kColumnSpan = {}, kDirection = {};
    template <class Place> static WL_DEVICE Offset offset([[maybe_unused]] const Place& at) {{ return {}; }}
    template <class Place> static WL_DEVICE bool wanted([[maybe_unused]] const Place& at) {{ return {}; }}
  }};
)",
                            name, device_type(buffer.dtype), device_type(type), address, pattern.row_span,
                            pattern.column_span, static_cast<int>(pattern.direction), offset, wanted);
  }

  void declare_rule(const std::string& name, const Expr::Node& node, Grain grain, bool folds_batch = false) {
    structs_ +=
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

  int values_in(Grain grain) const {
    const auto count = [](int block, int width) { return block == 0 ? 1 : std::max(width / block, 1); };
    return count(grain.rows, tuning_.tile_rows) * count(grain.columns, tuning_.width);
  }

  void note_exchange(int values) { exchanged_ = std::max(exchanged_, values); }

  /// Such a step is computed once, outside the sweeps.
  bool is_for_row(int step) const { return (steps_[step].varies & (tuning_.tile_rows > 1 ? ~0U : kOnColumn)) == 0; }
  bool is_shared(int load) const {
    return (steps_[load].varies & (kOnBatch | kOnRow)) == 0 && program_.extents[kRow].constant() != 1;
  }
  bool is_loaded_first(int load) const { return !tuning_.chunks && (tuning_.loads_shared_early || !is_shared(load)); }

  void print_step(int depth, int number) {
    const Step& step = steps_[number];
    const Expr::Node& node = *step.node;
    std::vector<std::string> operands;
    operands.reserve(step.operands.size());
    for (const int operand : step.operands) operands.push_back(fmt::format("t{}", operand));
    const auto with_place = [&](const std::string& code) {
      return fmt::format("[&](const auto& at) {{ return {}; }}(thread.place({}))", code, depth == 0 ? "" : "vector, i");
    };
    const auto value = [&]() -> std::string {
      switch (step.kind) {
        case Kind::constant: return constant_code(node.type, node.value);
        case Kind::operation: return with_math(operation_code(node, operands), node);
        case Kind::index: return with_place(index_code(step.access.offset));
        case Kind::choice:
          return fmt::format("{} ? {} : {}", with_place(wanted_code(step.access)),
                             fmt::format("{}({})", device_type(node.type), operands[0]), operands[1]);
        case Kind::reduction: return fmt::format("fold{}({})", number, depth == 0 ? "0" : "i");
        case Kind::load:
          return depth == 0 ? fmt::format("Kernel::template In<Load{}>::of_row(thread)", number)
                            : fmt::format("in{}(vector, i)", number);
        default:
          return fmt::format("thread.{}({})", node.type == Expr::Type::real ? "scalar" : "place().word",
                             word(Index::symbol(buffers_[step.access.buffer].symbol)));
      }
    };
    line(depth, "const {} t{} = {};", device_type(node.type), number, value());
  }

  /// The steps within a sweep that `roots` need, up to the reductions over blocks or through them.
  std::set<int> needed_by(const std::vector<int>& roots, bool through_blocks) const {
    std::set<int> needed(roots.begin(), roots.end());
    for (auto step = needed.rbegin(); step != needed.rend(); ++step) {
      if (!is_for_row(*step) && (through_blocks || steps_[*step].kind != Kind::reduction))
        needed.insert(steps_[*step].operands.begin(), steps_[*step].operands.end());
    }
    std::erase_if(needed, [&](int step) { return is_for_row(step); });
    return needed;
  }

  /// A loop over a tile's elements that computes `roots` and then runs `statements`.
  void print_elements(const std::vector<int>& roots, const std::vector<std::string>& statements) {
    line(1, "WL_UNROLL for (int i = 0; i < Thread::kElements; ++i) {{");
    for (const int step : needed_by(roots, false)) print_step(2, step);
    for (const std::string& statement : statements) line(2, "{}", statement);
    line(1, "}}");
  }

  void print_folds(const std::vector<int>& folds) {
    std::vector<int> roots;
    std::vector<std::string> statements;
    for (const int fold : folds) {
      roots.push_back(steps_[fold].operands[0]);
      statements.push_back(fmt::format("fold{}.add(thread, vector, i, t{});", fold, roots.back()));
    }
    print_elements(roots, statements);
  }

  /// Leaves the sweep's body open, with the loads and the reductions over blocks that `roots` need done.
  void begin_sweep(const std::vector<int>& roots) {
    std::map<int, std::vector<int>> phases;
    line(0, "thread.sweep([&] {{");
    for (const int step : needed_by(roots, true)) {
      if (steps_[step].kind == Kind::reduction) phases[steps_[step].phase].push_back(step);
      if (steps_[step].kind == Kind::load && (loaded_.insert(step).second || tuning_.chunks))
        line(1, "in{}.load(thread);", step);
    }
    line(0, "}}, [&](int vector) {{");
    for (const auto& [phase, folds] : phases) {
      for (const int fold : folds) line(1, "typename Kernel::template Fold<Rule{0}> fold{0};", fold);
      print_folds(folds);
      for (const int fold : folds) {
        const Grain grain = steps_[fold].access.grain;
        line(1, "exchange.within_block({}, {}, fold{});", grain.rows, grain.columns, fold);
        if (tuning_.tile_rows > 1) note_exchange(values_in(grain));
      }
    }
  }

  void print_reducing_pass(const std::vector<int>& folds) {
    std::vector<int> roots;
    for (const int fold : folds) {
      roots.push_back(steps_[fold].operands[0]);
      line(0, "typename Kernel::template Fold<Rule{0}> fold{0};", fold);
    }
    begin_sweep(roots);
    print_folds(folds);
    line(0, "}});");
    line(0, "exchange.along_row(fold{});", fmt::join(folds, ", fold"));
    note_exchange(static_cast<int>(folds.size()));
    for (const int load : loaded_) {
      if (tuning_.recomputes) line(0, "in{}.keep_only_stored();", load);
    }
  }

  /// Every store comes after every load of its element, which is what lets an output overwrite an input.
  void print_storing_pass() {
    std::vector<int> roots;
    std::vector<std::string> before, statements, after;
    for (int i = 0; i < std::ssize(program_.stores); ++i) {
      const Store& store = program_.stores[i];
      if (store.share == nullptr && store.access.grain.columns == 0) {
        line(0, "Kernel::template Out<Store{}>::store_for_row(thread, t{});", i, store.step);
        continue;
      }
      roots.push_back(store.step);
      const bool shared = store.share != nullptr;
      if (!shared) before.push_back(fmt::format("typename Kernel::template Out<Store{0}> out{0};", i));
      statements.push_back(shared ? fmt::format("share{}.add(thread, vector, i, t{});", i, store.step)
                                  : fmt::format("out{}.values[i] = t{};", i, store.step));
      after.push_back(shared ? fmt::format("share{}.end_tile(thread, vector);", i)
                             : fmt::format("out{}.store(thread, vector);", i));
    }
    if (roots.empty()) return;
    begin_sweep(roots);
    for (const std::string& statement : before) line(1, "{}", statement);
    print_elements(roots, statements);
    for (const std::string& statement : after) line(1, "{}", statement);
    line(0, "}});");
  }

  void print_round() {
    int last_pass = 0;
    std::vector<int> loads;
    for (int i = 0; i < std::ssize(steps_); ++i) {
      last_pass = std::max(last_pass, steps_[i].pass);
      if (steps_[i].kind == Kind::reduction)
        declare_rule(fmt::format("Rule{}", i), *steps_[i].node, steps_[i].access.grain);
      if (steps_[i].kind != Kind::load) continue;
      declare_access(fmt::format("Load{}", i), steps_[i].access, steps_[i].node->type);
      if (!is_for_row(i)) loads.push_back(i);
    }
    for (const int load : loads) {
      line(0, "typename Kernel::template In<Load{0}> in{0};", load);
      if (is_loaded_first(load)) line(0, "in{}.load(thread);", *loaded_.insert(load).first);
    }
    for (const int load : loads) {
      if (tuning_.prefetches && (tuning_.rounds ? !is_shared(load) : !is_loaded_first(load)))
        line(0, "in{}.prefetch(thread, {});", load, tuning_.rounds ? 1 : 0);
    }
    for (int pass = 0; pass <= last_pass; ++pass) {
      std::vector<int> folds;
      for (int i = 0; i < std::ssize(steps_); ++i) {
        if (is_for_row(i) && steps_[i].pass == pass) print_step(0, i);
        if (steps_[i].reduces_row() && steps_[i].pass == pass + 1) folds.push_back(i);
      }
      if (!folds.empty()) print_reducing_pass(folds);
    }
    print_storing_pass();
  }

  const Program& program_;
  const std::vector<Step>& steps_;
  std::span<const Buffer> buffers_;
  const Tuning& tuning_;
  std::string structs_, code_;
  Indices words_;
  std::set<int> loaded_;
  int exchanged_ = 0;
};

}  // namespace

FusedSource fused_source(const Program& program, std::span<const Buffer> buffers, const Tuning& tuning) {
  return Printer(program, buffers, tuning).print();
}

}  // namespace warploom::graph
