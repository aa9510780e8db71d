// Holds the emulated atoms to SYCL-TLA's own account of which lane has which element. The kernels and the emulator
// could otherwise share a misreading, and agree with each other.
#include <cute/tensor.hpp>
#include <iostream>
#include <random>
#include <vector>

#include "atoms.hpp"

using namespace cute;
using nibble::kLanes;

namespace {

sycl::queue queue(sycl::cpu_selector_v);
int failures = 0;

template <class T>
T* shared(int count) {
  T* array = sycl::aligned_alloc_shared<T>(64, count, queue);
  std::fill_n(reinterpret_cast<char*>(array), count * sizeof(T), 0);
  return array;
}

template <class Work>
void on_a_sub_group(Work work) {
  const auto kernel = [work](sycl::nd_item<1>) [[sycl::reqd_sub_group_size(kLanes)]] { work(nibble::lane()); };
  queue.parallel_for(sycl::nd_range<1>(kLanes, kLanes), kernel).wait();
}

void report(const char* name, int wrong) {
  std::cout << name << ": " << wrong << " wrong\n";
  failures += wrong;
}

template <class Atom, class T>
using Traits = Copy_Traits<Atom, _1, _0, T, Stride<ScaledBasis<_1, 0>, ScaledBasis<_1, 1>>>;

// `Places` takes a lane and a bit of its registers to a bit of the block, counted row by row.
template <class Atom, class T, class Places>
void check_copy(const char* name) {
  constexpr int kBits = 8 * sizeof(T), kWidth = Atom::AtomWidth * Atom::CopyBits / kBits, kPitch = 64 / sizeof(T);
  constexpr int kSlots = kWidth * Atom::AtomHeight / kLanes;
  T *matrix = shared<T>(kPitch * Atom::AtomHeight), *registers = shared<T>(kLanes * kSlots);
  std::minstd_rand random;
  std::generate_n(matrix, kPitch * Atom::AtomHeight, random);
  std::generate_n(registers, kLanes * kSlots, random);
  on_a_sub_group([=](int lane) {
    nibble::Block<Atom> block({matrix, 64, Atom::AtomHeight, 64});
    block.template copy<T>(0, 0, *reinterpret_cast<T(*)[kSlots]>(registers + lane * kSlots));
  });
  int wrong = 0;
  for (int i = 0; i < kLanes * kSlots; ++i) {
    const int place = Places{}(i / kSlots, i % kSlots * kBits) / kBits;
    wrong += registers[i] != matrix[place / kWidth * kPitch + place % kWidth];
  }
  report(name, wrong);
}

template <class Atom, class T>
void check_load(const char* name) {
  check_copy<Atom, T, typename Traits<Atom, T>::DstLayout>(name);
}

template <class Atom, class T>
void check_store(const char* name) {
  check_copy<Atom, T, typename Traits<Atom, T>::SrcLayout>(name);
}

// A column-major matrix of small integers, and the registers into which `Places` deals it.
template <class T, class Places>
struct Operand {
  // The atom's own register types have another size on the host.
  struct alignas(16) Registers {
    char bytes[size<1>(Places{}) * sizeof_bits_v<T> / 8];
  };

  std::vector<int> values = std::vector<int>(size(Places{}));
  Registers* registers = shared<Registers>(kLanes);

  explicit Operand(int seed) {
    std::minstd_rand random(seed);
    for (int& value : values) value = static_cast<int>(random() % 16) - 8;
    for (int lane = 0; lane < kLanes; ++lane) {
      auto own = recast_ptr<T>(static_cast<void*>(registers + lane));
      for (int slot = 0; slot < size<1>(Places{}); ++slot) own[slot] = T(values[Places{}(lane, slot)]);
    }
  }
};

template <class Sum, class A, class B>
void check_dpas(const char* name) {
  using Atom = XE_DPAS_TT<8, Sum, A, B>;
  using Mma = MMA_Traits<Atom>;
  const Operand<A, typename Mma::ALayout> a(1);
  const Operand<B, typename Mma::BLayout> b(2);
  const Operand<Sum, typename Mma::CLayout> c(3);
  on_a_sub_group([a = a.registers, b = b.registers, c = c.registers](int lane) {
    auto& sums = reinterpret_cast<typename Atom::DVector&>(c[lane]);
    Atom::fma(sums, reinterpret_cast<typename Atom::AVector&>(a[lane]),
              reinterpret_cast<typename Atom::BVector&>(b[lane]), sums);
  });
  int wrong = 0;
  for (int i = 0; i < kLanes * 8; ++i) {
    const int place = typename Mma::CLayout{}(i / 8, i % 8);
    int sum = c.values[place];
    for (int k = 0; k < Atom::K; ++k) sum += a.values[place % 8 + 8 * k] * b.values[place / 8 + kLanes * k];
    wrong += reinterpret_cast<const Sum*>(c.registers)[i] != sum;
  }
  report(name, wrong);
}

}  // namespace

int main() {
  check_load<XE_LOAD_2D<16, 32, 32, 16>, uint16_t>("16-bit rows");
  check_load<XE_LOAD_2D<8, 16, 64, 32>, int8_t>("int8 rows");
  check_load<XE_LOAD_2D<32, 16, 16>, uint16_t>("lines by 16 bits");
  check_load<XE_LOAD_2D<32, 16, 16>, uint8_t>("lines by bytes");
  check_store<XE_STORE_2D<32, 8, 16>, uint32_t>("f32 sums");
  check_store<XE_STORE_2D<16, 8, 16>, uint16_t>("16-bit sums");
  check_dpas<float, half_t, half_t>("f16 DPAS");
  check_dpas<float, bfloat16_t, bfloat16_t>("bf16 DPAS");
  check_dpas<int32_t, int8_t, int4_t>("int8 by int4 DPAS");
  return failures != 0;
}
