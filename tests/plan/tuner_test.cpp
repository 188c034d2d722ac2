#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <thread>

#include "plan/built_plan.hpp"
#include "plan/store.hpp"
#include "runtime/driver.hpp"
#include "support/buffer.hpp"

namespace warploom::test {
namespace {

namespace fs = std::filesystem;

Array random_array(const Dims& shape, DType dtype = bf16) {
  Random random(3);
  std::vector<double> values(Tensor(nullptr, dtype, shape).element_count());
  for (double& value : values) value = random.normal();
  return {dtype, shape, values, gpu()};
}

/// Its engine copies nothing, the right values, or the right values but one, as its knob says.
class Copy final : public Operation, public Engine {
 public:
  explicit Copy(int rows = 600) : x(random_array({rows})), out(random_array({rows})), spoilt_(random_array({1})) {}

  const Family& family() const override {
    static const Copy engine(1);
    static const std::array<const Engine*, 1> engines{&engine};
    static const Family only{"copy", engines};
    return only;
  }
  Device device() const override { return gpu(); }
  Signature signature() const override { return Signature(0); }
  std::string describe() const override { return "test"; }
  bool empty() const override { return false; }
  void run_reference() const override {}
  std::optional<TuningSizes> tuning_sizes() const override { return TuningSizes{x.size(0), {}}; }
  std::vector<Tensor> results() const override { return {out}; }

  std::string_view name() const override { return "only"; }
  std::optional<std::string> objection(const Operation& /*operation*/, const GpuInfo& /*gpu*/) const override {
    return std::nullopt;
  }
  std::unique_ptr<Launcher> configure(const Operation& /*operation*/, const GpuInfo& /*gpu*/,
                                      Knobs& knobs) const override {
    struct Copier final : Launcher {
      explicit Copier(int chosen) : way(chosen) {}
      std::vector<KernelSource> sources() const override { return {}; }
      std::size_t workspace_size(const Operation& /*operation*/) const override { return way == 3 ? 1024 : 0; }
      void launch(const Operation& operation, std::span<const Kernel> /*kernels*/, void* /*workspace*/,
                  cuda::Stream /*stream*/) const override {
        const auto& copy = static_cast<const Copy&>(operation);
        for (int repeat = 0; way != 1 && repeat < (way == 0 ? 300 : 1); ++repeat)
          driver().copy(copy.out.data(), copy.x.data(), 2 * copy.x.size(0));
        if (way == 2) driver().copy(copy.out.slice(0, 599, 600).data(), copy.spoilt_.data(), 2);
      }
      int way;
    };
    return std::make_unique<Copier>(knobs.choose("way", 0, 0, 3));
  }

  Array x, out;

 private:
  Array spoilt_;
};

class Tuner : public testing::Test {
 protected:
  Tuner() {
    fs::remove_all(folder_);
    use_tuning_store(path_);
  }
  ~Tuner() override {
    fs::remove_all(folder_);
    use_tuning_store("");
  }

  static std::string plan_of(const Operation& operation) { return eager_plan(operation).summary(operation).plan; }
  static std::vector<Survey> tune_copy(const Copy& copy, const TuneOptions& options = {}) {
    return tune([&] { run_eagerly(copy, {}); }, options);
  }
  std::string text() const { return (std::ostringstream() << std::ifstream(path_).rdbuf()).str(); }

