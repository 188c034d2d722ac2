// Which kernels make up a backward call, and their configs.
#include "core/arithmetic.hpp"
#include "expr/program.hpp"
#include "ops/attention/backward/launcher.hpp"
#include "ops/attention/block_mask.hpp"
#include "ops/attention/score_rule.hpp"

namespace warploom::attention_ops {
namespace {

/// Calls `visit(term, target, whether its place varies along a row, derivative, place)` for each.
std::string terms_function(std::span<const Term> terms) {
  std::string functions, visits;
  for (std::size_t i = 0; i < terms.size(); ++i) {
    std::string place = "i64{0}";
    bool varies = false;
    for (int axis = 0; const Expr& index : terms[i].indices) {
      functions += ExprProgram(index).device_function(fmt::format("index_{}_{}", i, axis));
      place += fmt::format(" + table.step({1}, index_{0}_{1}(in))", i, axis++);
      varies |= !is_same_along_row(index);
    }
    functions += ExprProgram(terms[i].derivative).device_function(fmt::format("derivative_{}", i));
    visits += fmt::format(
        "    visit({0}, {1}, {2}, [](const auto& in) {{ return derivative_{0}(in); }},\n"
        "          [](const auto& in, const auto& table) {{ return {3}; }});\n",
        i, terms[i].target, varies, place);
  }
  return fmt::format(
      "{}  template <class Visit>\n  static WL_DEVICE void for_each_term(const Visit& visit) {{\n{}  }}\n", functions,
      visits);
}

}  // namespace

int Pass::first_depth(const Traits& traits) const {
  return makes_first && tile.slices > 1 ? tile.slices * tile.slice_channels : round_up<int>(traits.key_channels, 16);
}

int Pass::second_depth(const Traits& traits) const {
  return makes_second && tile.slices > 1 ? tile.slices * tile.slice_channels : round_up<int>(traits.value_channels, 16);
}

BackwardLauncher::BackwardLauncher(const BackwardTraits& traits, GpuInfo gpu)
    : traits_(traits), gpu_(std::move(gpu)), derivative_(dot_derivative(traits.forward)) {}

void BackwardLauncher::choose_passes(int widest, bool sums_queries) {
  const int depth = round_up<int>(traits_.forward.key_channels, 16),
            width = round_up<int>(traits_.forward.value_channels, 16);
  const auto add = [&](bool owns_keys, bool first, bool second) {
    Pass& pass = passes_.emplace_back(Pass{{.transposed = owns_keys}, first, second, sums_queries});
    pass.tile.slice(first ? depth : width, widest, 16);
  };
  if (depth + width > widest) add(true, false, true);
  add(true, true, depth + width <= widest);
  if (!sums_queries) add(false, true, false);
}

device::TermUse BackwardLauncher::term_use(const Pass& pass) const {
  if (traits_.targets == 0 || !pass.makes_first) return device::kIgnoreTerms;
  const bool is_fixed = traits_.deterministic && !(traits_.stores_bias && traits_.targets == 1 << device::kBiasTarget);
  if (pass.tile.transposed) return is_fixed ? device::kMeasureTerms : device::kIgnoreTerms;
  return is_fixed ? device::kAddFixedTerms : device::kAddTerms;
}

KernelSource BackwardLauncher::pass_source(std::string_view name, std::string_view file, const Pass& pass) const {
  Traits traits = traits_.forward;
  if (pass.tile.transposed) std::swap(traits.has_left_window, traits.has_right_window);
  const std::vector<Term> terms = term_use(pass) == device::kIgnoreTerms ? std::vector<Term>() : terms_of(traits_);
  traits.encodes = traits_.encodes;
  return forward_source(name, file, traits, pass.tile)
      .type("Gradient", traits_.gradient_type)
      .constant("kMultipliesCodes", traits_.multiplies_codes)
      .constant("kMeasuresDots", traits_.has_amax)
      .constant("kMakesFirst", pass.makes_first)
      .constant("kMakesSecond", pass.makes_second)
      .constant("kSumsQueries", pass.sums_queries)
      .constant("kFirstDepth", pass.first_depth(traits))
      .constant("kSecondDepth", pass.second_depth(traits))
      .constant("kFirstWidth", pass.makes_first ? pass.first_depth(traits) / pass.tile.slices : 16)
      .constant("kSecondWidth", pass.makes_second ? pass.second_depth(traits) / pass.tile.slices : 16)
      .constant("kShiftsScores", !leaves_factor_out(traits))
      .constant("kHasDerivative", derivative_.first.node().kind != NodeKind::constant)
      .constant("kHasGroups", traits_.has_groups && pass.tile.transposed)
      .constant("kChunkedGradients", traits_.chunked_gradients)
      .constant("kStoresBias", traits_.stores_bias)
      .constant("kTermUse", term_use(pass))
      .constant("kTerms", static_cast<int>(terms.size()))
      .function(ExprProgram(derivative_.first).device_function("score_derivative"))
      .function(terms_function(terms));
}

KernelSource BackwardLauncher::query_source(std::string_view name, std::string_view file) const {
  // Only what they read, so that most plans share them.
  const Traits& traits = traits_.forward;
  return KernelSource(name, file)
      .type("Element", traits.element)
      .type("Output", traits.out_type)
      .type("Gradient", traits_.gradient_type)
      .constant("kEncodes", traits_.encodes)
      .type("Sink", traits.sink_type)
      .constant("kKeyChannels", traits.key_channels)
      .constant("kValueChannels", traits.value_channels)
      .constant("kRagged", traits.ragged)
      .constant("kHasSinks", traits.has_sinks)
      .constant("kChunkedOutput", traits.chunked_output)
      .constant("kChunkedGradients", traits_.chunked_gradients)
      .constant("kShiftsScores", !leaves_factor_out(traits))
      .constant("kSumsQueries", passes_[0].sums_queries);
}

std::vector<KernelSource> BackwardLauncher::sources() const {
  std::vector<KernelSource> sources;
  for (std::size_t pass = 0; pass < passes_.size(); ++pass) sources.push_back(source_of(pass));
  sources.push_back(query_source("attention_backward_prepare", "ops/attention/backward/prepare_kernel.cuh"));
  sources.push_back(
      KernelSource("attention_backward_sum", "ops/attention/backward/sum_kernel.cuh").constant("kRun", kSumRun));
  sources.push_back(queue_source(traits_.forward));
  if (passes_[0].sums_queries)
    sources.push_back(query_source("attention_backward_round", "ops/attention/backward/round_kernel.cuh"));
  DerivedBlocks::add_source(sources, traits_.forward);
  return sources;
}

}  // namespace warploom::attention_ops
