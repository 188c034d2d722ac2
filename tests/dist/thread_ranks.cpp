#include "dist/thread_ranks.hpp"

#include <condition_variable>
#include <cstring>
#include <map>
#include <thread>

#include "core/elements.hpp"
#include "runtime/driver.hpp"
#include "runtime/gpu.hpp"

namespace warploom::test {
namespace {

/// Messages, by their channel, sender, receiver and number.
class Post {
 public:
  using Key = std::tuple<int, int, int, int>;

  void send(const Key& key, std::string bytes) {
    const std::scoped_lock lock(mutex_);
    messages_.emplace(key, std::move(bytes));
    changed_.notify_all();
  }

  std::string receive(const Key& key) {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, std::chrono::minutes(3), [&] { return messages_.contains(key); }))
      throw std::runtime_error("a rank never sent its message");
    return std::move(messages_.extract(key).mapped());
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Key, std::string> messages_;
};

std::size_t bytes_in(const Tensor& x) { return x.element_count() * size_of(x.dtype()); }

void move_bytes(void* to, const void* from, std::size_t bytes, Device device) {
  if (bytes == 0) return;
  if (!device.is_gpu()) return static_cast<void>(std::memcpy(to, from, bytes));
  const ContextScope context(Gpu::of(device));
  synchronize(device);
  check(driver().copy(to, from, bytes), "copy");
}

std::string read(const Tensor& x) {
  std::string bytes(bytes_in(x), 0);
  move_bytes(bytes.data(), x.data(), bytes.size(), x.device());
  return bytes;
}

void write(const Tensor& x, const std::string& bytes) {
  ASSERT_EQ(bytes.size(), bytes_in(x));
  move_bytes(x.data(), bytes.data(), bytes.size(), x.device());
}

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(Post& post, int rank, int size, std::string& log)
      : post_(post), rank_(rank), size_(size), log_(log) {}

  std::function<void()> start(std::span<const Transfer> transfers, CUstream_st* /*stream*/) override {
    log_ += '<';
    std::vector<std::function<void()>> waits;
    for (const Transfer& transfer : transfers) {
      const auto keys = send(transfer, read(transfer.in));
      write(transfer.out, std::string(bytes_in(transfer.out), '\xff'));
      waits.emplace_back([=, this, before = read(transfer.in)] {
        EXPECT_TRUE(read(transfer.in) == before) << "an input changed during its transfer";
        write(transfer.out, combined(transfer, keys));
      });
    }
    return [=, this] {
      log_ += '>';
      for (const auto& wait : waits) wait();
    };
  }

  std::vector<std::string> compare(const std::string& text) override {
    for (int rank = 0; rank < size_; ++rank) post_.send({-1, rank_, rank, compared_}, text);
    std::vector<std::string> texts(size_);
    for (int rank = 0; rank < size_; ++rank) texts[rank] = post_.receive({-1, rank, rank_, compared_});
    ++compared_;
    return texts;
  }

 private:
  /// Gives the keys of what comes back.
  std::vector<Post::Key> send(const Transfer& transfer, const std::string& bytes) {
    const int kind = static_cast<int>(transfer.kind);
    const bool to_all = transfer.kind != Transfer::Kind::exchange;
    std::vector<Post::Key> keys;
    for (int rank = 0; rank < size_; ++rank) {
      if (to_all || rank == transfer.to) post_.send({kind, rank_, rank, sent_[rank]++}, bytes);
      if (to_all || rank == transfer.from) keys.emplace_back(kind, rank, rank_, received_[rank]++);
    }
    return keys;
  }

  std::string combined(const Transfer& transfer, const std::vector<Post::Key>& keys) {
    std::string all;
    for (const Post::Key& key : keys) all += post_.receive(key);
    if (transfer.kind <= Transfer::Kind::all_gather) return all;
    const std::int64_t count = transfer.out.element_count(), each = transfer.in.element_count();
    const Tensor parts(all.data(), transfer.in.dtype(), {size_, each});
    const Array result(transfer.out.dtype(), {count});
    for (std::int64_t i = 0; i < count; ++i) {
      const std::int64_t at = i + (each == count ? 0 : rank_ * count);
      double total = get(parts, 0, at);
      for (int rank = 1; rank < size_; ++rank)
        total =
            transfer.kind == Transfer::Kind::max ? std::max(total, get(parts, rank, at)) : total + get(parts, rank, at);
      put(total, result, i);
    }
    return read(result);
  }

  Post& post_;
  int rank_, size_, compared_ = 0;
  std::string& log_;
  std::map<int, int> sent_, received_;
};

}  // namespace

std::vector<std::string> on_ranks(int size, Device device, const std::function<void(const Communicator&)>& work) {
  Post post;
  std::vector<std::string> logs(size);
  std::vector<std::jthread> threads;
  threads.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      EXPECT_NO_THROW(work({std::make_shared<ThreadTransport>(post, rank, size, logs[rank]), rank, size, device}));
    });
  }
  threads.clear();
  return logs;
}

}  // namespace warploom::test
