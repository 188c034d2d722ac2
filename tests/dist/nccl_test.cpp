// The NCCL transport, on the simulator's NCCL. tests/python/test_distributed.py has the real one.

#include "support/support.hpp"
#include "warploom/distributed.hpp"

namespace warploom::test {
namespace {

class Nccl : public testing::Test {
 protected:
  void SetUp() override {
#ifdef WARPLOOM_SIMULATED_NCCL
    if (gpu_info(gpu()).name.starts_with("simulated"))
      return static_cast<void>(setenv("WARPLOOM_NCCL", WARPLOOM_SIMULATED_NCCL, 1));
#endif
    GTEST_SKIP() << "needs the simulator and nccl.h";
  }
};

TEST_F(Nccl, OneRankFromTheCallersCommunicator) {
  int state = 0;  // All that the simulator's communicator holds.
  const Communicator ranks(reinterpret_cast<ncclComm*>(&state));
  const Array x(f32, {2, 2}, std::vector<double>{1, 2, 3, 4}, gpu()), of_x(f32, {2, 2}, gpu()),
      of_weight(f32, {2, 2}, gpu());
  all_gather_linear_backward(ranks, {of_x, of_weight}, x, x, x);
  ranks.synchronize();
  EXPECT_EQ(of_x.values(), (std::vector<double>{7, 10, 15, 22}));
  EXPECT_EQ(of_weight.values(), (std::vector<double>{10, 14, 14, 20}));
}

TEST_F(Nccl, ARankThatNeverComesIsAnError) {
  const auto join = [] { Communicator(Communicator::new_id(), 0, 2, gpu(), {.timeout_seconds = 0.05}); };
  EXPECT_TRUE(fails_with("did not answer in 0.05 s", join, ErrorKind::driver));
  EXPECT_TRUE(fails_with("the id has 2 bytes", [] { Communicator("id", 0, 1, gpu()); }));
}

TEST_F(Nccl, AFailureIsThrownByEveryLaterCall) {
  const Communicator ranks(Communicator::new_id(), 0, 1, gpu());
  const Array x(f32, {2}, gpu());
  for (const Transfer::Kind kind : {Transfer::Kind::max, Transfer::Kind::sum})
    EXPECT_TRUE(fails_with(
        "the link broke", [&] { collective(ranks, kind, x, x); }, ErrorKind::driver));
  EXPECT_TRUE(fails_with(
      "the link broke", [&] { ranks.synchronize(); }, ErrorKind::driver));
}

}  // namespace
}  // namespace warploom::test
