// Stands in for attention's Hopper kernel, whose instructions are not emulated, with the one that every GPU has.
namespace nibble::attending {

cudaError_t find_shared_bytes(const Target&, int& bytes) {
  bytes = kMaxSharedBytes;
  return cudaSuccess;
}

int rows_on_hopper(const NibbleAttention& a) { return a.head_dim * 2 <= NIBBLE_TALL_TILE_BYTES ? 64 : 16; }

cudaError_t attend_on_hopper(const NibbleAttention& a, const Cache& cache, const Tiles& tiles, const Target& target) {
  NibbleAttention portable = a;
  portable.tile_rows = tiles.rows;
  return attend(portable, cache, tiles.scope, false, target);
}

}  // namespace nibble::attending
