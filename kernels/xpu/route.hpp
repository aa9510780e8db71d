// Chooses each token's experts, then sorts the routes by expert into rows and tiles.
#pragma once

#include "launch.hpp"
#include "top_k.hpp"

namespace nibble {

struct Choose {
  static constexpr int kSubGroups = 32, kRegisters = 128;

  static void run(const NibbleRoute& route, const sycl::group<2>& group) {
    const int token = static_cast<int>(group.get_group_id(0) * kSubGroups + sub_group().get_group_linear_id());
    const int first = token * route.choice.top_k;
    if (token >= route.choice.tokens) return;
    choose_experts(route.choice, token, route.experts_of_routes + first, route.weights + first);
  }
};

// One work-group. The order of an expert's rows varies from run to run, and no result depends on it.
struct Sort {
  static constexpr int kSubGroups = Choose::kSubGroups, kRegisters = 128, kItems = kSubGroups * kLanes;
  static constexpr int kMaxExperts = 4096;

  static bool also_chooses(const NibbleRoute& route) { return route.choice.tokens <= kSubGroups; }

  static void run(const NibbleRoute& route, const sycl::group<2>& group) {
    using Counter = sycl::atomic_ref<int, sycl::memory_order::relaxed, sycl::memory_scope::work_group,
                                     sycl::access::address_space::local_space>;
    auto& counts = *sycl::ext::oneapi::group_local_memory_for_overwrite<int[kMaxExperts]>(group);
    const int item = static_cast<int>(group.get_local_linear_id()), routes = route.choice.tokens * route.choice.top_k;
    if (also_chooses(route)) Choose::run(route, group);
    for (int expert = item; expert < route.choice.experts; expert += kItems) counts[expert] = 0;
    sycl::group_barrier(group);
    for (int i = item; i < routes; i += kItems) route.rows_of_routes[i] = Counter(counts[route.experts_of_routes[i]])++;
    sycl::group_barrier(group);
    if (item < kLanes) lay_out(route, counts);
    sycl::group_barrier(group);
    for (int i = item; i < routes; i += kItems) {
      route.rows_of_routes[i] += counts[route.experts_of_routes[i]];
      route.tokens_of_rows[route.rows_of_routes[i]] = i / route.choice.top_k;
    }
  }

 private:
  // One sub-group writes the tiles, and turns each expert's count into its first row.
  static void lay_out(const NibbleRoute& route, int* counts) {
    int rows_before = 0, slots_before = 0;
    const auto place = [](int count, int& before) {
      const int first = before + sycl::exclusive_scan_over_group(sub_group(), count, sycl::plus<int>());
      before = sycl::group_broadcast(sub_group(), first + count, kLanes - 1);
      return first;
    };
    for (int expert = lane(); expert - lane() < route.choice.experts; expert += kLanes) {
      const bool is_real = expert < route.choice.experts;
      const int rows = is_real ? counts[expert] : 0, first_row = place(rows, rows_before);
      int slot = place((rows + route.tile_rows - 1) / route.tile_rows, slots_before);
      if (is_real) counts[expert] = first_row;
      for (int done = 0; done < rows; done += route.tile_rows) {
        route.tiles[slot++] = {expert, first_row + done, sycl::min(route.tile_rows, rows - done), 0};
      }
    }
    for (int slot = slots_before + lane(); slot < route.tile_slots; slot += kLanes) route.tiles[slot] = {};
  }
};

inline void launch_route(sycl::queue& queue, const NibbleRoute& route) {
  require(route.choice.experts <= Sort::kMaxExperts && !route.even_tiles, "too many experts, or even tiles");
  if (!Sort::also_chooses(route)) launch<Choose>(queue, ceil_div(route.choice.tokens, Choose::kSubGroups), 1, route);
  launch<Sort>(queue, 1, 1, route);
}

}  // namespace nibble
