#include "support/buffer.hpp"

#include <cmath>
#include <cstring>
#include <numeric>

namespace warploom::test {
namespace {

std::byte* element(const Tensor& flat, std::int64_t index) {
  return static_cast<std::byte*>(flat.data()) + index * size_of(flat.dtype());
}

}  // namespace

Buffer::Buffer(DType dtype, const Dims& shape, const Filler& filler, const Layout& layout)
    : shape_(shape), strides_(shape) {
  std::vector<int> order = layout.order;
  if (order.empty()) {
    order.resize(shape.size());
    std::iota(order.begin(), order.end(), 0);
  }
  std::int64_t size = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    strides_[*axis] = size;
    size = size * shape[*axis] + (axis == order.rbegin() ? layout.padding : 0);
  }
  start_ = layout.offset;
  if (const int axis = layout.reversed_axis; axis >= 0 && size > 0) {
    start_ += (shape[axis] - 1) * strides_[axis];
    strides_[axis] = -strides_[axis];
  }
  host_ = Array(dtype, {size + std::int64_t{2} * layout.offset});
  std::fill(element(host_, 0), element(host_, host_.element_count()), std::byte{0xff});
  if (filler)
    for_each_element(
        [&](const Dims& index, std::int64_t at) { store_element(dtype, element(host_, at), filler(index)); });
}

void Buffer::for_each_element(const std::function<void(const Dims&, std::int64_t)>& visit) const {
  Dims index = shape_;
  const std::int64_t count = Tensor(nullptr, u8, shape_).element_count();
  for (std::int64_t flat = 0; flat < count; ++flat) {
    std::int64_t at = start_, rest = flat;
    for (int axis = shape_.size() - 1; axis >= 0; rest /= shape_[axis--]) {
      index[axis] = rest % shape_[axis];
      at += index[axis] * strides_[axis];
    }
    visit(index, at);
  }
}

Tensor Buffer::on(Side side) {
  std::optional<Array>& copy = side == Side::device ? device_ : on_cpu_;
  if (!copy) {
    copy = side == Side::device                                ? host_.to(gpu())
           : side == Side::exact && is_floating(host_.dtype()) ? Array(f64, host_.shape(), host_.values())
                                                               : host_.to(cpu);
  }
  return {element(*copy, start_), copy->dtype(), shape_, strides_, copy->device()};
}

std::vector<double> Buffer::values(Side side) {
  on(side);
  const std::vector<double> flat = (side == Side::device ? device_ : on_cpu_)->values();
  std::vector<double> result;
  for_each_element([&](const Dims& /*index*/, std::int64_t at) { result.push_back(flat[at]); });
  return result;
}

testing::AssertionResult Buffer::guards_intact() const {
  if (!device_ || host_.element_count() == 0) return testing::AssertionSuccess();
  const Array now = device_->to(cpu);
  const int bytes = size_of(host_.dtype());
  for_each_element(
      [&](const Dims& /*index*/, std::int64_t at) { std::memcpy(element(now, at), element(host_, at), bytes); });
  if (std::memcmp(now.data(), host_.data(), host_.element_count() * bytes) == 0) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "memory around the tensor was overwritten";
}

testing::AssertionResult rows_match(const std::vector<double>& got, const std::vector<double>& want, std::int64_t width,
                                    double tolerance, double floor) {
  if (got.size() != want.size()) return testing::AssertionFailure() << got.size() << " values, not " << want.size();
  int wrong = 0;
  std::string first;
  for (std::int64_t start = 0; start < std::ssize(want); start += width) {
    double error = 0, norm = 0;
    for (std::int64_t i = start; i < start + width; ++i) {
      if (std::isfinite(want[i])) norm += want[i] * want[i];
      if (got[i] != want[i] && !(std::isnan(got[i]) && std::isnan(want[i])))
        error += (got[i] - want[i]) * (got[i] - want[i]);
    }
    const double allowed = norm == 0 && width > 1 ? 0 : tolerance * std::max(std::sqrt(norm), floor);
    if (std::sqrt(error) <= allowed || wrong++ > 0) continue;
    first = fmt::format("row {} has error {:.3g}, over {:.3g}; it starts with {}, not {}", start / width,
                        std::sqrt(error), allowed, got[start], want[start]);
  }
  if (wrong == 0) return testing::AssertionSuccess();
  return testing::AssertionFailure() << wrong << " of " << want.size() / width << " rows are wrong; " << first;
}

}  // namespace warploom::test
