// How a block that goes token by token reads a token. Each quarter of it takes one input, with a thread for each
// channel.
//
// Every instruction here delays a decode step, so the host works out what it can.
#pragma once

#include "recurrent_sequence.cuh"

namespace nibble {
namespace stepping {

using namespace recurrent;

// The last quarter takes the norm's gate. Its first two warps also make the decay and the rate.
enum Role { kQuery, kKey, kValue, kGate, kRoles };

struct Input {
  const char* data;   // the first head's, in the first token; null if there is nothing to read
  int64_t step;       // the bytes from one token to the next
  int first_channel;  // in the convolution, or -1 without one
  int size;           // of one head's
  int sharers;        // how many heads read the same
  int groups;         // the heads, divided by that
};

struct Inputs {
  Input roles[kRoles];
  // The decay's and the rate's.
  Input gates[2];
  // In the convolution's state: the bytes between slots, between channels, and between tokens.
  int64_t slot_step;
  int channel_step, token_step;
  // A sequence with more is left out.
  int most_tokens;
  // How many sequences on lies the state that a block prefetches, or 0.
  int ahead;

  // The norm's gate is read only if the kernel `finishes`.
  Inputs(const NibbleRecurrence& r, bool finishes) {
    const auto input = [&](const NibbleByToken& array, int type, int size, int groups) {
      return Input{
          static_cast<const char*>(array.data), array.stride * bytes_of(type), -1, size, r.heads / groups, groups};
    };
    roles[kQuery] = input(r.query, r.type, r.key_size, r.query_heads);
    roles[kKey] = input(r.key, r.type, r.key_size, r.key_heads);
    roles[kValue] = input(r.value, r.type, r.value_size, r.heads);
    roles[kGate] = input(finishes ? r.norm.gate : NibbleByToken{}, r.type, r.value_size, r.heads);
    gates[0] = input(r.decay, r.gate_type, 1, r.heads);
    gates[1] = input(r.rate, r.gate_type, r.shares_rate ? 0 : 1, r.heads);

    const NibbleConvolution& c = r.convolution;
    const int bytes = bytes_of(r.type), length = c.taps - 1;
    most_tokens = r.records || r.packing.is_decode ? 1 : r.tokens;
    // Enough for the blocks that start next, and a small part of the L2 cache.
    constexpr int64_t kPrefetchedBytes = 10 << 20;
    ahead = r.past ? kPrefetchedBytes / (int64_t{r.heads} * r.value_size * r.key_size * 4) : 0;
    slot_step = int64_t{c.channels} * length * bytes;
    channel_step = c.state_channels_last ? bytes : length * bytes;
    token_step = c.state_channels_last ? c.channels * bytes : bytes;
    for (int role = kQuery; role <= kValue && r.counters; ++role) {
      const int64_t offset = roles[role].data - static_cast<const char*>(c.output);
      roles[role].data = static_cast<const char*>(c.input.data) + offset, roles[role].step = c.input.stride * bytes;
      roles[role].first_channel = offset / bytes;
    }
  }
};

// One element of each token's row. It is zero unless `reads`.
class Cursor {
 public:
  __device__ __forceinline__ Cursor(const Input& input, bool reads, int type, int64_t row, int column)
      : at_(settled(input.data + row * input.step + int64_t{column} * bytes_of(type))),
        step_(reads && input.data ? input.step : 0),
        type_(type) {}

  // Goes on to the next token.
  __device__ __forceinline__ uint32_t fetch() {
    const uint32_t bits = step_ ? fetch_one(at_, type_, 0) : 0;
    at_ += step_;
    return bits;
  }

 private:
  const char* at_;
  int64_t step_;
  int type_;
};

// One channel of the convolution, for one token. Its arrays go by age.
template <int kType>
class Window {
 public:
  // It may be early.
  __device__ __forceinline__ void read(const NibbleConvolution& c, const Inputs& inputs, int slot, int channel) {
    latest_ = channel * inputs.channel_step + (c.taps - 2) * inputs.token_step;
    const char* past = static_cast<const char*>(c.past) + slot * inputs.slot_step;
    bias_ = load_early(c.table + (kTaps * c.channels + channel));
#pragma unroll
    for (int age = 0; age < kTaps; ++age) {
      weights_[age] = load_early(c.table + ((kTaps - 1 - age) * c.channels + channel));
      const char* from = past + latest_ - (age - 1) * inputs.token_step;
      if (age > 0 && age < c.taps && c.past && slot >= 0) bits_[age] = fetch_early(from, kType, 0);
    }
  }

  __device__ __forceinline__ float apply(const NibbleConvolution& c, uint32_t input) {
    float sum = bias_;
    bits_[0] = input;
#pragma unroll
    for (int age = kTaps - 1; age >= 0; --age) sum += weights_[age] * to_float(bits_[age], kType);
    return c.silu ? sum * sigmoid(sum) : sum;
  }

  __device__ __forceinline__ void write(const NibbleConvolution& c, const Inputs& inputs, int slot,
                                        bool has_token) const {
    using Bits = std::conditional_t<kType == NIBBLE_F32, uint32_t, uint16_t>;
#pragma unroll
    for (int age = 0; age < kTaps - 1; ++age) {
      char* to = static_cast<char*>(c.present) + slot * inputs.slot_step + (latest_ - age * inputs.token_step);
      if (age < c.taps - 1)
        store(reinterpret_cast<Bits*>(to), static_cast<Bits>(has_token ? bits_[age] : bits_[age + 1]));
    }
  }

 private:
  float weights_[kTaps] = {}, bias_ = 0;
  uint32_t bits_[kTaps] = {};
  int latest_ = 0;
};

}  // namespace stepping
}  // namespace nibble
