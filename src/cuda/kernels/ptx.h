// Every instruction that C++ cannot spell, and every access to memory. The tests compile the other
// headers for the host, against an emulation of this one.
#pragma once

#include "cuda/kernels/types.h"

#define TAILFUSE_INLINE __forceinline__
// For a long lambda with several callers. A real call would put the sums on the stack.
#define TAILFUSE_INLINE_LAMBDA __attribute__((always_inline))
#define TAILFUSE_UNROLL _Pragma("unroll")
#define TAILFUSE_ROLLED _Pragma("unroll 1")
#define TAILFUSE_TABLE __device__ const
#define TAILFUSE_KERNEL(name, threads) \
  extern "C" __global__ void __launch_bounds__(threads) name(const Arguments args)
// It may take all of a multiprocessor's registers, and so never spills to make room for more
// blocks.
#define TAILFUSE_WIDE_KERNEL(name, threads) \
  extern "C" __global__ void __launch_bounds__(threads, 1) name(const Arguments args)

namespace tailfuse::cuda::ptx {

TAILFUSE_INLINE int thread_index() { return threadIdx.x; }
TAILFUSE_INLINE int block_index() { return blockIdx.x; }
TAILFUSE_INLINE int block_count() { return gridDim.x; }

// Arithmetic

TAILFUSE_INLINE unsigned to_bits(float x) { return __float_as_uint(x); }
TAILFUSE_INLINE float from_bits(unsigned bits) { return __uint_as_float(bits); }
TAILFUSE_INLINE float absolute(float x) { return fabsf(x); }

// Error: 2 ulp. Exact division would put a subroutine call into every activation.
TAILFUSE_INLINE float divide(float x, float y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// The compiler never merges the first with an addition.
TAILFUSE_INLINE float multiply(float x, float y) { return __fmul_rn(x, y); }
TAILFUSE_INLINE float multiply_add(float x, float y, float z) { return __fmaf_rn(x, y, z); }

// Error: 2 ulp.
TAILFUSE_INLINE float square_root(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Error: 2 ulp.
TAILFUSE_INLINE float inverse_root(float x) {
  asm("rsqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Error: 2 ulp.
TAILFUSE_INLINE float power_of_two(float x) {
  asm("ex2.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// These two are one instruction each, because they take subnormal numbers for 0.
TAILFUSE_INLINE float quick_power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TAILFUSE_INLINE float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TAILFUSE_INLINE float max_or_nan(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

TAILFUSE_INLINE float min_or_nan(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// Both round to nearest, ties to even.
TAILFUSE_INLINE unsigned to_half_pair(float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

TAILFUSE_INLINE unsigned to_bfloat_pair(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

TAILFUSE_INLINE float from_half(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// The low or the high halves of two words, as one.
TAILFUSE_INLINE unsigned join_halves(unsigned first, unsigned second, bool high) {
  return __byte_perm(first, second, high ? 0x7632 : 0x5410);
}

// For each half: the larger of `largest` and the magnitude of `pair`, or 0x7FFF if either is NaN.
template <bool kBfloat>
TAILFUSE_INLINE unsigned widen_range(unsigned largest, unsigned pair) {
  if constexpr (kBfloat) {
    asm("{ .reg .b32 size; abs.bf16x2 size, %1; max.NaN.bf16x2 %0, %0, size; }"
        : "+r"(largest)
        : "r"(pair));
  } else {
    asm("{ .reg .b32 size; abs.f16x2 size, %1; max.NaN.f16x2 %0, %0, size; }"
        : "+r"(largest)
        : "r"(pair));
  }
  return largest;
}

// The value itself, as something that the compiler cannot take apart. It then adds offsets to an
// address as it stands, where it would otherwise work out each sum again from its terms.
TAILFUSE_INLINE unsigned opaque(unsigned x) {
  asm("" : "+r"(x));
  return x;
}

template <class T>
TAILFUSE_INLINE T* opaque(T* address) {
  asm("" : "+l"(address));
  return address;
}

// Starts a path that few tiles take. It only signals an event to a profiler, and is what tells
// such a path from the others in the machine code.
template <Rare kWhy>
TAILFUSE_INLINE void rarely() {
  asm volatile("pmevent %0;" ::"n"(static_cast<int>(kWhy)));
}

// Ends the kernel, and fails the stream.
TAILFUSE_INLINE void trap() { asm volatile("trap;"); }

// Warps. All 32 lanes make each call together.

inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

TAILFUSE_INLINE void sync_warp() { __syncwarp(); }
TAILFUSE_INLINE void sync_block() { __syncthreads(); }
TAILFUSE_INLINE unsigned ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }
TAILFUSE_INLINE bool any(bool vote) { return __any_sync(kAllLanes, vote); }
TAILFUSE_INLINE unsigned warp_max(unsigned x) { return __reduce_max_sync(kAllLanes, x); }

template <class T>
TAILFUSE_INLINE T shuffle(T x, int lane) {
  return __shfl_sync(kAllLanes, x, lane);
}

template <class T>
TAILFUSE_INLINE T shuffle_xor(T x, int mask) {
  return __shfl_xor_sync(kAllLanes, x, mask);
}

// Global memory

template <class T>
TAILFUSE_INLINE T load(const T* from) {
  return *from;
}

// From memory that this kernel never writes.
TAILFUSE_INLINE float load_constant(const float* from) { return __ldg(from); }
TAILFUSE_INLINE unsigned short load_constant(const unsigned short* from) { return __ldg(from); }

TAILFUSE_INLINE void load_constant_two(const float* from, float& first, float& second) {
  const float2 two = __ldg(reinterpret_cast<const float2*>(from));
  first = two.x, second = two.y;
}

TAILFUSE_INLINE void load_constant_four(const float* from, float* to) {
  const float4 four = __ldg(reinterpret_cast<const float4*>(from));
  to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
}

// The same, where what follows is wanted soon: the L2 cache fetches 256 bytes around it.
TAILFUSE_INLINE void stream_four(const float* from, float* to) {
  asm volatile("ld.global.nc.L2::256B.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3])
               : "l"(__cvta_generic_to_global(from)));
}

template <class T>
TAILFUSE_INLINE void store(T* to, T value) {
  *to = value;
}

// Adds 1, and returns what it was before. It orders nothing else.
TAILFUSE_INLINE unsigned count_up(unsigned* counter) { return atomicAdd(counter, 1U); }

// Brings a line into the L2 cache.
TAILFUSE_INLINE void prefetch(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(from)));
}

// Shared memory, by 32-bit address

TAILFUSE_INLINE unsigned shared_base() {
  extern __shared__ __align__(128) unsigned char memory[];
  return static_cast<unsigned>(__cvta_generic_to_shared(memory));
}

TAILFUSE_INLINE float load_shared(unsigned from) {
  float x;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(x) : "r"(from) : "memory");
  return x;
}

template <int kCount>
TAILFUSE_INLINE void store_shared(unsigned to, const float (&x)[kCount]) {
  if constexpr (kCount == 4) {
    asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(to), "f"(x[0]), "f"(x[1]),
                 "f"(x[2]), "f"(x[3])
                 : "memory");
  } else if constexpr (kCount == 2) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(to), "f"(x[0]), "f"(x[1]) : "memory");
  } else {
    static_assert(kCount == 1);
    asm volatile("st.shared.f32 [%0], %1;" ::"r"(to), "f"(x[0]) : "memory");
  }
}

TAILFUSE_INLINE void store_shared(unsigned to, const Packet& packet) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(packet.pairs[0]),
               "r"(packet.pairs[1]), "r"(packet.pairs[2]), "r"(packet.pairs[3])
               : "memory");
}

// From shared to global memory. All lanes call it together, and `from` must lie in shared memory
// even where the copy is not wanted, so that no load waits for a branch.
template <int kCount>
TAILFUSE_INLINE void copy_out(bool wanted, float* to, unsigned from) {
  if constexpr (kCount == 4) {
    asm volatile(
        "{ .reg .pred wanted; .reg .f32 a, b, c, d; setp.ne.b32 wanted, %0, 0;\n"
        "ld.shared.v4.f32 {a, b, c, d}, [%2]; @wanted st.global.v4.f32 [%1], {a, b, c, d}; }" ::"r"(
            int{wanted}),
        "l"(__cvta_generic_to_global(to)), "r"(from)
        : "memory");
  } else {
    static_assert(kCount == 1);
    asm volatile(
        "{ .reg .pred wanted; .reg .f32 a; setp.ne.b32 wanted, %0, 0;\n"
        "ld.shared.f32 a, [%2]; @wanted st.global.f32 [%1], a; }" ::"r"(int{wanted}),
        "l"(__cvta_generic_to_global(to)), "r"(from)
        : "memory");
  }
}

#define TAILFUSE_ROUND_OUT(text)                                                                 \
  asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %0, 0;\n" text " }" ::"r"(int{wanted}), \
               "l"(__cvta_generic_to_global(to)), "r"(from)                                      \
               : "memory")
#define TAILFUSE_ROUND_OUT_FOUR(type)                 \
  TAILFUSE_ROUND_OUT(                                 \
      ".reg .f32 a, b, c, d; .reg .b32 low, high;\n"  \
      "ld.shared.v4.f32 {a, b, c, d}, [%2];\n"        \
      "cvt.rn." type "x2.f32 low, b, a; cvt.rn." type \
      "x2.f32 high, d, c;\n"                          \
      "@wanted st.global.v2.b32 [%1], {low, high};")
#define TAILFUSE_ROUND_OUT_ONE(type)                       \
  TAILFUSE_ROUND_OUT(                                      \
      ".reg .f32 a; .reg .b16 h; ld.shared.f32 a, [%2];\n" \
      "cvt.rn." type ".f32 h, a; @wanted st.global.b16 [%1], h;")

// The same, but each float is rounded to 16 bits on its way.
template <int kCount, bool kBfloat>
TAILFUSE_INLINE void round_out(bool wanted, void* to, unsigned from) {
  static_assert(kCount == 4 || kCount == 1);
  if constexpr (kCount == 4 && kBfloat) TAILFUSE_ROUND_OUT_FOUR("bf16");
  if constexpr (kCount == 4 && !kBfloat) TAILFUSE_ROUND_OUT_FOUR("f16");
  if constexpr (kCount == 1 && kBfloat) TAILFUSE_ROUND_OUT_ONE("bf16");
  if constexpr (kCount == 1 && !kBfloat) TAILFUSE_ROUND_OUT_ONE("f16");
}

// Barriers in shared memory

TAILFUSE_INLINE void barrier_init(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

TAILFUSE_INLINE void barrier_arrive(unsigned barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier)
               : "memory");
}

#if __CUDA_ARCH__ >= 900
#define TAILFUSE_POLL "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
#else
#define TAILFUSE_POLL "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
#endif

// Waits for the end of the phase with this parity. A new barrier counts as having ended one of
// parity 1. Traps after 2^35 cycles, some 20 seconds, so that a bug cannot hang the card.
TAILFUSE_INLINE void barrier_wait(unsigned barrier, int parity) {
  asm volatile("{ .reg .pred done; .reg .u64 limit, now;\n" TAILFUSE_POLL
               "@done bra READY;\n"
               "mov.u64 limit, %%clock64; add.u64 limit, limit, 0x800000000;\n"
               "AGAIN:\n" TAILFUSE_POLL
               "@done bra READY;\n"
               "mov.u64 now, %%clock64; setp.lt.u64 done, now, limit;\n"
               "@done bra AGAIN;\n"
               "trap;\n"
               "READY: }" ::"r"(barrier),
               "r"(parity)
               : "memory");
}

// sm_80 and later

TAILFUSE_INLINE void copy_packet_async(unsigned to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to),
               "l"(__cvta_generic_to_global(from))
               : "memory");
}

