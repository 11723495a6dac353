// Tensors are immutable, so every op allocates. Fresh memory from the system costs more in page
// faults than most ops do in arithmetic, so large blocks are kept and used again.

#include "core/memory.hpp"

#include <pthread.h>
#include <algorithm>
#include <map>
#include <mutex>
#include <new>
#include <set>

#include <sys/mman.h>

#include "core/indexing.hpp"
#include "core/meter.hpp"

// A block that is used again would hide mistakes from the sanitizers.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define GOLDSHARD_SANITIZED
#elif defined(__has_feature)
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define GOLDSHARD_SANITIZED
#endif
#endif

namespace goldshard {
namespace {

#if defined(GOLDSHARD_SANITIZED)
constexpr std::int64_t large = INT64_MAX;
#else
constexpr std::int64_t large = 64 << 10;
#endif

// Blocks are cut in multiples of the largest usual page, and mapped in multiples of a huge one.
constexpr std::int64_t page = 64 << 10;
constexpr std::int64_t huge_page = 2 << 20;

// A block is cut from the smallest free one that holds it, and joins its free neighbours again.
class BlockCache {
 public:
  [[nodiscard]] std::mutex& mutex() { return mutex_; }
  std::byte* take(std::int64_t size) {
    const std::lock_guard lock(mutex_);
    auto found = by_size_.lower_bound({size, nullptr});
    if (found == by_size_.end()) {
      const std::int64_t mapped = ceil_div(size, huge_page) * huge_page;
      shrink_to(std::max<std::int64_t>(peak_ - in_use_ - mapped, 0) + memory_cache_allowance);
      add(map(mapped), mapped);
      found = by_size_.lower_bound({size, nullptr});
    }
    const auto [room, block] = *found;
    remove(block);
    if (room > size) add(block + size, room - size);
    in_use_ += size;
    peak_ = std::max(peak_, in_use_);
    return block;
  }

  void give_back(std::byte* block, std::int64_t size) {
    const std::lock_guard lock(mutex_);
    add(block, size);
    in_use_ -= size;
    // So that a finished run leaves little behind, but a step finds the last one's activations.
    shrink_to(16 * in_use_ + 4 * memory_cache_allowance);
  }

 private:
  static std::byte* map(std::int64_t size) {
    void* block = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (block == MAP_FAILED) throw std::bad_alloc();  // NOLINT(performance-no-int-to-ptr)
#if defined(MADV_HUGEPAGE)
    madvise(block, size, MADV_HUGEPAGE);
#endif
    return static_cast<std::byte*>(block);
  }

  void add(std::byte* block, std::int64_t size) {
    if (by_address_.contains(block + size)) size += remove(block + size);
    if (auto before = by_address_.lower_bound(block); before != by_address_.begin()) {
      --before;
      if (before->first + before->second == block) size += remove(block = before->first);
    }
    by_address_.emplace(block, size);
    by_size_.emplace(size, block);
    cached_ += size;
  }

  std::int64_t remove(std::byte* block) {
    const std::int64_t size = by_address_.extract(block).mapped();
    by_size_.erase({size, block});
    cached_ -= size;
    return size;
  }

  // No more goes than has to, from the end of the largest.
  void shrink_to(std::int64_t limit) {
    while (cached_ > limit) {
      const auto [size, block] = *by_size_.rbegin();
      const std::int64_t kept =
          std::max<std::int64_t>(size - ceil_div(cached_ - limit, huge_page) * huge_page, 0);
      remove(block);
      munmap(block + kept, size - kept);
      if (kept > 0) add(block, kept);
    }
  }

  std::mutex mutex_;
  std::map<std::byte*, std::int64_t> by_address_;
  std::set<std::pair<std::int64_t, std::byte*>> by_size_;
  std::int64_t cached_ = 0;
  std::int64_t in_use_ = 0;
  std::int64_t peak_ = 0;
};

// Never destroyed, since static tensors may outlive it.
BlockCache& block_cache() {
  static auto* cache = new BlockCache;
  return *cache;
}

// Another thread must not be halfway through it at a fork.
[[maybe_unused]] const int holds_cache_at_fork =
    pthread_atfork([] { block_cache().mutex().lock(); }, [] { block_cache().mutex().unlock(); },
                   [] { block_cache().mutex().unlock(); });

std::shared_ptr<std::byte> new_block(std::int64_t count) {
  if (count < large) {
    // Aligning to a cache line by hand is much quicker than the aligned operator new.
    const std::size_t slack = count < 1024 ? 0 : 64;
    std::size_t space = static_cast<std::size_t>(count) + slack;
    void* owned = ::operator new(space);
    void* start = owned;
    if (slack > 0) std::align(slack, count, start, space);
    return {static_cast<std::byte*>(start), [owned](std::byte*) { ::operator delete(owned); }};
  }
  // Arrays that all begin at the start of a page would compete for the same sets of the cache.
  thread_local std::int64_t turn = 0;
  const std::int64_t offset = ++turn % 16 * 256;
  const std::int64_t size = ceil_div(count + offset, page) * page;
  std::byte* block = block_cache().take(size);
  return {block + offset, [=](std::byte*) { block_cache().give_back(block, size); }};
}

}  // namespace

std::shared_ptr<std::byte> allocate_bytes(std::int64_t count) {
  return Metered::counted(new_block(count), count);
}

}  // namespace goldshard
