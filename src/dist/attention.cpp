// Attention over keys that several ranks hold.
#include "dist/step.hpp"
#include "warploom/distributed.hpp"

namespace warploom {
namespace {

using namespace dist;
using enum Transfer::Kind;

/// Merging rounds each time, so results stay in this type until the last.
DType wide_type(const Tensor& x) { return std::max(x.dtype(), f32); }

struct Range {
  std::int64_t begin, end;

  Tensor of(const Tensor& x, int axis = 1) const { return x.slice(axis, begin, end); }
  AttentionState of(const AttentionState& state) const { return {of(state.out), of(state.lse, 2)}; }
  /// Row-major room for so many positions.
  Tensor packed(const Tensor& room) const { return viewed(room, resized(room.shape(), 1, end - begin)); }
};

/// What one rank's queries see of a rank's keys.
struct Meeting {
  Range queries, keys;
  bool causal;
};

struct Pair {
  Tensor k, v;
};

/// Keys and values go round the ranks, one turn ahead of their use.
class Ring {
 public:
  Ring(const Communicator& ranks, const char* name, const AttentionState& result, const Tensor& q, const Tensor& k,
       const Tensor& v, const RingOptions& options, Stream stream)
      : step(ranks, name, q, checked_terms(name, result, q, k, v, options), stream),
        options_(options),
        length_(q.size(1)),
        rooms_{Pair{step.staged_copy(k), step.staged_copy(v)}, Pair{step.stage_like(k), step.stage_like(v)}} {
    step.share_multiprocessors();
  }

  /// An earlier rank's first run is before both of ours, and its second after both. A later rank's are between them.
  Meeting meeting(int asker, int owner) const {
    const Range all{0, length_}, first{0, length_ / 2}, second{length_ / 2, length_};
    if (!options_.causal || asker == owner) return {all, all, options_.causal};
    return owner < asker ? Meeting{all, first, false} : Meeting{second, all, false};
  }

  void for_each_turn(const std::function<void(int turn, const Meeting&, const Pair&, AttentionOptions)>& work) const {
    for (int turn = 0; turn < step.size(); ++turn) {
      const Pair &held = rooms_[turn % 2], &next = rooms_[1 - turn % 2];
      Pending pending = turn + 1 < step.size() ? exchanged(next, held, step.peer(1), step.peer(-1)) : Pending();
      const Meeting met = meeting(step.rank(), step.peer(-turn));
      work(turn, met, {met.keys.of(held.k), met.keys.of(held.v)},
           {.causal = met.causal,
            .scale = options_.scale,
            .softcap = options_.softcap,
            .deterministic = options_.deterministic});
      pending.wait();
    }
  }

  Pending exchanged(const Pair& out, const Pair& in, int to, int from) const {
    return step.start({{exchange, out.k, in.k, to, from}, {exchange, out.v, in.v, to, from}});
  }

  Step step;

 private:
  static std::string checked_terms(const char* name, const AttentionState& result, const Tensor& q, const Tensor& k,
                                   const Tensor& v, const RingOptions& options) {
    if (q.rank() != 4 || k.rank() != 4 || v.rank() != 4 || !is_floating(q.dtype()) || k.size(1) != q.size(1) ||
        v.size(1) != q.size(1) || (options.causal && q.size(1) % 2 != 0)) {
      reject(
          "{}: q is {}, k is {} and v is {}; expected floating [batch, position, head, channel] of one length, which "
          "is "
          "even if causal",
          name, terms_of(q), terms_of(k), terms_of(v));
    }
    const AttentionShapes shapes = attention_shapes(q, v);
    expect_shape(name, "out", result.out, shapes.out);
    expect_shape(name, "lse", result.lse, shapes.statistics);
    return fmt::format("{}, {} and {}{}", terms_of(q), terms_of(k), terms_of(v), options.causal ? ", causal" : "");
  }

