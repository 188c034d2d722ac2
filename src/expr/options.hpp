// Options as lists of named values: the form in which a saved graph keeps them, and in which C passes them.
// A field of a field has a name such as "window.left".
#pragma once

#include <algorithm>
#include <utility>
#include <variant>

#include "core/fail.hpp"
#include "warploom/attention_rules.hpp"

#define WL_AGAIN(...) WL_AGAIN_3(WL_AGAIN_3(WL_AGAIN_3(WL_AGAIN_3(__VA_ARGS__))))
#define WL_AGAIN_3(...) WL_AGAIN_1(WL_AGAIN_1(WL_AGAIN_1(WL_AGAIN_1(__VA_ARGS__))))
#define WL_AGAIN_1(...) WL_AGAIN_0(WL_AGAIN_0(WL_AGAIN_0(__VA_ARGS__)))
#define WL_AGAIN_0(...) __VA_ARGS__
#define WL_PARENTHESES ()
#define WL_VISIT_NEXT() WL_VISIT
#define WL_VISIT(field, ...)  \
  visit(#field, whole.field); \
  __VA_OPT__(WL_VISIT_NEXT WL_PARENTHESES(__VA_ARGS__))

/// The body of a `visit_fields`. It stops compiling when the struct gains a field that the list lacks.
#define WL_FIELDS(...)                            \
  {                                               \
    [[maybe_unused]] auto& [__VA_ARGS__] = whole; \
    WL_AGAIN(WL_VISIT(__VA_ARGS__))               \
  }

namespace warploom {

struct Option {
  using Integers = std::vector<std::int64_t>;
  using Texts = std::vector<std::string>;

  std::string name;
  std::variant<bool, std::int64_t, double, std::string, Integers, Texts, Tensor, Expr, ScoreMod, MaskMod> value;
};

using Options = std::vector<Option>;

/// The names of an enumeration's values, in order, are given by an overload of `value_names`.
using ValueNames = std::vector<std::string_view>;
ValueNames value_names(DType);

template <class Visit>
void visit_fields(std::pair<double, double>& bounds, const Visit& visit) {
  visit("low", bounds.first);
  visit("high", bounds.second);
}

template <class T>
concept HasFields = requires(T& whole) {
  visit_fields(whole, [](std::string_view, auto&) {});
};
template <class T>
concept IsOptional = std::same_as<T, std::optional<typename T::value_type>>;
template <class T>
concept IsIntegerList = std::same_as<T, Dims> || std::same_as<T, std::vector<int>>;

/// Lists `given` under `name`, or its fields if it has some. What has no value is left out.
template <class T>
void write_options(Options& options, const std::string& name, T given) {
  if constexpr (IsOptional<T>) {
    if (given) write_options(options, name, *given);
  } else if constexpr (HasFields<T>) {
    visit_fields(given, [&](std::string_view field, const auto& part) {
      write_options(options, fmt::format("{}{}{}", name, name.empty() ? "" : ".", field), part);
    });
  } else if constexpr (std::is_enum_v<T>) {
    const ValueNames names = value_names(given);
    const auto place = static_cast<std::size_t>(given);
    if (place >= names.size()) reject("{} is {}; expected one of {}", name, place, fmt::join(names, ", "));
    options.push_back({name, std::string(names[place])});
  } else if constexpr (IsIntegerList<T>) {
    options.push_back({name, Option::Integers(given.begin(), given.end())});
  } else if constexpr (std::derived_from<T, Rule>) {
    options.push_back({name, given.expression()});
  } else if constexpr (std::is_arithmetic_v<T> && !std::same_as<T, bool>) {
    options.push_back({name, std::conditional_t<std::is_integral_v<T>, std::int64_t, double>{given}});
  } else {
    options.push_back({name, std::move(given)});
  }
}

/// Puts the options of one call where they belong.
class OptionReader {
 public:
  OptionReader(std::string_view operation, std::span<const Option> options);

  /// Gives `start`, changed by the option `name` and by those of its fields. With no name, the fields stand alone.
  template <class T>
  T read(std::string_view name, T start = {}) {
    for (std::size_t i = 0; i < options_.size(); ++i) {
      const std::optional<std::string_view> path = name.empty() ? options_[i].name : within(name, options_[i].name);
      if (path && assign(start, *path, options_[i])) used_ |= std::uint64_t{1} << i;
    }
    return start;
  }

  template <class T>
  T required(std::string_view name) {
    const auto value = read<std::optional<T>>(name);
    if (!value) reject("{}: the option {} is missing", operation_, name);
    return *value;
  }

  bool has(std::string_view name) const { return std::ranges::count(options_, name, &Option::name) != 0; }
  /// Refuses any option that nothing has read.
  void finish() const;

 private:
  /// The rest of a path that starts with this field.
  static std::optional<std::string_view> within(std::string_view field, std::string_view path) {
    if (!path.starts_with(field)) return std::nullopt;
    if (path.size() == field.size()) return "";
    if (path[field.size()] != '.' || path.size() == field.size() + 1) return std::nullopt;
    return path.substr(field.size() + 1);
  }

  /// Gives whether `target` has such a field.
  template <class T>
  bool assign(T& target, std::string_view path, const Option& option) const {
    if constexpr (HasFields<T>) {
      bool found = false;
      visit_fields(target, [&](std::string_view field, auto& part) {
        if (const auto rest = within(field, path)) found = assign(part, *rest, option);
      });
      return found;
    } else if constexpr (IsOptional<T>) {
      using Held = typename T::value_type;
      if constexpr (HasFields<Held>) {
        // True asks for one with the usual values.
        if (path.empty() && !convert<bool>(option)) return true;
        if (!target) target.emplace();
        return path.empty() || assign(*target, path, option);
      } else {
        if (path.empty()) target = convert<Held>(option);
        return path.empty();
      }
    } else {
      if (path.empty()) target = convert<T>(option);
      return path.empty();
    }
  }

  template <class T>
  T convert(const Option& option) const {
    const auto* integer = std::get_if<std::int64_t>(&option.value);
    if constexpr (std::is_enum_v<T>) {
      return static_cast<T>(place_among(value_names(T{}), option));
    } else if constexpr (std::is_floating_point_v<T>) {
      return integer != nullptr ? static_cast<T>(*integer) : static_cast<T>(held<double>(option, "a number"));
    } else if constexpr (std::same_as<T, bool>) {
      return held<bool>(option, "true or false");
    } else if constexpr (std::is_integral_v<T>) {
      return narrowed<T>(held<std::int64_t>(option, "an integer"), option);
    } else if constexpr (std::same_as<T, Dims>) {
      return Dims(held<Option::Integers>(option, "a list of integers"));
    } else if constexpr (std::same_as<T, std::vector<int>>) {
      T list;
      for (const std::int64_t item : held<Option::Integers>(option, "a list of integers"))
        list.push_back(narrowed<int>(item, option));
      return list;
    } else if constexpr (std::same_as<T, std::array<int, 3>>) {
      const auto list = convert<std::vector<int>>(option);
      if (list.size() != 3) refuse(option, "three integers");
      return {list[0], list[1], list[2]};
    } else if constexpr (std::derived_from<T, Rule>) {
      if (const auto* formula = std::get_if<Expr>(&option.value)) return T([&](const auto&...) { return *formula; });
      return held<T>(option, std::same_as<T, MaskMod> ? "a rule that gives a boolean" : "a rule that gives a number");
    } else {
      return held<T>(option, std::same_as<T, Tensor> ? "a tensor" : std::same_as<T, Expr> ? "an expression" : "text");
    }
  }

  template <class T>
  const T& held(const Option& option, std::string_view expected) const {
    if (!std::holds_alternative<T>(option.value)) refuse(option, expected);
    return std::get<T>(option.value);
  }

  template <class T>
  T narrowed(std::int64_t value, const Option& option) const {
    if (!std::in_range<T>(value)) refuse(option, fmt::format("integers of {} bits", 8 * sizeof(T)));
    return static_cast<T>(value);
  }

  std::size_t place_among(const ValueNames& names, const Option& option) const;
  [[noreturn]] void refuse(const Option& option, std::string_view expected) const;

  std::string_view operation_;
  std::span<const Option> options_;
  std::uint64_t used_ = 0;  ///< A bit for each.
};

}  // namespace warploom
