#include <doctest/doctest.h>

#include <goldshard/testing/conformance.hpp>

namespace goldshard {
namespace {

using Tamper = std::function<void(Message&)>;

// Threads, but with something done to every message that arrives.
class Tampering final : public Backend {
 public:
  Tampering(std::unique_ptr<Backend> inner, Tamper tamper)
      : inner_(std::move(inner)), tamper_(std::move(tamper)) {}

  [[nodiscard]] int rank() const override { return inner_->rank(); }
  [[nodiscard]] int size() const override { return inner_->size(); }
  void exchange(std::vector<Message>& messages, const DescribeCall& describe) override {
    inner_->exchange(messages, describe);
    for (Message& message : messages) tamper_(message);
  }
  void abort(const Failure& failure) override { inner_->abort(failure); }
  std::optional<Failure> finish() override { return inner_->finish(); }

 private:
  std::unique_ptr<Backend> inner_;
  Tamper tamper_;
};

ConformanceReport check_tampering(const Tamper& tamper) {
  const auto connect = [&](const WorldOptions& options) {
    Backends backends = connect_threads(options);
    for (auto& backend : backends)
      backend = std::make_unique<Tampering>(std::move(backend), tamper);
    return backends;
  };
  return check_backend(2, {.connect = connect});
}

TEST_CASE("threads conform") {
  for (const int ranks : {1, 2, 5}) {
    const ConformanceReport report = check_backend(ranks, {});
    CHECK(report.status() == (ranks == 1 ? Status::inconclusive : Status::pass));
    CHECK(report.checks.size() == (ranks == 1 ? 7 : 12));
    CHECK(report.vendor.empty());
  }
}

TEST_CASE("a backend that flips the last bit of large payloads fails") {
  const ConformanceReport report = check_tampering([](Message& message) {
    Buffer& payload = message.payload;
    if (payload.size < (1 << 20)) return;
    const auto copy = std::make_shared<std::vector<std::byte>>(payload.data.get(),
                                                               payload.data.get() + payload.size);
    copy->back() ^= std::byte{1};
    payload.data = {copy, copy->data()};
  });
  CHECK_FALSE(report);
  CHECK(to_string(report).starts_with("FAILED  messages of every size arrive intact"));
}

TEST_CASE("a backend that cuts long headers fails") {
  const ConformanceReport report =
      check_tampering([](Message& message) { message.header = message.header.substr(0, 4096); });
  CHECK(report.checks[0].problem.find("arrived damaged") != std::string::npos);
}

TEST_CASE("a time-out at the start does not count as one in a wait") {
  const auto problems = [](std::chrono::milliseconds start) {
    const auto connect = [&](const WorldOptions& options) {
      if (options.timeout < start) throw CommError("timed out while starting");
      return connect_threads(options);
    };
    return to_string(check_backend(2, {.connect = connect}));
  };
  const auto has = [](const std::string& report, const char* words) {
    return report.find(words) != std::string::npos;
  };
  const std::string never_waits = problems(std::chrono::minutes(1));
  CHECK(has(never_waits, "FAILED  a stuck rank is timed out: the run failed before the planted"));
  CHECK(has(never_waits, "FAILED  a cycle of waits"));
  CHECK_FALSE(has(problems(std::chrono::milliseconds(100)), "FAILED"));
}

}  // namespace
}  // namespace goldshard
