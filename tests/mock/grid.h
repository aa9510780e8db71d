// Runs a CUDA kernel on the host, one block at a time.
//
// The order is the least forgiving that a GPU may choose: a lane runs until its warp must meet, and a warp until its
// block must. Odd blocks run their warps and lanes backwards. So a missing barrier gives wrong data every time.
#ifndef NIBBLE_MOCK_GRID_H_
#define NIBBLE_MOCK_GRID_H_

#include <cstring>
#include <functional>
#include <optional>
#include <utility>

#include "fiber.h"
#include "memory.h"

namespace mock {
// Private, or copies of the library in one process would share these classes' statics.
namespace {

constexpr int kLanes = 32;

// An instruction of a whole warp. It gets each lane's operands.
using Collective = void (*)(void* const (&operands)[kLanes]);

// Where a thread has stopped: at a collective, at a barrier (which has only a line), or at its end.
struct Stop {
  Collective collective = nullptr;
  int line = 0;

  bool operator==(const Stop& other) const { return collective == other.collective && line == other.line; }
};

struct AsyncCopy {
  uint8_t* to;
  uint8_t bytes[16];
  int group;
};

struct Thread {
  explicit Thread(void (*body)()) : fiber(body) {}

  Fiber fiber;
  unsigned index = 0;
  Stop stop;
  void* operands = nullptr;
  bool has_followed = false;
  std::vector<AsyncCopy> copies;
  int committed_groups = 0;
};

class Grid {
 public:
  unsigned block = 0;
  unsigned block_threads = 0;
  Thread* thread = nullptr;

  // There is one, which the library's lock guards. It is never destroyed, as work may run while the process exits.
  static Grid& get() { return *instance_; }

  void run(Memory& memory, int64_t blocks, int threads, int shared_bytes, const std::function<void()>& kernel) {
    while (threads_.size() < static_cast<size_t>(threads)) threads_.push_back(std::make_unique<Thread>(run_thread));
    memory_ = &memory, kernel_ = &kernel, block_threads = threads;
    for (Memory::Extent& extent : extents_) extent = {};
    ++launches_;
    for (int64_t i = 0; i < blocks; ++i) {
      block = launches_ % 2 ? i : blocks - 1 - i;
      shared_.assign(shared_bytes, 0xff);
      run_block();
    }
  }

  // Called by a thread. Returns once all who must have stopped at the same place.
  void meet(Stop stop, void* operands = nullptr) {
    thread->stop = stop, thread->operands = operands;
    switch_context(thread->fiber.context, scheduler_);
  }

  [[gnu::noinline]] uint8_t* global(const void* pointer, size_t bytes) {
    if (!thread->has_followed) broken("a kernel touches memory before follow_previous()");
    return early(pointer, bytes);
  }

  [[gnu::noinline]] uint8_t* early(const void* pointer, size_t bytes) {
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    if ((address & (bytes - 1)) != 0) broken("a kernel's access is misaligned");
    for (const Memory::Extent& extent : extents_) {
      const size_t offset = address - extent.first;
      if (offset < extent.bytes && offset + bytes <= extent.bytes) return extent.data + offset;
    }
    const Memory::Extent& extent = extents_[++misses_ % kExtents] =
        memory_->extent("a kernel's access", pointer, bytes);
    return extent.data + (address - extent.first);
  }

  [[gnu::noinline]] uint8_t* shared(int offset, size_t bytes) {
    if (offset < 0 || offset + bytes > shared_.size()) broken("a kernel overruns its shared memory");
    if ((offset & (bytes - 1)) != 0) broken("a kernel's access to shared memory is misaligned");
    return shared_.data() + offset;
  }

 private:
  static constexpr int kExtents = 8;

  static void run_thread() {
    Grid& grid = get();
    try {
      (*grid.kernel_)();
      if (!grid.thread->has_followed) broken("a thread ends without follow_previous()");
      if (!grid.thread->copies.empty()) broken("a thread ends with copies in flight");
    } catch (const Failure& failure) {
      grid.failure_ = failure;
    } catch (const std::bad_alloc&) {
      grid.failure_ = Failure{NIBBLE_OUT_OF_MEMORY, "out of host memory"};
    }
    grid.meet({});
  }

  int in_turn(int turn, int count) const { return block % 2 ? count - 1 - turn : turn; }

  void run_block() {
    for (unsigned index = 0; index < block_threads; ++index) {
      Thread& fresh = *threads_[index];
      fresh.fiber.rewind();
      fresh.index = index, fresh.has_followed = false, fresh.committed_groups = 0;
      fresh.copies.clear();
    }
    const int warps = block_threads / kLanes;
    for (bool ended = false; !ended;) {
      const Stop stop = run_warp(in_turn(0, warps));
      for (int turn = 1; turn < warps; ++turn) {
        if (!(run_warp(in_turn(turn, warps)) == stop)) broken("a block's warps diverge at a barrier");
      }
      ended = stop == Stop{};
    }
  }

  Stop run_warp(int warp) {
    for (;;) {
      void* operands[kLanes];
      Stop stop;
      for (int turn = 0; turn < kLanes; ++turn) {
        const int lane = in_turn(turn, kLanes);
        thread = threads_[warp * kLanes + lane].get();
        switch_context(scheduler_, thread->fiber.context);
        if (failure_) throw *std::exchange(failure_, std::nullopt);
        if (turn > 0 && !(thread->stop == stop)) broken("a warp's lanes diverge where they must meet");
        stop = thread->stop, operands[lane] = thread->operands;
      }
      if (!stop.collective) return stop;
      stop.collective(operands);
    }
  }

  static Grid* const instance_;
  std::vector<std::unique_ptr<Thread>> threads_;
  Context scheduler_;
  const std::function<void()>* kernel_ = nullptr;
  Memory* memory_ = nullptr;
  Memory::Extent extents_[kExtents];
  unsigned misses_ = 0;
  unsigned launches_ = 0;
  std::vector<uint8_t> shared_;
  std::optional<Failure> failure_;
};

inline Grid* const Grid::instance_ = new Grid;

}  // namespace
}  // namespace mock

#endif  // NIBBLE_MOCK_GRID_H_
