#include <charconv>

#include "core/fail.hpp"
#include "plan/engine.hpp"

namespace warploom {

int Knobs::choose(std::string_view name, int preferred, int low, int high, int step) {
  int value = preferred;
  if (const auto found = requested_.find(name); found != requested_.end()) {
    value = found->second;
    if (value < low || value > high || (value - low) % step != 0) {
      reject("engine {}: {} is {}; expected {} to {} in steps of {}", engine_, name, value, low, high, step);
    }
  }
  ranges_.push_back({std::string(name), value, low, high, step});
  return chosen_[std::string(name)] = value;
}

void Knobs::require(bool condition, std::string_view reason) const {
  if (!condition) reject("{} cannot work: {}", plan_text(engine_, chosen_), reason);
}

Config Knobs::finish() const {
  for (const auto& knob : requested_) {
    if (!chosen_.contains(knob.first)) {
      reject("engine {} has no knob '{}'; by default it is {}", engine_, knob.first, plan_text(engine_, chosen_));
    }
  }
  return chosen_;
}

std::vector<Config> Engine::alternatives(const Operation& /*operation*/, const GpuInfo& /*gpu*/,
                                         std::span<const Knob> usual) const {
  std::vector<Config> configs;
  for (const Knob& knob : usual) {
    for (const int steps : {-3, -2, -1, 1, 2, 3}) {
      const int value = knob.value + steps * knob.step;
      if (value >= knob.low && value <= knob.high) configs.push_back({{knob.name, value}});
    }
  }
  return configs;
}

std::string plan_text(std::string_view engine, const Config& config) {
  std::string text(engine);
  for (const auto& [name, value] : config) {
    text += fmt::format("{}{}={}", text.size() == engine.size() ? ':' : ',', name, value);
  }
  return text;
}

PlanOptions PlanOptions::parse(std::string_view text) {
  std::size_t separator = text.find(':');
  PlanOptions options{.engine = std::string(text.substr(0, separator))};
  while (separator != std::string_view::npos) {
    const std::size_t start = separator + 1;
    separator = text.find(',', start);
    const std::string_view setting = text.substr(start, separator - start);
    const std::size_t equals = setting.find('=');
    const std::string_view digits = equals == std::string_view::npos ? "" : setting.substr(equals + 1);
    int value = 0;
    const auto parsed = std::from_chars(digits.begin(), digits.end(), value);
    if (parsed.ec != std::errc{} || parsed.ptr != digits.end()) {
      reject("the engine setting is '{}'; expected knob=integer, as in 'hopper:block_keys=128'", setting);
    }
    options.config[std::string(setting.substr(0, equals))] = value;
  }
  return options;
}

}  // namespace warploom
