// Stands in for kernels/cuda/system.cuh.
#ifndef NIBBLE_SYSTEM_CUH_
#define NIBBLE_SYSTEM_CUH_

#include <atomic>
#include <chrono>
#include <thread>

#include "simt.h"

namespace nibble {

// The caller that runs the stream waits, with the library's lock. So whoever clears the word cannot call the library.
inline cudaError_t wait_until_cleared(const Target& target, const uint32_t* word) {
  target.device.enqueue(target.stream, [word, &device = target.device](mock::Memory& memory) {
    const uint32_t* flag = memory.view<uint32_t>("a wait's word", word, 1, sizeof *word);
    if (device.is_spinning()) mock::broken("a thread spins while the host computes, and so takes one of its cores");
    // Naps are counted, and not time, so that a process may be stopped. Only the first wait in vain takes long.
    size_t naps = device.has_failed() ? 0 : mock::setting("NIBBLE_MOCK_WAIT_SECONDS", 15) * 10000;
    while (__atomic_load_n(flag, __ATOMIC_ACQUIRE) != 0) {
      if (naps-- == 0) mock::broken("the host never answers, and a GPU would wait for ever");
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  });
  return cudaSuccess;
}

namespace {

template <class T>
T load_fresh(const T* from) {
  return load(from);
}

template <class T>
void signal_host(T* to, T value) {
  __atomic_store_n(reinterpret_cast<T*>(mock::Grid::get().global(to, sizeof(T))), value, __ATOMIC_RELAXED);
}

inline void fence_for_host() { std::atomic_thread_fence(std::memory_order_acq_rel); }

}  // namespace
}  // namespace nibble

#endif  // NIBBLE_SYSTEM_CUH_
