// Stands in for attention's Hopper kernel, whose instructions are not emulated, with the one that every GPU has.
namespace nibble::attending {

cudaError_t find_shared_bytes(const Target&, int& bytes) {
  bytes = kMaxSharedBytes;
  return cudaSuccess;
}

cudaError_t attend_on_hopper(const NibbleAttention& a, const Cache& cache, const Target& target) {
  NibbleAttention portable = a;
  portable.tile_rows = 64;
  return attend(portable, cache, false, target);
}

}  // namespace nibble::attending
