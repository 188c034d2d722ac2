#pragma once

#include "device/base.cuh"

// Asynchronous products that a warpgroup performs: d[64 x N] = a[64 x 16] b[16 x N], plus d if `accumulate`.
namespace warploom::device::ptx {

/// Goes before a product whose registers other instructions have touched.
WL_DEVICE void fence_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
WL_DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most `kPending` committed groups are unfinished.
template <int kPending>
WL_DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Stops the compiler from moving a use of the register across a wait or a fence. Emits nothing.
WL_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
WL_DEVICE void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
WL_DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

template <int N>
struct Wgmma;
// These are in wgmma_shared.cuh and wgmma_bytes.cuh.
template <int N, class Sum>
struct SharedWgmma;
template <int N, class Sum>
struct ByteWgmma;

// Inline assembly cannot loop over operands, so each width extends the lists of the width before it.
// clang-format off
#define WL_SUM(i) "+f"(d[i])
#define WL_EIGHT(i) WL_SUM(i), WL_SUM((i) + 1), WL_SUM((i) + 2), WL_SUM((i) + 3), WL_SUM((i) + 4), WL_SUM((i) + 5), WL_SUM((i) + 6), WL_SUM((i) + 7)
#define WL_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define WL_NAMES_32 WL_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define WL_NAMES_48 WL_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define WL_NAMES_64 WL_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define WL_NAMES_80 WL_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define WL_NAMES_96 WL_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define WL_NAMES_112 WL_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define WL_NAMES_128 WL_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define WL_NAMES_144 WL_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define WL_NAMES_160 WL_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define WL_NAMES_176 WL_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define WL_NAMES_192 WL_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define WL_NAMES_208 WL_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define WL_NAMES_224 WL_NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define WL_NAMES_240 WL_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define WL_NAMES_256 WL_NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define WL_VALUES_16 WL_EIGHT(0)
#define WL_VALUES_32 WL_VALUES_16, WL_EIGHT(8)
#define WL_VALUES_48 WL_VALUES_32, WL_EIGHT(16)
#define WL_VALUES_64 WL_VALUES_48, WL_EIGHT(24)
#define WL_VALUES_80 WL_VALUES_64, WL_EIGHT(32)
#define WL_VALUES_96 WL_VALUES_80, WL_EIGHT(40)
#define WL_VALUES_112 WL_VALUES_96, WL_EIGHT(48)
#define WL_VALUES_128 WL_VALUES_112, WL_EIGHT(56)
#define WL_VALUES_144 WL_VALUES_128, WL_EIGHT(64)
#define WL_VALUES_160 WL_VALUES_144, WL_EIGHT(72)
#define WL_VALUES_176 WL_VALUES_160, WL_EIGHT(80)
#define WL_VALUES_192 WL_VALUES_176, WL_EIGHT(88)
#define WL_VALUES_208 WL_VALUES_192, WL_EIGHT(96)
#define WL_VALUES_224 WL_VALUES_208, WL_EIGHT(104)
#define WL_VALUES_240 WL_VALUES_224, WL_EIGHT(112)
#define WL_VALUES_256 WL_VALUES_240, WL_EIGHT(120)

#define WL_WGMMA(N, type, flag, rest) \
  "{.reg .pred p; setp.ne.b32 p, %" #flag ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." type "." type " {" WL_NAMES_##N "}, " rest ";}"
#define WL_FOR_TYPE(N, flag, rest, ...) \
  if constexpr (kSame<T, bf16>) asm volatile(WL_WGMMA(N, "bf16", flag, rest) : WL_VALUES_##N : "r"(int{accumulate}), __VA_ARGS__); \
  else asm volatile(WL_WGMMA(N, "f16", flag, rest) : WL_VALUES_##N : "r"(int{accumulate}), __VA_ARGS__)

// The numbers after N are those of the operands that follow the accumulators.
#define WL_DEFINE_WGMMA(N, n0, n1, n2, n3, n4, n5, n6) \
  template <> struct Wgmma<N> { \
    template <class T, bool kTransposeB, bool kTransposeA = false> static WL_DEVICE void issue(float (&d)[(N) / 2], u64 a, u64 b, bool accumulate) { \
      WL_FOR_TYPE(N, n0, "%" #n1 ", %" #n2 ", p, 1, 1, %" #n3 ", %" #n4, "l"(a), "l"(b), "n"(int{kTransposeA}), "n"(int{kTransposeB})); \
    } \
    template <class T, bool kTransposeB> static WL_DEVICE void issue(float (&d)[(N) / 2], const u32 (&a)[4], u64 b, bool accumulate) { \
      WL_FOR_TYPE(N, n0, "{%" #n1 ", %" #n2 ", %" #n3 ", %" #n4 "}, %" #n5 ", p, 1, 1, %" #n6, \
                  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kTransposeB})); \
    } \
  };

WL_DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
WL_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
WL_DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
WL_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
WL_DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
WL_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
WL_DEFINE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
WL_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
WL_DEFINE_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
WL_DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
WL_DEFINE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
WL_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
WL_DEFINE_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
WL_DEFINE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
WL_DEFINE_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
WL_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace warploom::device::ptx
