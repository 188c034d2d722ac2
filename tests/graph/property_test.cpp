// Random graphs, fused, against the reference.
#include <algorithm>
#include <numeric>

#include "graph/graph_check.hpp"

namespace warploom::test {
namespace {

/// Keeps each value's real shape beside it, since the graph may have it as dynamic.
class RandomGraph {
 public:
  explicit RandomGraph(int seed) : random_(seed), dynamic_(random_.chance(0.5)) {
    std::vector<std::int64_t> shape(random_.between(1, 4));
    const bool round = random_.chance(0.6);
    for (std::int64_t& size : shape)
      size = shape.size() > 2 ? random_.pick({2, 3, 4, 8, 1})
             : round          ? random_.pick({8, 32, 48, 136})
                              : random_.between(1, 70);
    if (round) shape.back() = random_.pick({16, 40, 64});
    values_.push_back(input(shape));
    for (int steps = random_.between(3, 12); steps > 0; --steps)
      values_.push_back(step(random_.chance(0.7) ? values_.back() : any()));
    for (int i = random_.between(0, 2); i >= 0; --i) {
      const Value value = i == 0 ? values_.back() : any();
      const std::string name = fmt::format("y{}", i);
      graph.output(name, cast(value.expr, random_.pick({f32, f32, bf16})));
      inputs.output_layouts[name] = layout(value.shape.size());
    }
  }

  Graph graph;
  GraphInputs inputs{.tolerance = 1e-4, .floor = 1};

 private:
  using Shape = std::vector<std::int64_t>;
  struct Value {
    Expr expr;
    Shape shape;
  };

  Value any() { return values_[random_.between(0, static_cast<int>(values_.size()) - 1)]; }

  std::vector<int> shuffled(std::size_t rank) {
    std::vector<int> order(rank);
    std::iota(order.begin(), order.end(), 0);
    for (int i = 1; i < std::ssize(order); ++i) std::swap(order[i], order[random_.between(0, i)]);
    return order;
  }

  Layout layout(std::size_t rank) {
    if (random_.chance(0.7)) return {.offset = 16};
    return {.order = shuffled(rank), .padding = random_.pick({0, 0, 8, 1}), .offset = random_.pick({16, 16, 1})};
  }

  Value input(const Shape& shape, bool is_fixed = false) {
    const std::string name = fmt::format("x{}", inputs.tensors.size());
    Dims declared(shape);
    for (int axis = 0; axis < declared.size(); ++axis)
      declared[axis] = dynamic_ && !is_fixed && shape[axis] > 1 && random_.chance(0.7) ? dynamic : shape[axis];
    inputs.tensors[name] = {Dims(shape), {}, layout(shape.size())};
    return {cast(graph.input(name, random_.pick({f32, bf16, f16}), declared), f32), shape};
  }

  Value step(const Value& x) {
    const int rank = static_cast<int>(x.shape.size()), axis = random_.between(0, std::max(rank - 1, 0));
    Shape shape = x.shape;
    switch (random_.between(0, rank == 0 ? 1 : 12)) {
      case 0: return {random_.pick({tanh(x.expr), silu(x.expr), abs(x.expr) - 0.5}), shape};
      case 1: {
        for (std::int64_t& size : shape) size = random_.chance(0.3) ? 1 : size;
        const Value other = any();
        const Expr term = sigmoid(other.shape == x.shape ? other.expr : input(shape).expr);
        return {random_.chance(0.5) ? 0.7 * x.expr + term : term * x.expr, x.shape};
      }
      case 2: {
        const std::vector<int> order = shuffled(rank);
        for (int i = 0; i < rank; ++i) shape[i] = x.shape[order[i]];
        return {permute(x.expr, order), shape};
      }
      case 3: return reshaped(x, axis);
      case 4: {
        const std::int64_t start = random_.between(0, static_cast<int>(shape[axis]) - 1) / 8 * 8,
                           step = random_.pick({1, 1, 2, -1, 3});
        shape[axis] = step > 0 ? (shape[axis] - start + step - 1) / step : shape[axis];
        return {slice(x.expr, axis, step > 0 ? Range{start, {}, step} : Range{.step = step}), shape};
      }
      case 5: {
        shape[axis] = random_.pick({1, 8, 5});
        const Value other = input(shape);
        shape[axis] += x.shape[axis];
        return {concatenate({x.expr, other.expr}, axis), shape};
      }
      case 6: return {x.expr + 0.01 * index(x.expr, axis), shape};
      case 7: return {random_.chance(0.5) ? softmax(x.expr) : rms_norm(x.expr, {}, 0.1), shape};
      case 8: return multiplied(x);
      case 9:
      case 10: return rank >= 3 && rank <= 5 ? windowed(x) : multiplied(x);
      default: return reduced(x, axis);
    }
  }

