// A kernel library that needs no GPU: all of kernels/include on host memory, with its rules checked.
#include <cstdio>
#include <mutex>

#include "decoder.h"
#include "device.h"
#include "gemm.h"
#include "route.h"
#include "rows.h"
#include "token.h"

namespace {

using mock::Failure;
using mock::Memory;

struct State {
  std::mutex mutex;
  std::map<int, mock::Device> devices;
  std::vector<mock::Kernel> kernels;
  int64_t slow_calls = 0;
  int64_t replays = 0;
  int capability = mock::setting("NIBBLE_MOCK_CAPABILITY", 90);
  bool built_for_sm90a = true;
};

// Never destroyed: sessions may free their memory while the process exits.
State& state = *new State;
thread_local char last_error[512];

bool forbids_spinning() { return mock::setting("NIBBLE_MOCK_FORBID_SPINNING", 0); }

int device_count() { return mock::setting("NIBBLE_MOCK_DEVICES", 1); }

mock::Device& device(int index) {
  REQUIRE(index >= 0 && index < device_count());
  return state.devices[index];
}

// For the calls that a stream capture forbids.
mock::Device& slow_device(int index) {
  ++state.slow_calls;
  return device(index);
}

NibbleStatus guarded(const std::function<void()>& call) {
  std::lock_guard lock(state.mutex);
  try {
    call();
    return NIBBLE_OK;
  } catch (const Failure& failure) {
    std::snprintf(last_error, sizeof last_error, "mock GPU: %s", failure.text.c_str());
    return failure.status;
  } catch (const std::bad_alloc&) {
    std::snprintf(last_error, sizeof last_error, "mock GPU: out of host memory");
    return NIBBLE_OUT_OF_MEMORY;
  }
}

template <class Launch>
void enqueue(NibbleQueue queue, const Launch& launch, void (*check)(const Launch&),
             void (*run)(Memory&, const Launch&)) {
  check(launch);
  device(queue.device).enqueue(queue.stream, [=](Memory& memory) { run(memory, launch); });
}

uint8_t* either_side(Memory& memory, const char* name, const void* address, size_t bytes) {
  REQUIRE(address != nullptr);
  if (memory.holds(address)) return memory.view<uint8_t>(name, address, bytes, 1);
  return static_cast<uint8_t*>(const_cast<void*>(address));
}

}  // namespace

NibbleStatus mock::emulate(NibbleQueue queue, const std::function<void(const nibble::Target&)>& launch) {
  return guarded([&] { launch({device(queue.device), queue.stream}); });
}

// Not in the header: how often anyone has allocated, freed or waited.
extern "C" NIBBLE_EXPORT int64_t nibble_mock_slow_calls() {
  std::lock_guard lock(state.mutex);
  return state.slow_calls;
}

// Nor is this: the bytes that are allocated on the first device.
extern "C" NIBBLE_EXPORT int64_t nibble_mock_held_bytes() {
  std::lock_guard lock(state.mutex);
  return device(0).memory.held();
}

// Nor is this: the bytes that nibble_pin has pinned for the first device.
extern "C" NIBBLE_EXPORT int64_t nibble_mock_pinned_bytes() {
  std::lock_guard lock(state.mutex);
  return device(0).memory.pinned();
}

// Nor is this: how many recordings have been replayed.
extern "C" NIBBLE_EXPORT int64_t nibble_mock_replays() {
  std::lock_guard lock(state.mutex);
  return state.replays;
}

// Nor is this: the launches and copies that the first device has been given, and that nobody has waited for.
extern "C" NIBBLE_EXPORT int64_t nibble_mock_pending() {
  std::lock_guard lock(state.mutex);
  return device(0).pending();
}

// Nor this: which GPU, and which build of the library, the mock stands in for.
extern "C" NIBBLE_EXPORT void nibble_mock_pose(int32_t capability, bool built_for_sm90a) {
  std::lock_guard lock(state.mutex);
  state.capability = capability;
  state.built_for_sm90a = built_for_sm90a;
}

// Nor this. Where the plugin finds it, it sets no memory aside for a driver's context, pages or graphs.
extern "C" NIBBLE_EXPORT void nibble_has_no_driver() {}

int32_t nibble_abi_version() { return NIBBLE_ABI_VERSION; }

const char* nibble_last_error() { return last_error; }

NibbleStatus nibble_device_count(int32_t* count) {
  return guarded([&] {
    *count = device_count();
    if (*count == 0) throw Failure{NIBBLE_FAILED, "no device"};
  });
}

NibbleStatus nibble_device_info(int32_t index, NibbleDeviceInfo* info) {
  return guarded([&] {
    device(index);
    REQUIRE(state.capability == 90 || state.capability == 86);
    // An H100's or an RTX 3090's, so that the planner chooses as it does there.
    *info = state.capability == 90
                ? NibbleDeviceInfo{"Nibble mock GPU", Memory::capacity(), 90, 132, 227 << 10, 228 << 10, 1}
                : NibbleDeviceInfo{"Nibble mock GPU", Memory::capacity(), 86, 82, 99 << 10, 100 << 10, 1};
  });
}

NibbleStatus nibble_current_device(int32_t* index) {
  return guarded([&] { device(*index = 0); });
}

NibbleStatus nibble_allocate(int32_t index, size_t bytes, void** pointer) {
  return guarded([&] { *pointer = slow_device(index).memory.allocate(bytes); });
}

