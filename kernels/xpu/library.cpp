// The C ABI: devices, memory, streams, and the way in to each launch.
#include <cstdio>
#include <cstring>
#include <new>

#include "combine.hpp"
#include "devices.hpp"
#include "registry.hpp"
#include "route.hpp"
#include "stage.hpp"

namespace nibble {
namespace {

thread_local char last_error[1024];

// Turns whatever `work` throws into a status.
template <class Work>
NibbleStatus guard(const char* action, Work work) {
  const auto report = [action](NibbleStatus status, const char* cause) {
    std::snprintf(last_error, sizeof last_error, "%s: %s", action, cause);
    return status;
  };
  try {
    require(!process_is_ending, "the process is ending");
    work();
    return NIBBLE_OK;
  } catch (const std::bad_alloc&) {
    return report(NIBBLE_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return report(NIBBLE_FAILED, error.what());
  } catch (...) {
    return report(NIBBLE_FAILED, "the SYCL runtime gave no reason");
  }
}

template <class Work>
NibbleStatus on_queue(const char* action, NibbleQueue queue, Work work) {
  return guard(action, [&] { work(devices().at(queue.device).queue(queue.stream)); });
}

}  // namespace
}  // namespace nibble

using namespace nibble;

int32_t nibble_abi_version(void) { return NIBBLE_ABI_VERSION; }

const char* nibble_last_error(void) { return last_error; }

NibbleStatus nibble_device_count(int32_t* count) {
  return guard("listing SYCL devices", [&] { *count = static_cast<int32_t>(devices().size()); });
}

NibbleStatus nibble_device_info(int32_t index, NibbleDeviceInfo* info) {
  return guard("describing a SYCL device", [&] {
    namespace facts = sycl::info::device;
    const sycl::device& device = devices().at(index).handle();
    *info = {};
    std::snprintf(info->name, sizeof info->name, "%s%s", kNamePrefix, device.get_info<facts::name>().c_str());
    info->memory_bytes = device.get_info<facts::global_mem_size>();
    info->has_kernels = runs_kernels(device);
  });
}

// SYCL has no such notion.
NibbleStatus nibble_current_device(int32_t* device) {
  *device = 0;
  return NIBBLE_OK;
}

NibbleStatus nibble_allocate(int32_t device, size_t bytes, void** pointer) {
  return on_queue("allocating GPU memory", {device, nullptr}, [&](sycl::queue& queue) {
    *pointer = sycl::aligned_alloc_device(256, bytes, queue);
    if (!*pointer) throw std::bad_alloc();
  });
}

NibbleStatus nibble_free(int32_t device, void* pointer) {
  return on_queue("freeing GPU memory", {device, nullptr}, [&](sycl::queue& queue) {
    devices().at(device).drain();
    sycl::free(pointer, queue);
  });
}

NibbleStatus nibble_stream_create(int32_t device, void** stream) {
  return guard("creating a queue", [&] { *stream = devices().at(device).create_queue(); });
}

NibbleStatus nibble_stream_synchronize(NibbleQueue queue) {
  return on_queue("waiting for the GPU", queue, [](sycl::queue& queue) { nibble::wait(queue); });
}

NibbleStatus nibble_copy(NibbleQueue queue, void* to, const void* from, size_t bytes) {
  return on_queue("copying", queue, [&](sycl::queue& queue) { queue.memcpy(to, from, bytes); });
}

NibbleStatus nibble_find_kernel(const char* name, int32_t* kernel) {
  return guard(name, [&] {
    for (*kernel = 0; *kernel < kKernelCount && std::strcmp(kKernels[*kernel].name, name) != 0;) ++*kernel;
    require(*kernel < kKernelCount, "no such kernel");
  });
}

NibbleStatus nibble_stage(NibbleQueue queue, const NibbleStage* stage) {
  return on_queue("staging rows", queue, [&](sycl::queue& queue) { launch<Stage>(queue, stage->rows, 1, *stage); });
}

NibbleStatus nibble_route(NibbleQueue queue, const NibbleRoute* route) {
  return on_queue("routing", queue, [&](sycl::queue& queue) { launch_route(queue, *route); });
}

NibbleStatus nibble_gemm(NibbleQueue queue, int32_t kernel, const NibbleGemm* gemm) {
  const bool exists = kernel >= 0 && kernel < kKernelCount;
  return on_queue(exists ? kKernels[kernel].name : "finding a GEMM", queue, [&](sycl::queue& queue) {
    require(exists, "no such kernel");
    require(!gemm->gather && !gemm->choice.logits && !gemm->weights.prescaled, "it cannot gather, route or prescale");
    kKernels[kernel].launch(&queue, *gemm);
  });
}

NibbleStatus nibble_combine(NibbleQueue queue, const NibbleCombine* combine) {
  return on_queue("combining experts", queue, [&](sycl::queue& queue) {
    require(combine->weights, "it cannot route");
    launch<Combine>(queue, combine->choice.tokens, ceil_div(combine->width, Combine::kColumns), *combine);
  });
}