// The barrier's current phase will not end before this thread's copies so far have landed.
TAILFUSE_INLINE void barrier_track_copies(unsigned barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

TAILFUSE_INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Lane 8 i + r gives the address of row r of block i, and lane 4 r + p gets pair p of each row r.
template <int kBlocks>
TAILFUSE_INLINE void load_blocks(unsigned row, unsigned (&to)[kBlocks]) {
  if constexpr (kBlocks == 4) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  } else {
    static_assert(kBlocks == 2);
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1])
                 : "r"(row)
                 : "memory");
  }
}

#define TAILFUSE_MMA(type)                                            \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "  \
               "{%0, %1, %2, %3};"                                    \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// d[16 x 8] += a[16 x 16] b[8 x 16]^T
template <bool kBfloat>
TAILFUSE_INLINE void mma(float* d, const unsigned (&a)[4], const unsigned (&b)[2]) {
  if constexpr (kBfloat) {
    TAILFUSE_MMA("bf16");
  } else {
    TAILFUSE_MMA("f16");
  }
}

// sm_90a

// The barrier's current phase will not end before the bytes have landed.
TAILFUSE_INLINE void copy_bulk_async(unsigned to, const void* from, int bytes, unsigned barrier) {
  asm volatile(
      "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%3], %2;\n"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(barrier)
      : "memory");
}

