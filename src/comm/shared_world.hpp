#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <goldshard/comm/backend.hpp>

namespace goldshard {

/// Memory without a name, which the processes that are forked afterwards share. It goes with the
/// last of them, so nothing is left to clean up.
class SharedWorld;
[[nodiscard]] std::shared_ptr<SharedWorld> map_shared_world(int ranks);

/// One rank of such a world. Whoever forks the ranks must end them if one dies.
class SharedBackend final : public Backend {
 public:
  SharedBackend(std::shared_ptr<SharedWorld> world, int rank, std::chrono::milliseconds timeout);

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(links_.size()); }
  void exchange(std::vector<Message>& messages, const DescribeCall& describe) override;
  void abort(const Failure& failure) override;
  std::optional<Failure> finish() override;

  /// The two halves of `exchange`. Messages keep their order within a channel, and any number of
  /// channels may be under way.
  void post(const std::string& channel, const std::vector<Message>& messages);
  void take(const std::string& channel, std::vector<Message>& messages,
            const DescribeCall& describe);

 private:
  struct Parcel {
    std::array<std::uint64_t, 3> sizes{};  // Of the next three.
    std::string channel, header;
    Buffer payload;
    std::uint64_t done = 0;  // Bytes so far.
  };
  struct Link {
    std::deque<Parcel> leaving;
    Parcel arriving;
    std::multimap<std::string, Message> arrived;
  };

  bool push(int peer);
  bool pull(int peer);
  void wait(const std::function<std::vector<int>()>& awaited, const DescribeCall& describe);

  std::shared_ptr<SharedWorld> world_;
  int rank_;
  std::chrono::milliseconds timeout_;
  std::vector<Link> links_;
};

/// All ranks of a shared world, for threads of this process.
[[nodiscard]] Backends connect_shared_memory(const WorldOptions& options);

}  // namespace goldshard
