#include "core/meter.hpp"

#include <numeric>
#include <utility>

namespace goldshard {
namespace {

thread_local const Metered* innermost = nullptr;

struct Charge {
  std::shared_ptr<std::byte> block;
  std::shared_ptr<MemoryMeter> meter;
  MemoryUse use;
  std::int64_t bytes;

  void operator()(std::byte* /*data*/) const { meter->add(use, -bytes); }
};

}  // namespace

void MemoryMeter::add(MemoryUse use, std::int64_t bytes) {
  const std::lock_guard lock(mutex_);
  now_[static_cast<std::size_t>(use)] += bytes;
  const std::int64_t total = std::accumulate(now_.begin(), now_.end(), std::int64_t{0});
  if (total <= peak_) return;
  peak_ = total;
  at_peak_ = now_;
}

MemoryMeter::Counts MemoryMeter::at_peak() const {
  const std::lock_guard lock(mutex_);
  return at_peak_;
}

Metered::Metered(std::shared_ptr<MemoryMeter> meter, MemoryUse use)
    : meter_(std::move(meter)), use_(use), outer_(std::exchange(innermost, this)) {}

Metered::Metered(MemoryUse use) : Metered(innermost ? innermost->meter_ : nullptr, use) {}

Metered::Metered(const Metered* other)
    : Metered(other ? other->meter_ : nullptr, other ? other->use_ : MemoryUse::state) {}

Metered::~Metered() {
  innermost = outer_;
}

const Metered* Metered::current() {
  return innermost;
}

std::shared_ptr<std::byte> Metered::counted(std::shared_ptr<std::byte> block, std::int64_t bytes) {
  if (innermost == nullptr || !innermost->meter_) return block;
  innermost->meter_->add(innermost->use_, bytes);
  std::byte* data = block.get();
  return {data, Charge{std::move(block), innermost->meter_, innermost->use_, bytes}};
}

std::shared_ptr<const std::byte> Metered::uncounted(const std::shared_ptr<const std::byte>& block) {
  const Charge* charge = std::get_deleter<Charge>(block);
  return charge == nullptr ? block : std::shared_ptr<const std::byte>(charge->block, block.get());
}

}  // namespace goldshard