  Value multiplied(const Value& x) {
    Shape shape = x.shape;
    shape.back() = random_.pick({8, 16, 5});
    return {linear(x.expr, input({shape.back(), x.shape.back()}).expr) / std::sqrt(x.shape.back()), shape};
  }

  /// Along the last axis.
  Value windowed(const Value& x) {
    const int axes = static_cast<int>(x.shape.size()) - 2, stride = random_.between(1, 2);
    const auto list = [&](std::int64_t usual, std::int64_t last, Shape all = {}) {
      all.resize(all.size() + axes, usual);
      all.back() = last;
      return all;
    };
    const Sliding sliding{Dims(list(1, stride)), Dims(list(0, 1))};
    Shape shape = x.shape;
    shape.back() = (shape.back() - 1) / stride + 1;
    if (random_.chance(0.4)) return {pool(x.expr, Pooling::average_without_padding, Dims(list(1, 3)), sliding), shape};
    shape[1] = random_.pick({8, 3});
    return {conv(x.expr, input(list(1, 3, {shape[1], x.shape[1]}), true).expr, {sliding}) / std::sqrt(3 * x.shape[1]),
            shape};
  }

  Value reshaped(const Value& x, int axis) {
    Shape shape = x.shape;
    if (axis + 1 < std::ssize(shape) && random_.chance(0.5)) {
      shape[axis + 1] *= shape[axis];
      shape.erase(shape.begin() + axis);
    } else if (shape.size() < 6) {
      const std::int64_t part = std::gcd(shape[axis], random_.pick({2, 8, 3, 24}));
      shape[axis] /= part;
      shape.insert(shape.begin() + axis + 1, part);
    }
    Dims target(shape);
    if (random_.chance(0.5) && shape[axis] > 1) target[axis] = dynamic;
    return {reshape(x.expr, target), shape};
  }

  Value reduced(const Value& x, int axis) {
    std::vector<int> axes{axis};
    Shape kept;
    for (int other = 0; other < std::ssize(x.shape); ++other) {
      if (other == axis) continue;
      random_.chance(0.3) ? axes.push_back(other) : kept.push_back(x.shape[other]);
    }
    const Reduction mode =
        random_.pick({Reduction::mean, Reduction::max, Reduction::min, Reduction::amax, Reduction::mean});
    if (random_.chance(0.6)) return {x.expr - 0.5 * reduce(x.expr, mode, axes, true), x.shape};
    return {reduce(x.expr, mode, axes), kept};
  }

  Random random_;
  bool dynamic_;
  std::vector<Value> values_;
};

class RandomGraphs : public testing::TestWithParam<int> {
 protected:
  /// --gtest_repeat with --gtest_shuffle tries further seeds.
  static int seed() {
    return GetParam() + (GTEST_FLAG_GET(shuffle) ? 24 * testing::UnitTest::GetInstance()->random_seed() : 0);
  }
};
INSTANTIATE_TEST_SUITE_P(, RandomGraphs, testing::Range(0, 24));

TEST_P(RandomGraphs, MatchTheReference) {
  const RandomGraph random(seed());
  EXPECT_TRUE(matches_reference(lazily(random.graph), random.inputs))
      << random.graph.outputs().back().value.to_string();
}

TEST_P(RandomGraphs, SurviveSaving) {
  const Graph graph = RandomGraph(seed()).graph, other = RandomGraph(seed() + 1).graph;
  EXPECT_EQ(graph.key(), RandomGraph(seed()).graph.key());
  EXPECT_NE(graph.key(), other.key());
  for (const Graph& own : {graph, graph.for_training({"x0"}), graph.backward({"x0"}, {"y0"})})
    EXPECT_TRUE(survives_saving(own));
}

TEST_P(RandomGraphs, HaveGradientsThatDo) {
  RandomGraph random(seed());
  std::vector<Binding> shapes;
  for (const Graph::Named& input : random.graph.inputs())
    shapes.emplace_back(input.name, Tensor(nullptr, input.value.dtype(), random.inputs.tensors[input.name].shape));
  const std::vector<Dims> outputs = lazily(random.graph).output_shapes(shapes);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const std::string& name = random.graph.outputs()[i].name;
    random.inputs.tensors[name] = random.inputs.tensors["grad_" + name] = {outputs[i]};
  }
  EXPECT_TRUE(matches_reference(lazily(random.graph.backward({"x0"}, {"y0"})), random.inputs))
      << random.graph.outputs().back().value.to_string();
}

}  // namespace
}  // namespace warploom::test
