// Moves a block's square of elements one at a time, through shared memory. This serves tiles whose runs are not
// aligned: the threads of a warp then still touch neighbouring addresses.
#pragma once

#include "graph/kernel/thread.cuh"

namespace warploom::device {

/// `Pieces` is that of access.cuh.
template <class Config, class Pieces>
class Staging {
  using Thread = FusedThread<Config>;
  using T = typename Pieces::T;
  static constexpr int kSide = kTileSideThreads * Config::kWidth, kLinesAtOnce = kTileThreads / kSide;

 public:
  /// Where the thread's run number `piece` lies.
  static WL_DEVICE T* run(const Thread& thread, int piece) {
    const int down = thread.down() * Config::kWidth, across = thread.across() * Config::kWidth;
    return Pieces::kRunsDown ? &lines()[across + piece][down] : &lines()[down + piece][across];
  }

  static WL_DEVICE void fill(const Thread& thread) {
    constexpr int kInFlight = kSide / kLinesAtOnce / 2;
    __syncthreads();
    WL_NO_UNROLL for (int first = 0; first < kSide; first += kInFlight * kLinesAtOnce) {
      T elements[kInFlight];
      WL_UNROLL for (int i = 0; i < kInFlight; ++i) {
        const auto place = own_place(thread, first + i * kLinesAtOnce);
        elements[i] = thread.has(place) && Pieces::wanted(place) ? *Pieces::address(place) : T{};
      }
      WL_UNROLL for (int i = 0; i < kInFlight; ++i) own_element(first + i * kLinesAtOnce) = elements[i];
    }
    __syncthreads();
  }

  /// `write` puts the thread's runs in place.
  template <class Write>
  static WL_DEVICE void drain(const Thread& thread, const Write& write) {
    __syncthreads();
    write();
    __syncthreads();
    _Pragma("unroll 8") for (int line = 0; line < kSide; line += kLinesAtOnce) {
      if (const auto place = own_place(thread, line); thread.has(place)) *Pieces::address(place) = own_element(line);
    }
  }

 private:
  static WL_DEVICE auto* lines() {
    return reinterpret_cast<T(*)[kSide + 16 / sizeof(T)]>(&shared_memory<u8>() +
                                                          exchange_bytes(Config::kExchanged, kTileThreads));
  }

  static WL_DEVICE T& own_element(int first_line) {
    return lines()[first_line + threadIdx.x / kSide][threadIdx.x % kSide];
  }

  static WL_DEVICE auto own_place(const Thread& thread, int first_line) {
    const int line = first_line + static_cast<int>(threadIdx.x / kSide), along = static_cast<int>(threadIdx.x % kSide);
    auto place = thread.place();
    place.row += (Pieces::kRunsDown ? along : line) - thread.down() * Config::kWidth;
    place.column += (Pieces::kRunsDown ? line : along) - thread.across() * Config::kWidth;
    return place;
  }
};

}  // namespace warploom::device
