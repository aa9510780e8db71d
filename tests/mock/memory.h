// Device memory. Its addresses lie in pages that fault, so that the host crashes on them as it would beside a real
// GPU; the bytes are kept elsewhere. Pinned memory is the host's own, which the device may touch too.
#ifndef NIBBLE_MOCK_MEMORY_H_
#define NIBBLE_MOCK_MEMORY_H_

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "rules.h"

#ifndef NIBBLE_MOCK_MEMORY_BYTES
#define NIBBLE_MOCK_MEMORY_BYTES (size_t{8} << 30)
#endif

namespace mock {

// Read on every use, so that a test can change it while the library is loaded.
inline size_t setting(const char* name, size_t fallback) {
  const char* text = std::getenv(name);
  return text ? std::strtoull(text, nullptr, 10) : fallback;
}

class Memory {
 public:
  static size_t capacity() { return setting("NIBBLE_MOCK_MEMORY_BYTES", NIBBLE_MOCK_MEMORY_BYTES); }

  void* allocate(size_t bytes) {
    REQUIRE(bytes > 0);
    if (bytes > capacity() || held_ + bytes > capacity()) throw Failure{NIBBLE_OUT_OF_MEMORY, "out of memory"};
    std::vector<uint8_t> data(bytes, kPoison);
    void* address = mmap(nullptr, bytes + kGuardBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED) throw std::bad_alloc();
    blocks_[reinterpret_cast<uintptr_t>(address)] = {Kind::kDevice, data.data(), bytes, std::move(data)};
    held_ += bytes;
    return address;
  }

  // The host can touch this too. It is never freed.
  void* allocate_pinned(size_t bytes) {
    std::vector<uint8_t> data(bytes + kAlignment, kPoison);
    const auto address = reinterpret_cast<uintptr_t>(data.data());
    blocks_[address] = {Kind::kAllocatedPinned, data.data(), data.size(), std::move(data)};
    return reinterpret_cast<void*>(address + kAlignment - address % kAlignment);
  }

  void pin(void* pointer, size_t bytes) {
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    REQUIRE(bytes > 0 && address % getpagesize() == 0 && bytes % getpagesize() == 0);
    REQUIRE(!holds(pointer) && blocks_.lower_bound(address) == blocks_.lower_bound(address + bytes));
    if (pinned_ + bytes > setting("NIBBLE_MOCK_PINNED_BYTES", SIZE_MAX)) {
      throw Failure{NIBBLE_OUT_OF_MEMORY, "pinning host memory: out of memory"};
    }
    blocks_[address] = {Kind::kPinned, static_cast<uint8_t*>(pointer), bytes, {}};
    pinned_ += bytes;
  }

  void unpin(void* pointer) {
    auto block = blocks_.find(reinterpret_cast<uintptr_t>(pointer));
    REQUIRE(block != blocks_.end() && block->second.kind == Kind::kPinned);
    pinned_ -= block->second.bytes;
    blocks_.erase(block);
  }

  void free(void* address) {
    auto block = blocks_.find(reinterpret_cast<uintptr_t>(address));
    REQUIRE(block != blocks_.end() && block->second.kind == Kind::kDevice);
    munmap(address, block->second.bytes + kGuardBytes);
    held_ -= block->second.bytes;
    blocks_.erase(block);
  }

  size_t held() const { return held_; }
  size_t pinned() const { return pinned_; }

  bool holds(const void* address) { return find(address) != blocks_.end(); }

  bool is_on_device(const void* address) { return holds(address) && find(address)->second.kind == Kind::kDevice; }

  void spoil(void* address, size_t bytes) { std::memset(view<uint8_t>("copy.to", address, bytes, 1), kPoison, bytes); }

  // The `count` elements at `address`, which must lie within one live allocation.
  template <class T>
  T* view(const char* name, const void* address, size_t count, size_t alignment = 16) {
    auto block = find(address);
    if (block == blocks_.end()) broken(std::string(name) + " is not live device memory");
    size_t offset = reinterpret_cast<uintptr_t>(address) - block->first;
    if (offset % alignment != 0) broken(std::string(name) + " is misaligned");
    if (offset + count * sizeof(T) > block->second.bytes) broken(std::string(name) + " overruns its allocation");
    return reinterpret_cast<T*>(block->second.data + offset);
  }

  template <class T>
  T* view_or_null(const char* name, const void* address, size_t count) {
    return address ? view<T>(name, address, count) : nullptr;
  }

  // The whole of the live allocation around an address, for a caller that checks many accesses itself.
  struct Extent {
    uintptr_t first = 0;
    size_t bytes = 0;
    uint8_t* data = nullptr;
  };

  Extent extent(const char* name, const void* address, size_t bytes) {
    view<uint8_t>(name, address, bytes, 1);
    auto block = find(address);
    return {block->first, block->second.bytes, block->second.data};
  }

 private:
  enum class Kind { kDevice, kAllocatedPinned, kPinned };

  struct Block {
    Kind kind;
    uint8_t* data;
    size_t bytes;
    std::vector<uint8_t> storage;  // empty if the caller owns the bytes
  };
  using Blocks = std::map<uintptr_t, Block>;

  // NaN in every float type, and -1 as an index.
  static constexpr uint8_t kPoison = 0xff;
  static constexpr size_t kGuardBytes = 1 << 16, kAlignment = 256;

  Blocks::iterator find(const void* pointer) {
    auto address = reinterpret_cast<uintptr_t>(pointer);
    auto block = blocks_.upper_bound(address);
    if (block == blocks_.begin()) return blocks_.end();
    --block;
    const size_t guard = block->second.kind == Kind::kDevice ? kGuardBytes : 0;
    return address - block->first < block->second.bytes + guard ? block : blocks_.end();
  }

  Blocks blocks_;
  size_t held_ = 0;
  size_t pinned_ = 0;
};

}  // namespace mock

#endif  // NIBBLE_MOCK_MEMORY_H_