  const fs::path folder_ = fs::temp_directory_path() / fmt::format("warploom store {}", getpid()),
                 path_ = folder_ / "new" / "tuning.json";
};

TEST_F(Tuner, RejectsWrongResultsAndKeepsTheFastestRightOne) {
  const Copy copy;
  EXPECT_EQ(plan_of(copy), "only:way=0");
  const Survey survey = tune_copy(copy).at(0);
  std::map<std::string, std::string> rejections;
  for (const Candidate& candidate : survey.candidates) rejections[candidate.plan] = candidate.rejection;
  EXPECT_EQ(rejections, (std::map<std::string, std::string>{{"only:way=0", ""},
                                                            {"only:way=1", "its result is wrong"},
                                                            {"only:way=2", "its result is wrong"},
                                                            {"only:way=3", ""}}));
  EXPECT_EQ(survey.candidates[0].plan, "only:way=3");
  EXPECT_EQ(plan_of(copy), "only:way=3");
  EXPECT_EQ(copy.out.values(), copy.x.values());
}

TEST_F(Tuner, LaterRunsTakeTheNearestRowCount) {
  tune_copy(Copy());
  tune_copy(Copy(2000), {.limits = {.max_workspace = 0}});
  use_tuning_store(path_);
  for (const auto& [rows, way] : {std::pair{200, 3}, {1000, 3}, {1200, 0}, {100, 0}})
    EXPECT_EQ(plan_of(Copy(rows)), fmt::format("only:way={}", way)) << rows;
  EXPECT_TRUE(tune_copy(Copy()).at(0).from_store);
  EXPECT_FALSE(tune_copy(Copy(), {.again = true}).at(0).from_store);
}

TEST_F(Tuner, ResultsHoldOnlyForTheirGpuAndSoftware) {
  tune_copy(Copy());
  const std::string tuned = text();
  for (const std::string_view field : {"\"gpu\":\"", "\"software\":\"", "\"plan\":\"only:way=3"}) {
    std::ofstream(path_) << std::string(tuned).insert(tuned.find(field) + field.size(), "9");
    use_tuning_store(path_);
    EXPECT_EQ(plan_of(Copy()), "only:way=0") << field;
  }
}

TEST_F(Tuner, AStoreThatCannotBeReadIsNeverOverwritten) {
  tune_copy(Copy());
  const std::string whole = text();
  for (const auto& [content, cause] :
       {std::pair<std::string, const char*>{whole.substr(0, whole.size() / 2), "parse error"},
        {R"({"format": "warploom tuning store", "version": 2})", "its version is 2"},
        {"[1, 2]", "another kind of file"},
        {std::string(100'000, '['), "nested too deeply"}}) {
    std::ofstream(path_) << content;
    EXPECT_TRUE(fails_with(cause, [&] { tune_copy(Copy(700)); }));
    EXPECT_EQ(text(), content);
  }
}

TEST_F(Tuner, ADamagedStoreIsReadOrRefused) {
  tune_copy(Copy());
  const std::string whole = text();
  Random random(8);
  int refused = 0;
  for (int round = 0; round < 500; ++round) {
    std::ofstream(path_) << random.damaged(whole);
    refused += fails_with(path_.string(), [&] { use_tuning_store(path_); }) ? 1 : 0;
    EXPECT_LE(stored_choices(Copy()).size(), 2);
  }
  EXPECT_GT(refused, 250);
}

TEST_F(Tuner, WritersAtOnceAndKilledOnesLoseNothing) {
  const auto add = [](int rows) {
    store_survey({"copy (test)", rows, {0, 0, 0, 0}, {"only:way=0"}, {{"only:way=3"}}}, gpu());
  };
  add(1);
  std::vector<pid_t> children;
  for (int child = 0; child < 5; ++child) {
    if (children.emplace_back(fork()) != 0) continue;
    for (int i = 0; child == 0 || i < 10; ++i) add(child == 0 ? 2 : 100 * child + i);
    _exit(0);
  }
  for (int child = 4; child >= 0; --child) {
    if (child == 0) kill(children[0], SIGKILL);
    waitpid(children[child], nullptr, 0);
  }
  add(2);
  EXPECT_EQ(std::ranges::count(text(), '\n'), 2 + 2 + 40);
}

TEST_F(Tuner, TunesAProductThatAccumulates) {
  const Array x = random_array({3, 128}), weight = random_array({64, 128}), out = random_array({3, 64}, f32),
              expected = out.to(cpu);
  linear(expected, Tensor(x.to(cpu)), Tensor(weight.to(cpu)), {.residual = expected});
  const auto call = [&] { linear(out, Tensor(x), Tensor(weight), {.residual = out}); };
  const Survey survey = tune(call, {.limits = PlanOptions::parse("skinny")}).at(0);
  EXPECT_GE(survey.candidates.size(), 3);
  for (const Candidate& candidate : survey.candidates)
    EXPECT_TRUE(candidate.rejection.empty() && candidate.microseconds > 0) << candidate.plan;
  const std::vector<double> got = out.values(), wanted = expected.values();
  for (std::size_t i = 0; i < got.size(); ++i) ASSERT_NEAR(got[i], wanted[i], 1e-4);
  EXPECT_TRUE(tune([&] { linear(out, Tensor(x), Tensor(weight), {.batch_invariant = true}); }).empty());
}

TEST_F(Tuner, TunesAttentionToo) {
  const Array q = random_array({1, 64, 1, 16}), out = random_array({1, 64, 1, 16});
  const Survey survey = tune([&] { attention(out, q, q, q); }, {.limits = PlanOptions::parse("portable")}).at(0);
  EXPECT_GE(survey.candidates.size(), 2);
  for (const Candidate& candidate : survey.candidates) EXPECT_EQ(candidate.rejection, "") << candidate.plan;
  EXPECT_NE(text().find("attention ("), std::string::npos);
}

TEST_F(Tuner, TunesFusedKernelsToo) {
  const Array x = random_array({4, 512}), out = random_array({4, 512});
  const auto call = [&] { rms_norm(out, x, std::nullopt); };
  call();
  const std::vector<double> untuned = out.values();
  const Survey survey =
      tune(call, {.limits = PlanOptions::parse(
                      "fused:waves=0,recompute=0,shared_first=0,resident_blocks=1,row_thread_bits=9,thread_bits=7")})
          .at(0);
  EXPECT_EQ(survey.candidates.size(), 5);
  for (const Candidate& candidate : survey.candidates) EXPECT_EQ(candidate.rejection, "") << candidate.plan;
  call();
  EXPECT_TRUE(rows_match(out.values(), untuned, 512, 0x1p-8, 1));
  const PlanScope scope("graph", PlanOptions::parse("fused:vectors=33"));
  EXPECT_TRUE(fails_with("vectors is 33", call));
}

TEST(PlanLimits, HoldForEveryCandidateAndCall) {
  const Array x = random_array({40, 1024}), weight = random_array({32, 1024}), out = random_array({40, 32}, f32);
  const auto call = [&] { linear(out, Tensor(x), Tensor(weight)); };
  call();
  const std::vector<double> unlimited = out.values();
  const PlanOptions limits{.max_workspace = 0, .max_shared_bytes = 40 << 10, .max_multiprocessors = 2};
  const Survey survey = list_plans(call, {.engine = "skinny", .max_workspace = 0}).at(0);
  for (const Candidate& candidate : survey.candidates)
    EXPECT_TRUE(candidate.workspace_size == 0 && !candidate.knobs.empty()) << candidate.plan;
  for (const std::string engine : {"", "portable"}) {
    PlanOptions options = limits;
    options.engine = engine;
    const PlanScope scope("matmul", options);
    call();
    const std::vector<double> got = out.values();
    for (std::size_t i = 0; i < got.size(); ++i) ASSERT_NEAR(got[i], unlimited[i], 1e-3);
  }
  const PlanScope scope("matmul", PlanOptions::parse("skinny:lanes=3"));
  EXPECT_TRUE(fails_with("has no knob 'lanes'", call));
}

}  // namespace
}  // namespace warploom::test
