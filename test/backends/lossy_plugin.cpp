// A plug-in that does not conform: it cuts long headers.

#include <goldshard/comm/plugin.hpp>

namespace goldshard {
namespace {

class Lossy final : public Backend {
 public:
  explicit Lossy(std::unique_ptr<Backend> host) : host_(std::move(host)) {}

  [[nodiscard]] int rank() const override { return host_->rank(); }
  [[nodiscard]] int size() const override { return host_->size(); }
  void exchange(std::vector<Message>& messages, const DescribeCall& describe) override {
    host_->exchange(messages, describe);
    for (Message& message : messages) message.header = message.header.substr(0, 4096);
  }
  void abort(const Failure& failure) override { host_->abort(failure); }
  std::optional<Failure> finish() override { return host_->finish(); }

 private:
  std::unique_ptr<Backend> host_;
};

}  // namespace
}  // namespace goldshard

int goldshard_plugin_version() {
  return goldshard::plugin_version;
}

void goldshard_plugin_connect(const goldshard::WorldOptions& options,
                              const goldshard::Connect& connect_host,
                              goldshard::Backends& backends) {
  backends = connect_host(options);
  for (auto& backend : backends) backend = std::make_unique<goldshard::Lossy>(std::move(backend));
}
