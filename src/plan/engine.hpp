#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "plan/operation.hpp"
#include "runtime/kernel.hpp"
#include "runtime/kernel_source.hpp"

namespace warploom {

/// The knobs of a plan being made. An engine asks for each in turn, so a later default can depend on an earlier choice.
class Knobs {
 public:
  Knobs(std::string_view engine, const Config& requested) : engine_(engine), requested_(requested) {}

  /// The caller's value for `name` if there is one, which must be `low`, `low + step`, ... up to `high`; else
  /// `preferred`.
  int choose(std::string_view name, int preferred, int low, int high, int step = 1);
  /// Refuses a combination of values that cannot work.
  void require(bool condition, std::string_view reason) const;
  /// Every knob's value. Refuses a requested knob that the engine never asked for.
  Config finish() const;
  const std::vector<Knob>& ranges() const { return ranges_; }

 private:
  std::string_view engine_;
  const Config& requested_;
  Config chosen_;
  std::vector<Knob> ranges_;
};

/// The form that `PlanOptions::parse` reads.
std::string plan_text(std::string_view engine, const Config& config);

/// An engine's choices for one signature and GPU. Immutable, and shared between threads.
class Launcher {
 public:
  virtual ~Launcher() = default;

  virtual std::vector<KernelSource> sources() const = 0;
  virtual std::size_t workspace_size(const Operation& operation) const = 0;
  /// `kernels` are the `sources`, loaded.
  virtual void launch(const Operation& operation, std::span<const Kernel> kernels, void* workspace,
                      cuda::Stream stream) const = 0;
  /// See `Candidate::details`.
  virtual Config details(const Operation& /*operation*/) const { return {}; }
};

/// One way to run a family on a GPU. It decides from the operation's signature and size class alone.
class Engine {
 public:
  virtual ~Engine() = default;

  virtual std::string_view name() const = 0;
  /// Whether to pick it unasked; see `Operation::size_class`.
  virtual bool suits(int /*size_class*/) const { return true; }
  /// Why this engine cannot run the call, if it cannot.
  virtual std::optional<std::string> objection(const Operation& operation, const GpuInfo& gpu) const = 0;
  virtual std::unique_ptr<Launcher> configure(const Operation& operation, const GpuInfo& gpu, Knobs& knobs) const = 0;
  /// What the tuner tries besides the engine's own choices, which are `usual`. By default it turns one knob at a time.
  virtual std::vector<Config> alternatives(const Operation& operation, const GpuInfo& gpu,
                                           std::span<const Knob> usual) const;
  /// See `Candidate::library`.
  virtual std::string library() const { return {}; }
};

}  // namespace warploom