NibbleStatus nibble_free(int32_t index, void* pointer) {
  return guarded([&] { slow_device(index).release([=](Memory& memory) { memory.free(pointer); }); });
}

NibbleStatus nibble_allocate_pinned(int32_t index, size_t bytes, void** pointer) {
  return guarded([&] { *pointer = slow_device(index).memory.allocate_pinned(bytes); });
}

NibbleStatus nibble_pin(int32_t index, void* pointer, size_t bytes) {
  return guarded([&] { slow_device(index).memory.pin(pointer, bytes); });
}

NibbleStatus nibble_unpin(int32_t index, void* pointer) {
  return guarded([&] { slow_device(index).release([=](Memory& memory) { memory.unpin(pointer); }); });
}

NibbleStatus nibble_free_bytes(int32_t index, size_t* bytes) {
  return guarded([&] { *bytes = Memory::capacity() - std::min(device(index).memory.held(), Memory::capacity()); });
}

NibbleStatus nibble_stream_create(int32_t index, void** stream) {
  return guarded([&] { *stream = slow_device(index).create_stream(); });
}

NibbleStatus nibble_stream_synchronize(NibbleQueue queue) {
  return guarded([&] {
    if (forbids_spinning()) device(queue.device).spin_until_done(queue.stream);
    slow_device(queue.device).synchronize(queue.stream);
  });
}

NibbleStatus nibble_stream_sleep(NibbleQueue queue) {
  return guarded([&] { slow_device(queue.device).synchronize(queue.stream); });
}

NibbleStatus nibble_stream_follow(NibbleQueue queue, void* leader_stream) {
  return guarded([&] { device(queue.device).follow(queue.stream, leader_stream); });
}

NibbleStatus nibble_copy(NibbleQueue queue, void* to, const void* from, size_t bytes) {
  return guarded([&] {
    mock::Device& gpu = device(queue.device);
    REQUIRE(!gpu.stream(queue.stream).recording || (gpu.memory.holds(to) && gpu.memory.holds(from)));
    if (forbids_spinning() && !gpu.memory.holds(to)) gpu.spin_until_done(queue.stream);
    const mock::Work copy = [=](Memory& memory) {
      std::memmove(either_side(memory, "copy.to", to, bytes), either_side(memory, "copy.from", from, bytes), bytes);
    };
    gpu.enqueue(queue.stream, copy, [=](Memory& memory) {
      const bool is_upload = memory.is_on_device(to) && !memory.is_on_device(from);
      if (is_upload) memory.spoil(to, bytes);
      return is_upload;
    });
  });
}

NibbleStatus nibble_find_kernel(const char* name, int32_t* kernel) {
  return guarded([&] {
    if (mock::Kernel(name).needs_sm90a && !state.built_for_sm90a) throw Failure{NIBBLE_FAILED, "no sm_90a kernels"};
    auto& known = state.kernels;
    auto found = std::find_if(known.begin(), known.end(), [&](const auto& other) { return other.name == name; });
    *kernel = found - known.begin();
    if (found == known.end()) known.emplace_back(name);
  });
}

NibbleStatus nibble_stage(NibbleQueue queue, const NibbleStage* stage) {
  return guarded([&] { enqueue(queue, *stage, mock::check_stage, mock::run_stage); });
}

NibbleStatus nibble_route(NibbleQueue queue, const NibbleRoute* route) {
  return guarded([&] {
    enqueue(queue, *route, mock::check_route, mock::run_route);
    device(queue.device).stream(queue.stream).fresh = route->tiles;
  });
}

NibbleStatus nibble_gemm(NibbleQueue queue, int32_t handle, const NibbleGemm* gemm) {
  return guarded([&] {
    REQUIRE(handle >= 0 && static_cast<size_t>(handle) < state.kernels.size());
    REQUIRE(!state.kernels[handle].needs_sm90a || state.capability == 90);
    mock::check_gemm(state.kernels[handle], *gemm);
    const void* fresh = device(queue.device).stream(queue.stream).fresh;
    const bool loads_early = gemm->tiles_ready || gemm->tile_slots == 0;
    REQUIRE(!(loads_early && fresh && (gemm->tiles == fresh || gemm->weights.values == fresh)));
    device(queue.device).enqueue(queue.stream, [handle, launch = *gemm](Memory& memory) {
      mock::Gemm(memory, state.kernels[handle], launch).run();
    });
  });
}

NibbleStatus nibble_combine(NibbleQueue queue, const NibbleCombine* combine) {
  return guarded([&] { enqueue(queue, *combine, mock::check_combine, mock::run_combine); });
}

NibbleStatus nibble_lone_token(NibbleQueue queue, const NibbleToken* token) {
  return guarded([&] {
    REQUIRE(state.capability == 90);
    enqueue(queue, *token, mock::check_token, mock::run_token);
  });
}

NibbleStatus nibble_record_begin(NibbleQueue queue) {
  return guarded([&] { device(queue.device).begin_recording(queue.stream); });
}

NibbleStatus nibble_record_end(NibbleQueue queue, void** recording) {
  return guarded([&] { *recording = device(queue.device).end_recording(queue.stream); });
}

NibbleStatus nibble_replay(NibbleQueue queue, void* recording) {
  return guarded([&] {
    device(queue.device).replay(queue.stream, recording);
    ++state.replays;
  });
}

NibbleStatus nibble_record_destroy(int32_t index, void* recording) {
  return guarded([&] { device(index).destroy_recording(recording); });
}
