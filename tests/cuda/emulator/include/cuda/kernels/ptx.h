// Takes the place of src/cuda/kernels/ptx.h when kernels are compiled for the host.
#pragma once

#include <math.h>  // NOLINT(modernize-deprecated-headers): NVRTC has sinf and its kin built in.

#include "cuda/emulator/instructions.h"
#include "cuda/kernels/types.h"

#define TAILFUSE_INLINE inline
#define TAILFUSE_INLINE_LAMBDA
#define TAILFUSE_UNROLL
#define TAILFUSE_ROLLED
#define TAILFUSE_TABLE const
#define TAILFUSE_EXPORT extern "C" [[gnu::visibility("default")]]
#define TAILFUSE_KERNEL(name, threads)                     \
  TAILFUSE_EXPORT const int name##_most_threads = threads; \
  TAILFUSE_EXPORT void name(const Arguments& args)
#define TAILFUSE_WIDE_KERNEL TAILFUSE_KERNEL

namespace tailfuse::cuda::ptx {

using emulator::barrier_arrive;
using emulator::barrier_init;
using emulator::barrier_track_copies;
using emulator::Collective;
using emulator::converge;
using emulator::copy_bulk_async;
using emulator::copy_packet_async;
using emulator::fence_async_proxy;
using emulator::trap;

inline int thread_index() { return emulator::running.thread; }
inline int block_index() { return emulator::running.block; }
inline int block_count() { return emulator::running.blocks; }

inline unsigned to_bits(float x) { return __builtin_bit_cast(unsigned, x); }
inline float from_bits(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float absolute(float x) { return __builtin_fabsf(x); }
inline float multiply(float x, float y) { return x * y; }
inline float multiply_add(float x, float y, float z) { return fmaf(x, y, z); }

// As on a GPU, a quotient that a float could hold may still be off.
inline float divide(float x, float y) {
  return absolute(y) > 0x1p-126f && absolute(y) < 0x1p126f ? x * (1 / y) : x / y;
}

inline float square_root(float x) { return __builtin_sqrtf(x); }
inline float inverse_root(float x) { return static_cast<float>(1 / __builtin_sqrt(x)); }
using emulator::power_of_two;

inline float flushed(float x) { return absolute(x) < 0x1p-126f ? 0 * x : x; }
inline float quick_power_of_two(float x) { return flushed(power_of_two(x)); }
inline float quick_reciprocal(float x) { return flushed(1 / flushed(x)); }

// -0 counts as less than +0, and every NaN comes out as the same one.
inline float max_or_nan(float x, float y) {
  if (x != x || y != y) return from_bits(0x7FFFFFFF);
  return x == y ? from_bits(to_bits(x) & to_bits(y)) : x > y ? x : y;
}

inline float min_or_nan(float x, float y) {
  if (x != x || y != y) return from_bits(0x7FFFFFFF);
  return x == y ? from_bits(to_bits(x) | to_bits(y)) : x < y ? x : y;
}

inline unsigned to_half_pair(float low, float high) {
  return emulator::to_half(low) | emulator::to_half(high) << 16;
}

inline unsigned to_bfloat_pair(float low, float high) {
  return emulator::to_bfloat(low) | emulator::to_bfloat(high) << 16;
}

using emulator::from_half;

inline unsigned join_halves(unsigned first, unsigned second, bool high) {
  return high ? first >> 16 | (second & 0xFFFF0000) : (first & 0xFFFF) | second << 16;
}

template <bool kBfloat>
unsigned widen_range(unsigned largest, unsigned pair) {
  const auto larger = [](unsigned x, unsigned y) {
    const unsigned most = (x & 0x7FFF) > (y & 0x7FFF) ? x & 0x7FFF : y & 0x7FFF;
    return most > (kBfloat ? 0x7F80 : 0x7C00) ? 0x7FFF : most;
  };
  return larger(largest >> 16, pair >> 16) << 16 | larger(largest, pair);
}

template <class T>
T opaque(T x) {
  return x;
}

template <Rare kWhy>
void rarely() {
  emulator::note_rare_path(static_cast<int>(kWhy));
}

inline void sync_warp() { converge({.kind = Collective::sync_warp}); }
inline void sync_block() { converge({.kind = Collective::sync_block}); }
inline unsigned ballot(bool vote) { return converge({.kind = Collective::ballot, .a = vote}); }
inline bool any(bool vote) { return ballot(vote) != 0; }
inline unsigned warp_max(unsigned x) { return converge({.kind = Collective::warp_max, .a = x}); }

template <class T>
T shuffle(T x, int lane) {
  emulator::Word64 bits = 0;
  __builtin_memcpy(&bits, &x, sizeof x);
  bits = converge({.kind = Collective::shuffle, .a = bits, .b = static_cast<unsigned>(lane)});
  __builtin_memcpy(&x, &bits, sizeof x);
  return x;
}

template <class T>
T shuffle_xor(T x, int mask) {
  return shuffle(x, thread_index() % kWarp ^ mask);
}

template <class T>
T load(const T* from) {
  emulator::check_global(from, sizeof(T));
  return *from;
}

inline float load_constant(const float* from) { return load(from); }
inline unsigned short load_constant(const unsigned short* from) { return load(from); }

inline void load_constant_two(const float* from, float& first, float& second) {
  emulator::check_global(from, 8);
  first = from[0];
  second = from[1];
}

inline void load_constant_four(const float* from, float* to) {
  emulator::check_global(from, 16);
  __builtin_memcpy(to, from, 16);
}

inline void stream_four(const float* from, float* to) { load_constant_four(from, to); }

inline unsigned count_up(unsigned* counter) {
  emulator::check_global(counter, sizeof *counter);
  return (*counter)++;
}

inline void prefetch(const void* from) { emulator::check_global(from, 1); }

template <class T>
void store(T* to, T value) {
  emulator::check_global(to, sizeof(T));
  *to = value;
}

inline unsigned shared_base() { return emulator::kSharedBase; }

inline float load_shared(unsigned from) {
  float x = 0;
  emulator::read_shared(from, &x, sizeof x);
  return x;
}

template <int kCount>
void store_shared(unsigned to, const float (&x)[kCount]) {
  emulator::write_shared(to, x, sizeof x);
}

inline void store_shared(unsigned to, const Packet& packet) {
  emulator::write_shared(to, &packet, sizeof packet);
}

template <int kCount>
void copy_out(bool wanted, float* to, unsigned from) {
  emulator::copy_out(wanted ? to : nullptr, from, kCount, nullptr);
}

template <int kCount, bool kBfloat>
void round_out(bool wanted, void* to, unsigned from) {
  emulator::copy_out(wanted ? to : nullptr, from, kCount,
                     kBfloat ? emulator::to_bfloat : emulator::to_half);
}

inline void barrier_wait(unsigned barrier, int parity) {
  converge({.kind = Collective::barrier_wait, .count = parity, .a = barrier});
}

// It lands nothing here, so only a barrier can make a copy readable.
inline void wait_for_copies() {}

template <int kBlocks>
void load_blocks(unsigned row, unsigned (&to)[kBlocks]) {
  converge({.kind = Collective::load_blocks, .count = kBlocks, .a = row, .result = to});
}

template <bool kBfloat>
void mma(float* d, const unsigned (&a)[4], const unsigned (&b)[2]) {
  converge({.kind = Collective::mma, .bfloat = kBfloat, .left = a, .right = b, .result = d});
}

template <int kRegisters>
void shrink_registers() {
  converge({.kind = Collective::set_registers, .count = kRegisters});
}

template <int kRegisters>
void grow_registers() {
  converge({.kind = Collective::set_registers, .count = kRegisters});
}

inline void wgmma_fence() { converge({.kind = Collective::wgmma_fence}); }
inline void wgmma_commit() { converge({.kind = Collective::wgmma_commit}); }

template <int kStillRunning>
void wgmma_wait() {
  converge({.kind = Collective::wgmma_wait, .count = kStillRunning});
}

inline void pin(float& /*x*/) {}

template <bool kBfloat, int kRegisters>
void wgmma(float (&d)[kRegisters], Long a, Long b, int adds = 1) {
  converge({.kind = Collective::wgmma,
            .count = 2 * kRegisters,
            .bfloat = kBfloat,
            .adds = adds != 0,
            .a = static_cast<emulator::Word64>(a),
            .b = static_cast<emulator::Word64>(b),
            .result = d});
}

}  // namespace tailfuse::cuda::ptx