// Shows this thread's writes to shared memory to the tensor cores and the copy engine.
TAILFUSE_INLINE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

template <int kRegisters>
TAILFUSE_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
TAILFUSE_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

TAILFUSE_INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

TAILFUSE_INLINE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillRunning>
TAILFUSE_INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

// Keeps the compiler from moving a use of the register across a fence or a wait.
TAILFUSE_INLINE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }

// The instruction names each accumulator register. The other operands come first, so that each list
// of names can extend the one before.
// clang-format off
#define TAILFUSE_D8 "%3, %4, %5, %6"
#define TAILFUSE_D16 TAILFUSE_D8 ", %7, %8, %9, %10"
#define TAILFUSE_D24 TAILFUSE_D16 ", %11, %12, %13, %14"
#define TAILFUSE_D32 TAILFUSE_D24 ", %15, %16, %17, %18"
#define TAILFUSE_D40 TAILFUSE_D32 ", %19, %20, %21, %22"
#define TAILFUSE_D48 TAILFUSE_D40 ", %23, %24, %25, %26"
#define TAILFUSE_D56 TAILFUSE_D48 ", %27, %28, %29, %30"
#define TAILFUSE_D64 TAILFUSE_D56 ", %31, %32, %33, %34"
#define TAILFUSE_D72 TAILFUSE_D64 ", %35, %36, %37, %38"
#define TAILFUSE_D80 TAILFUSE_D72 ", %39, %40, %41, %42"
#define TAILFUSE_D88 TAILFUSE_D80 ", %43, %44, %45, %46"
#define TAILFUSE_D96 TAILFUSE_D88 ", %47, %48, %49, %50"
#define TAILFUSE_D104 TAILFUSE_D96 ", %51, %52, %53, %54"
#define TAILFUSE_D112 TAILFUSE_D104 ", %55, %56, %57, %58"
#define TAILFUSE_D120 TAILFUSE_D112 ", %59, %60, %61, %62"
#define TAILFUSE_D128 TAILFUSE_D120 ", %63, %64, %65, %66"
#define TAILFUSE_D256 TAILFUSE_D128 \
  ", %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82" \
  ", %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98" \
  ", %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114" \
  ", %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129, %130"
