#include "named/named_check.hpp"

namespace warploom::test {
namespace {

class EveryActivation : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(, EveryActivation, testing::Range(0, 4));

TEST_P(EveryActivation, ForwardAndBackward) {
  // Rows of one magnitude each, so that an error in the tails shows.
  const Feed x{{28, 144}, [](const Dims& at) {
                 return 0.4 * static_cast<double>(at[0]) - 5.5 + static_cast<double>(at[1]) / 400;
               }};
  for (const DType dtype : {f16, f32}) {
    const bool gated = dtype == f16;
    const GraphInputs inputs{
        .tensors = {{"x", x}, {"grad", {{28, gated ? 72 : 144}}}}, .tolerance = 5e-6, .floor = 1e-3};
    EXPECT_TRUE((NamedCase{{"activate", GetParam(), gated}, {{"x", dtype}}, {{"out"}}, inputs}.passes_in(1)));
    EXPECT_TRUE((NamedCase{{"activate_backward", GetParam(), gated}, {{"x", dtype}, {"grad", dtype}}, {{"out"}}, inputs}
                     .passes_in(1)));
  }
}

TEST(Activation, GradientWithCastTransposeAndBiasGradient) {
  for (const bool gated : {false, true}) {
    const NamedCase test{
        {"activate_backward", 1, gated, false, Quantization{QuantizedFormat::e5m2}},
        {{"x", bf16}, {"grad", bf16}, {"given_scale", f32}},
        {{"data"}, {"transposed_data"}, {"amax"}, {"scales"}, {"column_sums", f32}},
        {.tensors = {{"x", {{2, 72, 144}}}, {"grad", {{2, 72, gated ? 72 : 144}}}, {"given_scale", {{1}}}},
         .tolerance = 1e-5}};
    EXPECT_TRUE(test.passes_in(3));
  }
}

}  // namespace
}  // namespace warploom::test
