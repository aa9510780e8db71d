// The devices that the SYCL runtime finds, each with its queues. Everything here throws on failure.
#pragma once

#include <atomic>
#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "launch.hpp"

namespace nibble {

class Device {
 public:
  explicit Device(sycl::device device) : device_(std::move(device)) {}

  const sycl::device& handle() const { return device_; }

  // A stream is an in-order queue. The default one is made at first use, so that listing devices starts none.
  sycl::queue& queue(void* stream = nullptr) {
    if (stream) return *static_cast<sycl::queue*>(stream);
    std::call_once(once_, [this] { default_ = create_queue(); });
    return *default_;
  }

  sycl::queue* create_queue() {
    const auto rethrow = [](const sycl::exception_list& errors) {
      for (const auto& error : errors) std::rethrow_exception(error);
    };
    auto queue = std::make_shared<sycl::queue>(device_, rethrow, sycl::property::queue::in_order());
    const std::lock_guard lock(mutex_);
    return queues_.emplace_back(std::move(queue)).get();
  }

  // Waits for all queues. Their errors stay for whoever synchronizes them.
  void drain() {
    std::unique_lock lock(mutex_);
    const auto queues = queues_;
    lock.unlock();
    for (const auto& queue : queues) queue->wait();
  }

 private:
  sycl::device device_;
  std::once_flag once_;
  sycl::queue* default_ = nullptr;
  std::mutex mutex_;
  std::vector<std::shared_ptr<sycl::queue>> queues_;
};

// Set once the runtime may be gone, which is before the host has released its sessions.
inline std::atomic<bool> process_is_ending;

// A GPU appears once for each driver interface that is installed. Level Zero launches faster than OpenCL.
inline std::vector<sycl::device> candidates() {
  std::vector<sycl::device> level_zero, others;
  for (const auto& device : sycl::device::get_devices()) {
    const bool preferred = device.get_backend() == sycl::backend::ext_oneapi_level_zero;
    if (is_candidate(device)) (preferred ? level_zero : others).push_back(device);
  }
  return level_zero.empty() ? others : level_zero;
}

// Never destroyed, for the same reason.
inline std::deque<Device>& devices() {
  static std::deque<Device>& all = *[] {
    const auto found = candidates();
    require(!found.empty(), kNoDevice);
    // Handlers run last first, so this one precedes those that the runtime has just registered.
    std::atexit([] {
      process_is_ending = true;
      try {
        for (Device& device : devices()) device.drain();
      } catch (...) {  // Nobody is left to tell.
      }
    });
    return new std::deque<Device>(found.begin(), found.end());
  }();
  return all;
}

}  // namespace nibble
