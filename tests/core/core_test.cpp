#include <array>
#include <cmath>

#include "core/small_float.hpp"
#include "support/support.hpp"

namespace warploom::test {
namespace {

TEST(SmallFloat, KnownValues) {
  EXPECT_EQ(kFloat16.encode(1), 0x3c00U);
  EXPECT_EQ(kFloat16.encode(65519), 0x7bffU);
  EXPECT_EQ(kFloat16.encode(65520), 0x7c00U);
  EXPECT_EQ(kFloat16.encode(-0x1p-24), 0x8001U);
  EXPECT_EQ(kFloat16.encode(1e300), 0x7c00U);
  EXPECT_EQ(kBfloat16.encode(-INFINITY), 0xff80U);
  EXPECT_EQ(kBfloat16.decode(0x4049), 3.140625);
  EXPECT_TRUE(std::isnan(kBfloat16.decode(kBfloat16.encode(NAN))));
}

TEST(SmallFloat, EveryCodeRoundTripsAndEveryTieGoesToEven) {
  for (const SmallFloat format : {kFloat16, kBfloat16}) {
    for (std::uint32_t code = 0; std::isfinite(format.decode(code + 1)); ++code) {
      const double value = format.decode(code), tie = (value + format.decode(code + 1)) / 2;
      ASSERT_EQ(format.encode(value), code);
      ASSERT_EQ(format.encode(-value), code | 0x8000);
      ASSERT_EQ(format.encode(tie), code + code % 2);
      ASSERT_EQ(format.encode(std::nextafter(tie, 0.0)), code);
      ASSERT_EQ(format.encode(std::nextafter(tie, HUGE_VAL)), code + 1);
    }
  }
}

TEST(Tensor, Views) {
  std::array<float, 24> storage{};
  const Tensor tensor(storage.data(), f32, {2, 3, 4});
  EXPECT_EQ(tensor.strides(), (Dims{12, 4, 1}));
  EXPECT_EQ(tensor.transpose(0, -1).strides(), (Dims{1, 4, 12}));
  EXPECT_EQ(tensor.slice(1, 1, 3).data(), &storage[4]);
  EXPECT_EQ(tensor.select(1, 2).shape(), (Dims{2, 4}));
  EXPECT_EQ(tensor.unsqueeze(1).shape(), (Dims{2, 1, 3, 4}));
  EXPECT_EQ(to_string(tensor), "float32 [2, 3, 4] on cpu");
}

TEST(Tensor, RefusesWhatCannotExist) {
  EXPECT_TRUE(fails_with("negative size", [] { Tensor(nullptr, f32, {2, -1}); }));
  EXPECT_TRUE(fails_with("2^59", [] { Tensor(nullptr, f32, {1LL << 40, 1LL << 40}); }));
  EXPECT_TRUE(fails_with("differ in length", [] { Tensor(nullptr, f32, {2, 2}, Dims{1}); }));
  EXPECT_TRUE(fails_with("the limit is 8", [] { Dims({1, 1, 1, 1, 1, 1, 1, 1, 1}); }));
  EXPECT_TRUE(fails_with("1:5 is not a range", [] { Tensor(nullptr, f32, {4}).slice(0, 1, 5); }));
  EXPECT_TRUE(fails_with("axis 2", [] { Tensor(nullptr, f32, {4, 4}).transpose(0, 2); }));
}

}  // namespace
}  // namespace warploom::test