  RingOptions options_;
  std::int64_t length_;
  std::array<Pair, 2> rooms_;
};

void copy_state(const Step& step, const AttentionState& to, const AttentionState& from) {
  step.copy(to.out, from.out);
  step.copy(to.lse, from.lse);
}

}  // namespace

void merge_attention(const Communicator& ranks, const AttentionState& merged, const AttentionState& own,
                     Stream stream) {
  constexpr const char* kName = "merge_attention";
  const AttentionShapes shapes = attention_shapes(own.out, own.out);
  expect_shape(kName, "lse", own.lse, shapes.statistics);
  expect_shape(kName, "the merged output", merged.out, shapes.out);
  expect_shape(kName, "the merged lse", merged.lse, shapes.statistics);
  if (own.out.rank() == 3)
    return merge_attention(ranks, {merged.out.unsqueeze(0), merged.lse.unsqueeze(0)},
                           {own.out.unsqueeze(0), own.lse.unsqueeze(0)}, stream);
  Step step(ranks, kName, own.out, terms_of(own.out), stream);
  // A queue of states along the batch axis. One launch merges its first half with its second, and adds those at the
  // end.
  const std::int64_t batch = own.out.size(0), count = step.size(), room = (2 * count - 1) * batch;
  const Tensor outs = step.stage(wide_type(own.out), resized(shapes.out, 0, room)),
               lses = step.stage(shapes.statistics_type, resized(shapes.statistics, 0, room));
  const auto states = [&](std::int64_t first, std::int64_t number) {
    const Range range{first * batch, (first + number) * batch};
    return AttentionState{range.of(outs, 0), range.of(lses, 0)};
  };
  const AttentionState mine = states(step.rank(), 1), all = states(0, count);
  copy_state(step, mine, own);
  step.start({{all_gather, all.out, mine.out}, {all_gather, all.lse, mine.lse}}).wait();
  std::int64_t head = 0;
  for (std::int64_t tail = count; tail - head > 1;) {
    const std::int64_t half = (tail - head) / 2;
    merge_attention(states(tail, half), states(head, half), states(head + half, half), stream);
    head += 2 * half, tail += half;
  }
  copy_state(step, merged, states(head, 1));
}

void ring_attention(const Communicator& ranks, const AttentionState& result, const Tensor& q, const Tensor& k,
                    const Tensor& v, const RingOptions& options, Stream stream) {
  Ring ring(ranks, "ring_attention", result, q, k, v, options, stream);
  Step& step = ring.step;
  const auto wide_state = [&] {
    return AttentionState{step.stage(wide_type(q), result.out.shape()), step.stage(wide_type(q), result.lse.shape())};
  };
  const Tensor narrow = step.stage(q.dtype(), result.out.shape());
  const AttentionState part = wide_state();
  std::array<AttentionState, 2> totals{wide_state(), wide_state()};
  // Each half of the queries is in whichever of the totals it was last merged into.
  const std::array<Range, 2> halves{{{0, q.size(1) / 2}, {q.size(1) / 2, q.size(1)}}};
  std::array<int, 2> latest{};
  ring.for_each_turn([&](int turn, const Meeting& met, const Pair& keys, AttentionOptions own) {
    const AttentionState into = met.queries.of(turn == 0 ? totals[0] : part);
    own.lse = into.lse;
    attention(met.queries.of(narrow), met.queries.of(q), keys.k, keys.v, own, stream);
    step.copy(into.out, met.queries.of(narrow));
    for (int i = met.queries.begin == 0 ? 0 : 1; turn > 0 && i < 2; ++i) {
      latest[i] = 1 - latest[i];
      merge_attention(halves[i].of(totals[latest[i]]), halves[i].of(totals[1 - latest[i]]), halves[i].of(part), stream);
    }
  });
  for (const int i : {0, 1}) copy_state(step, halves[i].of(result), halves[i].of(totals[latest[i]]));
}

void ring_attention_backward(const Communicator& ranks, const Tensor& grad_q, const Tensor& grad_k,
                             const Tensor& grad_v, const Tensor& grad, const AttentionState& result, const Tensor& q,
                             const Tensor& k, const Tensor& v, const RingOptions& options, Stream stream) {
  constexpr const char* kName = "ring_attention_backward";
  expect_shape(kName, "grad", grad, result.out.shape());
  expect_shape(kName, "grad_q", grad_q, q.shape());
  expect_shape(kName, "grad_k", grad_k, k.shape());
  expect_shape(kName, "grad_v", grad_v, v.shape());
  Ring ring(ranks, kName, result, q, k, v, options, stream);
  Step& step = ring.step;
  const auto pair = [&](DType dtype) { return Pair{step.stage(dtype, k.shape()), step.stage(dtype, v.shape())}; };
  const Tensor of_q = step.stage_like(q), total_q = step.stage(wide_type(q), q.shape());
  const Pair totals = pair(wide_type(q)), arriving = pair(q.dtype());
  const std::array<Pair, 2> leaving{pair(q.dtype()), pair(q.dtype())};
  // The gradients of a rank's keys go straight back to it, under the next turn's work.
  Pending returning;
  std::optional<Range> expected;
  const auto receive = [&] {
    returning.wait();
    if (!expected) return;
    step.add(expected->of(totals.k), expected->packed(arriving.k));
    step.add(expected->of(totals.v), expected->packed(arriving.v));
  };
  ring.for_each_turn([&](int turn, const Meeting& met, const Pair& keys, AttentionOptions own) {
    const Pair part{met.keys.packed(leaving[turn % 2].k), met.keys.packed(leaving[turn % 2].v)};
    const Range& rows = met.queries;
    own.lse = rows.of(result).lse;
    attention_backward({rows.of(of_q), part.k, part.v}, rows.of(grad), rows.of(result.out), rows.of(q), keys.k, keys.v,
                       own, stream);
    if (turn == 0) return step.copy(total_q, of_q), step.copy(totals.k, part.k), step.copy(totals.v, part.v);
    step.add(rows.of(total_q), rows.of(of_q));
    receive();
    expected = ring.meeting(step.peer(turn), step.rank()).keys;
    returning = ring.exchanged({expected->packed(arriving.k), expected->packed(arriving.v)}, part, step.peer(-turn),
                               step.peer(turn));
  });
  step.copy(grad_q, total_q);
  receive();
  step.copy(grad_k, totals.k);
  step.copy(grad_v, totals.v);
}

}  // namespace warploom
