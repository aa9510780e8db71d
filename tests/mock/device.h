// One mock GPU. Its streams put work off until someone waits, so that a missing wait gives wrong data every time.
#ifndef NIBBLE_MOCK_DEVICE_H_
#define NIBBLE_MOCK_DEVICE_H_

#include <functional>
#include <optional>
#include <utility>

#include "memory.h"

namespace mock {

struct Stream {
  std::vector<std::function<void(Memory&)>> pending;
  const void* fresh_tiles = nullptr;  // if the latest launch writes them
};

class Device {
 public:
  Memory memory;

  Device() { streams_[nullptr]; }

  void* create_stream() {
    void* handle = reinterpret_cast<void*>(++created_streams_ * 256);
    streams_[handle];
    return handle;
  }

  void destroy_stream(void* handle) {
    REQUIRE(handle != nullptr);
    synchronize(handle);
    streams_.erase(handle);
  }

  Stream& stream(void* handle) {
    REQUIRE(streams_.count(handle) == 1);
    return streams_[handle];
  }

  void enqueue(void* handle, std::function<void(Memory&)> work) {
    Stream& queue = stream(handle);
    if (queue.pending.size() == kMostPending) drain(queue);
    queue.pending.push_back(std::move(work));
    queue.fresh_tiles = nullptr;
  }

  // Reports the first failure since the last wait, on whichever stream it was.
  void synchronize(void* handle) {
    drain(stream(handle));
    if (failure_) throw *std::exchange(failure_, std::nullopt);
  }

  void free(void* address) {
    for (auto& [handle, queue] : streams_) drain(queue);
    // The plugin has nobody to tell of a failed free, so that too waits for the next caller who has.
    keep_failure([&](Memory& memory) { memory.free(address); });
  }

 private:
  static constexpr size_t kMostPending = 1024;

  void keep_failure(const std::function<void(Memory&)>& work) {
    try {
      work(memory);
    } catch (const Failure& failure) {
      if (!failure_) failure_ = failure;
    }
  }

  void drain(Stream& queue) {
    for (const auto& work : std::exchange(queue.pending, {})) keep_failure(work);
  }

  std::map<void*, Stream> streams_;
  uintptr_t created_streams_ = 0;
  std::optional<Failure> failure_;
};

}  // namespace mock

#endif  // NIBBLE_MOCK_DEVICE_H_
