#include "runtime/disk_cache.hpp"

#include <unistd.h>

#include <fstream>

#include "support/support.hpp"

namespace warploom::test {
namespace {

namespace fs = std::filesystem;

class DiskCacheTest : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root); }

  const fs::path root = fs::path(testing::TempDir()) / fmt::format("warploom cache {}", getpid());
  const DiskCache cache{root};
  const fs::path entry = cache.directory() / "key";
  const CompiledKernel kernel{std::string("cu\0bin", 6), "ptx", "report"};
};

TEST_F(DiskCacheTest, KeepsKernelsPrivately) {
  EXPECT_FALSE(cache.find("key"));
  cache.store("key", kernel);
  EXPECT_EQ(DiskCache(root).find("key"), kernel);
  EXPECT_EQ(fs::status(cache.directory()).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(entry).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(DiskCacheTest, AnyDamageIsAMiss) {
  cache.store("key", kernel);
  const auto size = static_cast<int>(fs::file_size(entry));
  for (int at = 0; at < size; ++at) {
    std::fstream(entry).seekp(at).put('\x7f');
    EXPECT_FALSE(cache.find("key")) << "byte " << at;
    cache.store("key", kernel);
    fs::resize_file(entry, at);
    EXPECT_FALSE(cache.find("key")) << "length " << at;
    cache.store("key", kernel);
  }
  fs::rename(entry, cache.directory() / "other");
  EXPECT_FALSE(cache.find("other"));
  fs::create_directory(entry);
  cache.store("key", kernel);
  EXPECT_FALSE(cache.find("key"));
}

TEST_F(DiskCacheTest, TrustsNothingThatOthersCanWrite) {
  cache.store("key", kernel);
  fs::permissions(entry, fs::perms::group_write, fs::perm_options::add);
  EXPECT_FALSE(cache.find("key"));
  fs::permissions(cache.directory(), fs::perms::others_write, fs::perm_options::add);
  EXPECT_TRUE(DiskCache(root).directory().empty());
}

TEST_F(DiskCacheTest, DropsTheLeastRecentlyUsedPastItsLimit) {
  const auto key = [](int number) { return fmt::format("kernel_{:032}", number); };
  for (int number = 0; number < 3; ++number) {
    cache.store(key(number), kernel);
    fs::last_write_time(cache.directory() / key(number),
                        fs::file_time_type::clock::now() - std::chrono::hours(3 - number));
  }
  std::ofstream(cache.directory() / "tuning.json") << std::string(1000, ' ');
  const DiskCache limited(root, 3 * cache.entries()[0].bytes);
  EXPECT_TRUE(limited.find(key(0)));
  limited.store(key(3), kernel);
  for (int number = 0; number < 4; ++number) EXPECT_EQ(limited.find(key(number)).has_value(), number != 1);
  limited.prune(0);
  EXPECT_TRUE(limited.entries().empty());
  EXPECT_TRUE(fs::exists(cache.directory() / "tuning.json"));
}

TEST_F(DiskCacheTest, AFolderThatCannotBeMadeTurnsItOff) {
  std::ofstream(root / "file") << "in the way";
  const DiskCache blocked(root / "file" / "cache");
  blocked.store("key", kernel);
  EXPECT_FALSE(blocked.find("key"));
}

}  // namespace
}  // namespace warploom::test
