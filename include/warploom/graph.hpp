#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "warploom/attention.hpp"
#include "warploom/plan.hpp"
#include "warploom/stream.hpp"
#include "warploom/tensor_expr.hpp"

namespace warploom {

/// Attention as a node of a graph. It has no gradient, and gives no statistics.
WARPLOOM_API Expr attention(const Expr& q, const Expr& k, const Expr& v,
                            const BasicAttentionOptions<Expr>& options = {});

/// A tensor or a number for the input or output of that name.
struct Binding {
  Binding(std::string_view to, const Tensor& value) : name(to), tensor(value) {}
  Binding(std::string_view to, double value) : name(to), number(value) {}

  std::string_view name;
  std::optional<Tensor> tensor;
  double number = 0;
};

/// In any order, though that of `inputs()` and then `outputs()` is the quickest.
struct Bindings : std::span<const Binding> {
  using span::span;
  Bindings(std::span<const Binding> all) : span(all) {}
  Bindings(std::initializer_list<Binding> all) : span(all.begin(), all.size()) {}
};

/// An input or an output.
struct Port {
  std::string name;
  DType dtype = f32;
  Dims shape;
  bool is_scalar = false;
  /// Each size as a Python formula, in which `s[i][a]` is the size of input i along axis a.
  std::vector<std::string> size_formulas{};
};

struct GraphOptions {
  std::string name = "graph";    ///< For errors, logs and profiles.
  bool batch_invariant = false;  ///< A row's results have the same bits whatever the number of rows.
  /// Compiles kernels at their first use. Otherwise `compile` makes those for row-major tensors of any allowed size.
  bool lazy = false;
  int target = 0;   ///< The architecture to compile ahead for. Zero is that of the first GPU, if there is one.
  Config config{};  ///< Overrides the knobs of every fused kernel.
};

inline constexpr std::int64_t kLargestRehearsed = 8192;

class CompiledGraph;
class Graph;

/// A graph that is ready to run, on any device. Cheap to copy, and safe to run from many threads.
class WARPLOOM_API GraphPlan {
 public:
  std::span<const Port> inputs() const;
  std::span<const Port> outputs() const;
  std::vector<Dims> output_shapes(Bindings inputs) const;

  /// Tensors may have any strides. An output may be the same tensor as an input only where that is safe.
  void run(Bindings bindings, Stream stream = {}) const;
  void run(Bindings bindings, Workspace workspace, Stream stream = {}) const;
  std::size_t workspace_size(Bindings bindings) const;
  /// Independent calls on one device, which share their launches.
  void run_many(std::span<const Bindings> calls, Stream stream = {}) const;

  /// The kernels that row-major tensors get, one to a line.
  std::string explain() const;
  /// The same as a drawing, for Graphviz's `dot`.
  std::string graphviz() const;
  /// Those that have been compiled so far.
  std::vector<KernelInfo> kernels() const;

  const Graph& graph() const;
  const GraphOptions& options() const;

  /// Calls it on a `target_gpu`, with row-major tensors whose dynamic sizes go up to `largest`. For `compile_bundle`.
  void rehearse(Device target, std::int64_t largest = kLargestRehearsed) const;
  /// The graph, its options, and the kernels that `rehearse` finds for these targets. By default they are
  /// `options().target`, or else this machine's GPUs.
  std::string save(const std::optional<std::vector<Device>>& targets = {},
                   std::int64_t largest = kLargestRehearsed) const;
  /// Needs no NVRTC for the saved kernels. Another build of Warploom leaves them out, and compiles its own.
  /// They are code: load only what you trust.
  static GraphPlan load(std::string_view bytes);

 private:
  friend class Graph;
  explicit GraphPlan(std::shared_ptr<const CompiledGraph> compiled) : compiled_(std::move(compiled)) {}

  std::shared_ptr<const CompiledGraph> compiled_;
};

/// Named inputs, and outputs that are expressions over them.
///
///     Graph graph;
///     const Expr x = graph.input("x", bf16, {dynamic, 4096}), bias = graph.input("bias", bf16, {4096});
///     graph.output("y", gelu(x + bias));
///     graph.compile().run({{"x", x_view}, {"bias", bias_view}, {"y", y_view}}, stream);
class WARPLOOM_API Graph {
 public:
  Graph() = default;
  /// Takes inputs that another graph has made.
  explicit Graph(std::span<const Expr> inputs);

  /// A `dynamic` size never broadcasts, even when it turns out to be one.
  Expr input(const std::string& name, DType dtype, const Dims& shape);
  /// A number that is given at each run. One that is written into an expression is compiled in.
  Expr scalar(const std::string& name, Expr::Type type = Expr::Type::real);
  /// Stored as `value.dtype()`.
  void output(const std::string& name, const Expr& value);

  GraphPlan compile(const GraphOptions& options = {}) const;

  /// The outputs that have a gradient with respect to some of the inputs `wrt`.
  std::vector<std::string> differentiable_outputs(const std::vector<std::string>& wrt) const;
  /// This graph with further outputs: the reductions that `backward` would otherwise repeat.
  Graph for_training(const std::vector<std::string>& wrt) const;
  /// A graph that takes `prefix + name` for each of the outputs `seeded`, and gives it for each of the inputs `wrt`.
  /// Its other inputs are those inputs and outputs of this graph that it needs, under their own names.
  Graph backward(const std::vector<std::string>& wrt, const std::vector<std::string>& seeded,
                 const std::string& prefix = "grad_") const;

  /// Bytes that this release and every later one can load. A rule that looks up a tensor cannot be saved.
  std::string save() const;
  /// Also reads the graph of a saved plan.
  static Graph load(std::string_view bytes);
  /// Equal for graphs that were built by the same calls, in any process.
  std::string key() const;

  struct Named {
    std::string name;
    Expr value;
  };

  const std::vector<Named>& inputs() const { return inputs_; }
  const std::vector<Named>& outputs() const { return outputs_; }

 private:
  void check_unused(const std::string& name) const;
  void remember(Expr::Origin origin, bool with_inputs);

  std::vector<Named> inputs_, outputs_;
};

}  // namespace warploom
