// Prints a program as the `Config` of kernel/fused_kernel.cuh.
#include "graph/source.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "core/fail.hpp"
#include "expr/program.hpp"
#include "graph/declarations.hpp"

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
      : program_(program),
        steps_(program.steps),
        buffers_(buffers),
        tuning_(tuning),
        declarations_(program, buffers, tuning) {}

  FusedSource print() {
    std::string finish;
    for (int i = 0; i < std::ssize(program_.stores); ++i) {
      const Store& store = program_.stores[i];
      declarations_.add_access(fmt::format("Store{}", i), store.access, steps_[store.step].node->type,
                               steps_[store.step].kind != Kind::operation && steps_[store.step].node->dtype == e5m2);
      if (store.share == nullptr) continue;
      declarations_.add_rule(fmt::format("Share{}", i), *store.share, store.access.grain, store.folds_batch);
      before_rounds_ += fmt::format("    typename Kernel::template Part<Share{0}, Store{0}> share{0};\n", i);
      finish += fmt::format("    share{}.finish(thread, exchange);\n", i);
      note_exchange(values_in(store.access.grain));
    }
    print_round();

    const int words = std::max(static_cast<int>(declarations_.words().size()), 1),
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
        .constant("kSkewed", tuning_.form.alignment == Form::kSkewed)
        .constant("kResidentBlocks", tuning_.resident_blocks)
        .constant("kInterleaved", tuning_.interleaved)
        .constant("kRagged", tuning_.ragged)
        .constant("kMasked", tuning_.masked)
        .constant("kChunks", tuning_.chunks)
        .constant("kRounds", tuning_.rounds)
        .constant("kClustered", tuning_.clustered)
        .constant("kExchanged", exchanged_)
        .function(declarations_.text())
        .function(
            fmt::format("  template <class Kernel, class Thread, class Exchange>\n  static WL_DEVICE void run(Thread& "
                        "thread, Exchange& exchange) {{\n{}    thread.for_rows([&] {{\n{}    }});\n{}  }}\n",
                        before_rounds_, code_, finish));
    return {source, declarations_.words(), entries, exchanged_, declarations_.staged_bytes()};
  }

 private:
  template <class... Values>
  void line(int depth, fmt::format_string<Values...> format, Values&&... values) {
    code_ += std::string(6 + 2 * static_cast<std::size_t>(depth), ' ') +
             fmt::format(format, std::forward<Values>(values)...) + "\n";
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
  bool is_loaded_first(int load) const { return !tuning_.chunks && (tuning_.shared_first || !is_shared(load)); }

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
      if (held_.contains(number)) return held_.at(number);
      switch (step.kind) {
        case Kind::constant: return constant_code(node.type, node.value);
        case Kind::operation: return with_math(operation_code(node, operands), node);
        case Kind::index: return with_place(declarations_.index_code(step.access.offset));
        case Kind::choice:
          return fmt::format("{} ? {} : {}", with_place(declarations_.wanted_code(step.access)),
                             fmt::format("{}({})", device_type(node.type), operands[0]), operands[1]);
        case Kind::reduction: return fmt::format("fold{}({})", number, depth == 0 ? "0" : "i");
        case Kind::load:
          return fmt::format(fmt::runtime(depth != 0            ? "in{}(vector, i)"
                                          : tuning_.loads_ahead ? "now{}"
                                                                : "Kernel::template In<Load{}>::of_row(thread)"),
                             number);
        default:
          return fmt::format("thread.{}({})", node.type == Expr::Type::real ? "scalar" : "place().word",
                             declarations_.word(Index::symbol(buffers_[step.access.buffer].symbol)));
      }
    };
    line(depth, "const {} t{} = {};", device_type(node.type), number, value());
  }

  /// The steps within a sweep that `roots` need, up to the reductions over blocks or through them.
  std::set<int> needed_by(const std::vector<int>& roots, bool through_blocks) const {
    std::set<int> needed(roots.begin(), roots.end());
    for (auto step = needed.rbegin(); step != needed.rend(); ++step) {
      const bool computed =
          !is_for_row(*step) && !held_.contains(*step) && (through_blocks || steps_[*step].kind != Kind::reduction);
      if (computed) needed.insert(steps_[*step].operands.begin(), steps_[*step].operands.end());
    }
    std::erase_if(needed, [&](int step) { return is_for_row(step); });
    return needed;
  }

  /// Some steps to compute for each element, and what to do with them.
  struct Work {
    std::vector<int> roots;
    std::vector<std::string> before, each, after;

    void add(int root, std::string statement) {
      roots.push_back(root);
      each.push_back(std::move(statement));
    }
  };

  void print_work(const Work& work, const std::string& count = "Thread::kElements", const std::string& element = "n") {
    if (work.roots.empty()) return;
    for (const std::string& statement : work.before) line(1, "{}", statement);
    line(1, "WL_UNROLL for (int n = 0; n < {}; ++n) {{", count);
    line(2, "const int i = {};", element);
    for (const int step : needed_by(work.roots, false)) print_step(2, step);
    for (const std::string& statement : work.each) line(2, "{}", statement);
    line(1, "}}");
    for (const std::string& statement : work.after) line(1, "{}", statement);
  }

  void add_fold(Work& work, int fold) const {
    work.add(steps_[fold].operands[0],
             fmt::format("fold{}.add(thread, vector, i, t{});", fold, steps_[fold].operands[0]));
  }

  /// A reduction over blocks, and once for each block what follows from it alone, such as a scale.
  void print_block_fold(int fold, const std::set<int>& needed) {
    const Grain grain = steps_[fold].access.grain;
    Work folding{.before = {fmt::format("typename Kernel::template Fold<Rule{0}> fold{0};", fold)},
                 .after = {fmt::format("exchange.within_block({}, {}, fold{}.masked(thread, vector));", grain.rows,
                                       grain.columns, fold)}};
    add_fold(folding, fold);
    print_work(folding);
    if (tuning_.tile_rows > 1) note_exchange(values_in(grain));

    Work following;
    std::set<int> uniform{fold};
    for (const int step : needed) {
      const auto is_uniform = [&](int operand) { return uniform.contains(operand) || is_for_row(operand); };
      if (steps_[step].kind != Kind::operation || held_.contains(step) ||
          !std::ranges::all_of(steps_[step].operands, is_uniform))
        continue;
      uniform.insert(step);
      following.before.push_back(fmt::format("typename Kernel::template Held<Rule{}, {}> held{};", fold,
                                             device_type(steps_[step].node->type), step));
      following.add(step, fmt::format("held{0}(i) = t{0};", step));
    }
    print_work(following, fmt::format("fold{}.kCount", fold), fmt::format("fold{}.first_of(n)", fold));
    for (const int step : following.roots) held_[step] = fmt::format("held{}(i)", step);
  }

  /// A store comes after every load of its element, which is what lets an output overwrite an input.
  int pass_of(const Store& store) const { return tuning_.chunks ? last_pass_ : steps_[store.step].pass; }
  static bool is_for_row(const Store& store) { return store.share == nullptr && store.access.grain.columns == 0; }

  Work work_of(int pass, const std::vector<int>& folds) const {
    Work work;
    for (const int fold : folds) add_fold(work, fold);
    for (int i = 0; i < std::ssize(program_.stores); ++i) {
      const Store& store = program_.stores[i];
      if (is_for_row(store) || pass_of(store) != pass) continue;
      if (store.share != nullptr) {
        work.add(store.step, fmt::format("share{}.add(thread, vector, i, t{});", i, store.step));
        work.after.push_back(fmt::format("share{}.end_tile(thread, vector);", i));
      } else {
        work.before.push_back(fmt::format("typename Kernel::template Out<Store{0}> out{0};", i));
        work.add(store.step, fmt::format("out{}.values[i] = t{};", i, store.step));
        work.after.push_back(fmt::format("out{}.store(thread, vector);", i));
      }
    }
    return work;
  }

  /// What this pass computes and a later one uses. Holding one or two of those beats computing them again.
  std::vector<int> worth_keeping(int pass, const std::set<int>& computed) const {
    std::set<int> kept;
    for (const Step& later : steps_) {
      if (later.pass - (later.reduces_row() ? 1 : 0) <= pass) continue;
      for (const int step : later.operands) {
        const bool only_decoded = steps_[step].kind == Kind::load ||
                                  (steps_[step].kind == Kind::operation && is_conversion(*steps_[step].node) &&
                                   !steps_[step].node->rounds && steps_[steps_[step].operands[0]].kind == Kind::load);
        if (computed.contains(step) && !held_.contains(step) && !only_decoded && !steps_[step].after_blocks)
          kept.insert(step);
      }
    }
    return tuning_.recomputes || tuning_.chunks || kept.size() > 2 ? std::vector<int>()
                                                                   : std::vector(kept.begin(), kept.end());
  }

  void print_pass(int pass, const std::vector<int>& folds) {
    Work work = work_of(pass, folds);
    if (work.roots.empty()) return;
    const std::set<int> needed = needed_by(work.roots, true);
    for (const int step : needed) last_use_[step] = pass;
    const std::vector<int> kept = worth_keeping(pass, needed);
    for (const int fold : folds) line(0, "typename Kernel::template Fold<Rule{0}> fold{0};", fold);
    for (const int step : kept) {
      line(0, "{} kept{}[kVectors][kWidth];", device_type(steps_[step].node->type), step);
      work.add(step, fmt::format("kept{0}[vector][i] = t{0};", step));
    }
    std::vector<int> late;
    line(0, "thread.sweep([&] {{");
    for (const int step : needed) {
      if (steps_[step].kind != Kind::load) continue;
      if (is_shared(step) && !tuning_.shared_first) {
        late.push_back(step);
      } else if (loaded_.insert(step).second || tuning_.chunks) {
        line(1, "in{}.load(thread);", step);
      }
    }
    line(0, "}}, [&](int vector) {{");
    for (const int step : late) line(1, "in{}.load_tile(thread, vector);", step);
    const std::map<int, std::string> held_before = held_;
    for (const int step : needed) {
      if (steps_[step].kind == Kind::reduction) print_block_fold(step, needed);
    }
    print_work(work);
    line(0, "}});");
    held_ = held_before;
    for (const int step : kept) held_[step] = fmt::format("kept{}[vector][i]", step);
    ends_of_sweeps_[pass] = code_.size();
    if (folds.empty()) return;
    line(0, "exchange.along_row(fold{});", fmt::join(folds, ", fold"));
    note_exchange(static_cast<int>(folds.size()));
    for (const int load : loaded_) {
      if (tuning_.recomputes) line(0, "in{}.keep_only_stored();", load);
    }
  }

  void print_load(int load) {
    declarations_.add_access(fmt::format("Load{}", load), steps_[load].access, steps_[load].node->type);
    const bool ahead = tuning_.loads_ahead && (is_for_row(load) || is_loaded_first(load));
    if (is_for_row(load)) {
      if (!ahead) return;
      before_rounds_ += fmt::format("    auto next{0} = Kernel::template In<Load{0}>::of_row(thread);\n", load);
      line(0, "const auto now{0} = next{0};", load);
      line(0, "next{0} = Kernel::template In<Load{0}>::of_row(thread, 1);", load);
      return;
    }
    if (ahead) {
      before_rounds_ +=
          fmt::format("    typename Kernel::template In<Load{0}> in{0};\n    in{0}.load(thread);\n", load);
    } else {
      line(0, "typename Kernel::template In<Load{0}> in{0};", load);
      if (is_loaded_first(load)) line(0, "in{}.load(thread);", load);
      if (!is_loaded_first(load) && !tuning_.chunks && !tuning_.rounds && !tuning_.ragged)
        line(0, "in{}.prefetch(thread, 0);", load);
    }
    if (is_loaded_first(load)) loaded_.insert(load);
  }

  void print_round() {
    for (int i = 0; i < std::ssize(steps_); ++i) {
      last_pass_ = std::max(last_pass_, steps_[i].pass);
      if (steps_[i].kind == Kind::reduction)
        declarations_.add_rule(fmt::format("Rule{}", i), *steps_[i].node, steps_[i].access.grain);
      if (steps_[i].kind == Kind::load) print_load(i);
    }
    for (int pass = 0; pass <= last_pass_; ++pass) {
      std::vector<int> folds;
      for (int i = 0; i < std::ssize(steps_); ++i) {
        if (is_for_row(i) && steps_[i].pass == pass) print_step(0, i);
        if (steps_[i].reduces_row() && steps_[i].pass == pass + 1) folds.push_back(i);
      }
      print_pass(pass, folds);
    }
    // The next round's elements go into the registers that this round's leave.
    for (auto end = ends_of_sweeps_.rbegin(); tuning_.loads_ahead && end != ends_of_sweeps_.rend(); ++end) {
      for (const int load : loaded_) {
        if (is_shared(load) || last_use_[load] != end->first) continue;
        code_.insert(end->second,
                     fmt::format("      in{0}.load(thread, 1);\n      in{0}.prefetch(thread, 2);\n", load));
      }
    }
    for (int i = 0; i < std::ssize(program_.stores); ++i) {
      if (is_for_row(program_.stores[i]))
        line(0, "Kernel::template Out<Store{}>::store_for_row(thread, t{});", i, program_.stores[i].step);
    }
  }

  const Program& program_;
  const std::vector<Step>& steps_;
  std::span<const Buffer> buffers_;
  const Tuning& tuning_;
  Declarations declarations_;
  std::string before_rounds_, code_;
  std::set<int> loaded_;
  std::map<int, int> last_use_;                ///< The last pass that reads each step.
  std::map<int, std::size_t> ends_of_sweeps_;  ///< Places in `code_`.
  std::map<int, std::string> held_;            ///< Steps whose values are in arrays, and how to read them.
  int exchanged_ = 0, last_pass_ = 0;
};

}  // namespace

FusedSource fused_source(const Program& program, std::span<const Buffer> buffers, const Tuning& tuning) {
  return Printer(program, buffers, tuning).print();
}

}  // namespace warploom::graph
