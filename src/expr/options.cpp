#include "expr/options.hpp"

namespace warploom {

ValueNames value_names(DType /*any*/) {
  ValueNames names;
  for (int type = 0; type <= static_cast<int>(f64); ++type) names.push_back(name_of(static_cast<DType>(type)));
  return names;
}

OptionReader::OptionReader(std::string_view operation, std::span<const Option> options)
    : operation_(operation), options_(options) {
  if (options.size() > 8 * sizeof used_)
    reject("{}: there are {} options; the limit is {}", operation, options.size(), 8 * sizeof used_);
  for (std::size_t i = 1; i < options.size(); ++i) {
    if (std::ranges::count(options.first(i), options[i].name, &Option::name) != 0)
      reject("{}: the option {:.60} is given twice", operation, options[i].name);
  }
}

void OptionReader::finish() const {
  for (std::size_t i = 0; i < options_.size(); ++i) {
    if ((used_ >> i & 1) == 0) reject("{}: it has no option '{:.60}'", operation_, options_[i].name);
  }
}

std::size_t OptionReader::place_among(const ValueNames& names, const Option& option) const {
  const auto* text = std::get_if<std::string>(&option.value);
  const auto found = text == nullptr ? names.end() : std::ranges::find(names, *text);
  if (found == names.end()) refuse(option, fmt::format("one of {}", fmt::join(names, ", ")));
  return found - names.begin();
}

void OptionReader::refuse(const Option& option, std::string_view expected) const {
  const auto describe = []<class T>(const T& value) -> std::string {
    if constexpr (std::is_arithmetic_v<T>) return fmt::format("{}", value);
    if constexpr (std::same_as<T, std::string>) return fmt::format("'{:.60}'", value);
    if constexpr (std::same_as<T, Option::Integers>) return fmt::format("a list of {} integers", value.size());
    return std::same_as<T, Tensor>      ? "a tensor"
           : std::same_as<T, Expr>      ? "an expression"
           : std::derived_from<T, Rule> ? "another rule"
                                        : "a list";
  };
  reject("{}: {} is {}; expected {}", operation_, option.name, std::visit(describe, option.value), expected);
}

}  // namespace warploom
