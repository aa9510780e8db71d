// One mock GPU. Its streams put work off until someone waits, so that a missing wait gives wrong data every time.
#ifndef NIBBLE_MOCK_DEVICE_H_
#define NIBBLE_MOCK_DEVICE_H_

#include <deque>
#include <functional>
#include <optional>
#include <utility>

#include "memory.h"

namespace mock {

using Work = std::function<void(Memory&)>;

// Does the harm that a step could do by starting now, and says whether the step after it could start too.
using Preview = std::function<bool(Memory&)>;

struct Step {
  Work work;
  Preview preview;  // or none
};

struct Stream {
  std::deque<Step> pending;
  size_t done = 0;
  std::optional<std::deque<Step>> recording;
  const void* fresh = nullptr;  // tiles or weights, if the latest launch writes them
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

  Stream& stream(void* handle) {
    REQUIRE(streams_.count(handle) == 1);
    return streams_[handle];
  }

  void enqueue(void* handle, Work work, Preview preview = {}) {
    Stream& queue = stream(handle);
    if (queue.pending.size() == kMaxPending) drain(queue);
    (queue.recording ? *queue.recording : queue.pending).push_back({std::move(work), std::move(preview)});
    queue.fresh = nullptr;
  }

  void begin_recording(void* handle) {
    REQUIRE(handle != nullptr && !stream(handle).recording);
    stream(handle).recording.emplace();
  }

  void* end_recording(void* handle) {
    REQUIRE(stream(handle).recording.has_value());
    void* recording = reinterpret_cast<void*>(++created_recordings_ * 256);
    recordings_[recording] = *std::exchange(stream(handle).recording, std::nullopt);
    return recording;
  }

  void replay(void* handle, void* recording) {
    REQUIRE(recordings_.count(recording) == 1 && !stream(handle).recording);
    for (const Step& step : recordings_[recording]) enqueue(handle, step.work, step.preview);
  }

  void destroy_recording(void* recording) { REQUIRE(recordings_.erase(recording) == 1); }

  void follow(void* handle, void* leader) {
    Stream& ahead = stream(leader);
    REQUIRE(handle != leader && !ahead.recording && !stream(handle).recording);
    const size_t end = ahead.done + ahead.pending.size();
    const Work wait = [this, &ahead, end](Memory&) {
      drain(ahead, end);
      preview_streams();
    };
    enqueue(handle, wait, [&ahead, end](Memory&) { return ahead.done >= end; });
  }

  size_t pending() const {
    size_t count = 0;
    for (const auto& [handle, queue] : streams_) count += queue.pending.size();
    return count;
  }

  bool has_failed() const { return failure_.has_value(); }

  // Reports the first failure since the last wait, on whichever stream it was.
  void synchronize(void* handle) {
    REQUIRE(!stream(handle).recording);
    drain(stream(handle));
    if (failure_) throw *std::exchange(failure_, std::nullopt);
  }

  // As a driver waits that keeps a core busy meanwhile.
  void spin_until_done(void* handle) {
    is_spinning_ = true;
    drain(stream(handle));
    is_spinning_ = false;
  }

  bool is_spinning() const { return is_spinning_; }

  // Frees or unpins, once every stream is done.
  void release(const Work& work) {
    for (auto& [handle, queue] : streams_) drain(queue);
    // The plugin has nobody to tell if that fails, so this too waits for the next caller who has.
    keep_failure(work);
  }

 private:
  static constexpr size_t kMaxPending = 1024;
  bool is_spinning_ = false;

  void keep_failure(const Work& work) {
    try {
      work(memory);
    } catch (const Failure& failure) {
      if (!failure_) failure_ = failure;
    }
  }

  void drain(Stream& queue, size_t end = SIZE_MAX) {
    while (!queue.pending.empty() && queue.done < end) {
      keep_failure(queue.pending.front().work);
      queue.pending.pop_front();
      ++queue.done;
    }
  }

  // Putting work off hides a stream that fails to follow the readers of what it overwrites. This shows it.
  void preview_streams() {
    for (auto& [handle, queue] : streams_) {
      for (const Step& step : queue.pending) {
        if (!step.preview || !step.preview(memory)) break;
      }
    }
  }

  std::map<void*, Stream> streams_;
  uintptr_t created_streams_ = 0;
  std::map<void*, std::deque<Step>> recordings_;
  uintptr_t created_recordings_ = 0;
  std::optional<Failure> failure_;
};

}  // namespace mock

#endif  // NIBBLE_MOCK_DEVICE_H_
