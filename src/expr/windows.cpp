#include "expr/windows.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"

namespace warploom {
namespace {

using Gradients = std::vector<std::optional<Expr>>;

constexpr int kFirstPosition = 2;
/// So many taps are written out, and fuse with anything. More take a reduction.
constexpr std::int64_t kMostUnrolled = 32;

Indices tap_counts(const Slides& slides) {
  Indices counts;
  for (const Slide& slide : slides) counts.emplace_back(slide.size);
  return counts;
}

/// How many windows may cover one position.
std::int64_t overlaps(const Slide& slide) { return std::min(slide.size, divide_up(slide.span(), slide.stride)); }

}  // namespace

Expr windows(const Expr& x, const Slides& slides, double fill) {
  Expr::Node node = view_of(x, "window", shape_of(x));
  node.value = fill;
  node.source = coordinates_for(x.rank());
  const Indices counts = tap_counts(slides), tap = delinearise(Index::coordinate(x.rank()), counts);
  for (std::size_t i = 0; i < slides.size(); ++i) {
    const Slide& slide = slides[i];
    const Index length = node.shape[kFirstPosition + i];
    const std::int64_t least = slide.span() - slide.before - slide.after;
    if (least > 0 && !equate(node, greatest(length, least), length))
      reject("a window spans {} positions, and the input has {} with its padding", slide.span(),
             length.number() + slide.before + slide.after);
    node.shape[kFirstPosition + i] = (length + (slide.stride - least)) / slide.stride;
    Index& place = node.source[kFirstPosition + i];
    place = place * slide.stride + tap[i] * slide.dilation - slide.before;
    if (slide.before + slide.after > 0) node.bounds.emplace_back(place, length);
  }
  node.shape.push_back(product(counts));
  node.rule = [slides](const Expr& y, const Expr& g) -> Gradients {
    return {overlap_add(g, slides, shape_of(y.node().operands[0]))};
  };
  return make_expr(std::move(node));
}

Expr overlap_add(const Expr& taps, const Slides& slides, const Indices& shape) {
  Indices counts, tap;
  for (const Slide& slide : slides) counts.emplace_back(overlaps(slide));
  Expr::Node node = view_of(taps, "window", shape);
  node.shape.push_back(product(counts));
  node.source = coordinates_for(shape.size());
  const Indices candidate = delinearise(Index::coordinate(static_cast<int>(shape.size())), counts);
  for (std::size_t i = 0; i < slides.size(); ++i) {
    const Slide& slide = slides[i];
    const Index padded = node.source[kFirstPosition + i] + slide.before, outputs = shape_of(taps)[kFirstPosition + i];
    // The candidates are the taps or the windows, whichever are fewer.
    if (overlaps(slide) == slide.size) {
      const Index start = padded - candidate[i] * slide.dilation;
      node.bounds.emplace_back(start, outputs * slide.stride);
      node.bounds.emplace_back(start % slide.stride, 1);
      node.source[kFirstPosition + i] = start / slide.stride;
      tap.push_back(candidate[i]);
    } else {
      const Index offset = padded % slide.stride + candidate[i] * slide.stride;
      node.source[kFirstPosition + i] = padded / slide.stride - candidate[i];
      node.bounds.emplace_back(node.source[kFirstPosition + i], outputs);
      node.bounds.emplace_back(offset, slide.span());
      node.bounds.emplace_back(offset % slide.dilation, 1);
      tap.push_back(offset / slide.dilation);
    }
  }
  node.source.push_back(linearise(tap, tap_counts(slides)));
  const auto rule = [slides](const Expr& /*y*/, const Expr& g) { return Gradients{std::nullopt, windows(g, slides)}; };
  return with_gradient(over_taps(make_expr(std::move(node)), Fold::sum), {taps}, rule, true);
}

Expr over_taps(const Expr& x, Fold mode) {
  const int last = x.rank() - 1;
  const std::int64_t count = shape_of(x).back().number();
  Expr total = count > kMostUnrolled ? fold(x, mode, last_blocks(x, 1, 0)) : narrow(x, last, 0, 1);
  for (int tap = 1; count <= kMostUnrolled && tap < count; ++tap) total = combine(mode, total, narrow(x, last, tap, 1));
  total = reshape_to(total, Indices(shape_of(x).begin(), shape_of(x).end() - 1));
  if (mode != Fold::sum) return total;
  // Derived through the slices, each tap's gradient would be padded with zeros and all of them added.
  return with_gradient(total, {x}, [](const Expr& y, const Expr& g) {
    Indices shape = shape_of(g);
    shape.emplace_back(1);
    return Gradients{std::nullopt, broadcast(reshape_to(g, shape), y.node().operands[1])};
  });
}

Expr padded_to_multiple(const Expr& x, std::int64_t multiple) {
  const std::int64_t length = shape_of(x).back().number();
  if (length % multiple == 0) return x;
  Expr::Node node = view_of(x, "padding", shape_of(x));
  node.shape.back() = round_up(length, multiple);
  node.source = coordinates_for(x.rank());
  node.bounds = {{node.source.back(), length}};
  node.rule = [length](const Expr& /*y*/, const Expr& g) -> Gradients { return {narrow(g, g.rank() - 1, 0, length)}; };
  return make_expr(std::move(node));
}

}  // namespace warploom