#define TAILFUSE_R8(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define TAILFUSE_R16(i) TAILFUSE_R8(i), TAILFUSE_R8((i) + 4)
#define TAILFUSE_R24(i) TAILFUSE_R16(i), TAILFUSE_R8((i) + 8)
#define TAILFUSE_R32(i) TAILFUSE_R24(i), TAILFUSE_R8((i) + 12)
#define TAILFUSE_R40(i) TAILFUSE_R32(i), TAILFUSE_R8((i) + 16)
#define TAILFUSE_R48(i) TAILFUSE_R40(i), TAILFUSE_R8((i) + 20)
#define TAILFUSE_R56(i) TAILFUSE_R48(i), TAILFUSE_R8((i) + 24)
#define TAILFUSE_R64(i) TAILFUSE_R56(i), TAILFUSE_R8((i) + 28)
#define TAILFUSE_R72(i) TAILFUSE_R64(i), TAILFUSE_R8((i) + 32)
#define TAILFUSE_R80(i) TAILFUSE_R72(i), TAILFUSE_R8((i) + 36)
#define TAILFUSE_R88(i) TAILFUSE_R80(i), TAILFUSE_R8((i) + 40)
#define TAILFUSE_R96(i) TAILFUSE_R88(i), TAILFUSE_R8((i) + 44)
#define TAILFUSE_R104(i) TAILFUSE_R96(i), TAILFUSE_R8((i) + 48)
#define TAILFUSE_R112(i) TAILFUSE_R104(i), TAILFUSE_R8((i) + 52)
#define TAILFUSE_R120(i) TAILFUSE_R112(i), TAILFUSE_R8((i) + 56)
#define TAILFUSE_R128(i) TAILFUSE_R120(i), TAILFUSE_R8((i) + 60)
#define TAILFUSE_R256(i) TAILFUSE_R128(i), TAILFUSE_R128((i) + 64)

#define TAILFUSE_WGMMA_AS(n, type)                                                        \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %2, 0;\n"                               \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type            \
               " {" TAILFUSE_D##n "}, %0, %1, add, 1, 1, 0, 0; }"                         \
               : "+l"(a), "+l"(b), "+r"(adds), TAILFUSE_R##n(0))

// d[64 x n] += a[64 x 16] b[n x 16]^T, from shared memory, some time before the wait. Unless it
// `adds`, it overwrites d.
#define TAILFUSE_WGMMA(n)                                                                 \
  template <bool kBfloat>                                                                 \
  TAILFUSE_INLINE void wgmma(float (&d)[(n) / 2], Long a, Long b, int adds = 1) {                       \
    if constexpr (kBfloat) TAILFUSE_WGMMA_AS(n, "bf16"); else TAILFUSE_WGMMA_AS(n, "f16"); \
  }

TAILFUSE_WGMMA(8)   TAILFUSE_WGMMA(16)  TAILFUSE_WGMMA(24)  TAILFUSE_WGMMA(32)
TAILFUSE_WGMMA(40)  TAILFUSE_WGMMA(48)  TAILFUSE_WGMMA(56)  TAILFUSE_WGMMA(64)
TAILFUSE_WGMMA(72)  TAILFUSE_WGMMA(80)  TAILFUSE_WGMMA(88)  TAILFUSE_WGMMA(96)
TAILFUSE_WGMMA(104) TAILFUSE_WGMMA(112) TAILFUSE_WGMMA(120) TAILFUSE_WGMMA(128)
TAILFUSE_WGMMA(256)
// clang-format on

}  // namespace tailfuse::cuda::ptx
