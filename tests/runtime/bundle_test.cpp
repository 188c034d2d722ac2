// Bundles and records with seeded damage: each either loads or gets a message.
#include "runtime/bundle.hpp"

#include <unistd.h>

#include <fstream>

#include "runtime/files.hpp"
#include "runtime/hash.hpp"
#include "runtime/record.hpp"
#include "support/support.hpp"

namespace warploom::test {
namespace {

namespace fs = std::filesystem;

class Bundle : public testing::Test {
 protected:
  void SetUp() override {
    fs::create_directories(root);
    setenv("WARPLOOM_RECORD", record.c_str(), 1);
    for (const int architecture : {80, 120, 80}) add_to_record(request(architecture));
    unsetenv("WARPLOOM_RECORD");
  }
  void TearDown() override { fs::remove_all(root); }

  static KernelRequest request(int architecture) {
    return {"idle", R"(extern "C" __global__ void WL_KERNEL_NAME() {})", architecture};
  }

  const fs::path root = fs::path(testing::TempDir()) / fmt::format("warploom bundle {}", getpid());
  const fs::path record = root / "record", bundle = root / "bundle";
  Random random{5};
};

TEST_F(Bundle, HoldsEachRecordedKernelOnce) {
  const BundleInfo made = compile_bundle(bundle, {&record, 1}), loaded = load_bundle(bundle);
  for (const BundleInfo& info : {made, loaded}) {
    EXPECT_EQ(info.kernels, 2);
    EXPECT_EQ(info.architectures, (std::vector{80, 120}));
    EXPECT_EQ(info.bytes, fs::file_size(bundle));
  }
  EXPECT_EQ(obtain_kernel("idle", request(120).text, 120).info.origin, "bundle");
  EXPECT_FALSE(find_in_bundles(request(90)));
  EXPECT_TRUE(fails_with("would overwrite the record", [&] { compile_bundle(record, {&record, 1}); }));
}

TEST_F(Bundle, AnyDamageIsNamed) {
  compile_bundle(bundle, {&record, 1});
  const std::string whole = read_file(bundle, 1 << 20), first_line = "warploom bundle 1\n";
  const auto load = [&](const std::string& bytes) {
    std::ofstream(bundle, std::ios::binary) << bytes;
    load_bundle(bundle);
  };
  EXPECT_TRUE(fails_with("newer format", [&] { load("warploom bundle 2" + whole.substr(17)); }));
  for (int round = 0; round < 500; ++round)
    EXPECT_TRUE(fails_with(bundle.string(), [&] { load(random.damaged(whole)); }));

  // With a checksum that fits, only the parts' lengths can tell.
  int refused = 0;
  for (int round = 0; round < 500; ++round) {
    const std::string body = random.damaged(whole.substr(first_line.size() + 32));
    refused += fails_with(bundle.string(), [&] { load(first_line + hash_hex(hash_hex(body)).append(body)); }) ? 1 : 0;
  }
  EXPECT_GT(refused, 350);
  EXPECT_LT(refused, 500);
}

TEST_F(Bundle, ADamagedRecordNamesItsLine) {
  const std::string whole = read_file(record, 1 << 20);
  for (int round = 0; round < 500; ++round) {
    std::ofstream(record, std::ios::binary) << random.damaged(whole);
    try {
      EXPECT_LE(read_record(record).size(), 3);
    } catch (const Error& error) {
      EXPECT_TRUE(std::string_view(error.what()).starts_with("line ")) << error.what();
    }
  }
}

}  // namespace
}  // namespace warploom::test
