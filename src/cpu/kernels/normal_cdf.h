// AVX-512 picks any of 16 floats for each lane in one instruction, which leaves the multiply-add
// units free. So there the normal distribution function is a short polynomial for each piece of
// its range. The formula of GELU finds this one in place of the general one.
#pragma once

#include "cpu/kernels/bundle.h"

#if defined(__AVX512F__) && TAILFUSE_WIDTH == 16

namespace tailfuse::cpu::TAILFUSE_ISA {

inline constexpr float kPiecesPerUnit = 2.5625f;

// [power][piece]: the share beyond (piece + r) / kPiecesPerUnit, for |r| <= 1/2. They are fits of
// the relative error at Chebyshev's points, and err by at most 3e-8.
// clang-format off
alignas(64) inline constexpr float kNormalTail[6][kCell] = {
    {0.5f, 0.348178118f, 0.217551902f, 0.12085332f,
     0.059264753f, 0.0255154669f, 0.00960415322f, 0.00315035414f,
     0.000898283732f, 0.00022221102f, 4.76142377e-05f, 8.82639597e-06f,
     1.4140503e-06f, 1.95623471e-07f, 2.33536088e-08f, 0},
    {-0.155684784f, -0.144270241f, -0.114807025f, -0.0784551427f,
     -0.0460400246f, -0.0232012253f, -0.0100403158f, -0.00373116764f,
     -0.0011907008f, -0.000326302543f, -7.67886886e-05f, -1.55178568e-05f,
     -2.6929124e-06f, -4.01297598e-07f, -5.13525578e-08f, 0},
    {-6.58616912e-08f, 0.0109851481f, 0.0174836386f, 0.0179218091f,
     0.0140230013f, 0.0088334633f, 0.00458722096f, 0.0019887886f,
     0.000725311518f, 0.00022359904f, 5.84609734e-05f, 1.29939199e-05f,
     2.45951992e-06f, 3.96983069e-07f, 5.46956009e-08f, 0},
    {0.00395206735f, 0.00310396543f, 0.00113872159f, -0.000738039322f,
     -0.00167869823f, -0.00165299058f, -0.00114221405f, -0.000611986092f,
     -0.000264373026f, -9.39163365e-05f, -2.77529325e-05f, -6.87254669e-06f,
     -1.43335274e-06f, -2.526873e-07f, -3.77552603e-08f, 0},
    {-1.76633648e-06f, -0.000393458526f, -0.000526610413f, -0.00036923142f,
     -0.000101393976f, 8.87013157e-05f, 0.000143455574f, 0.000112436159f,
     6.23124579e-05f, 2.67193227e-05f, 9.20154253e-06f, 2.59522085e-06f,
     6.06539857e-07f, 1.18371467e-07f, 1.93933705e-08f, 0},
    {-8.79286235e-05f, -5.79513508e-05f, 6.73551904e-06f, 5.05103308e-05f,
     4.99826456e-05f, 2.34732288e-05f, -5.22491632e-07f, -9.99242002e-06f,
     -8.96964775e-06f, -5.01626027e-06f, -2.07620678e-06f, -6.74183639e-07f,
     -1.7661624e-07f, -3.79272436e-08f, -6.74436418e-09f, 0},
};
// clang-format on

template <int kCount>
TAILFUSE_INLINE Bundle<kCount> normal_cdf(Bundle<kCount> x) {
  using Lanes = Bundle<kCount>;
  constexpr float kRounder = math::detail::kRounder<0>;
  const Lanes size = smaller(math::abs(x), Lanes((kCell - 1) / kPiecesPerUnit));
  const Lanes piece = size * kPiecesPerUnit + kRounder;
  const Lanes r = size * kPiecesPerUnit - (piece - kRounder);
  const auto coefficient = [&](int power) __attribute__((always_inline)) {
    return each_of<Lanes>([&](int i) __attribute__((always_inline)) {
      return Vec(_mm512_maskz_permutexvar_ps(0xFFFF, reinterpret_cast<__m512i>(piece.at[i].raw),
                                             Vec::load(kNormalTail[power]).raw));
    });
  };
  Lanes tail = coefficient(5);
  unrolled<5>([&](auto i) __attribute__((always_inline)) { tail = tail * r + coefficient(4 - i); });
  return select(x < 0.0f, tail, 1.0f - tail);
}

}  // namespace tailfuse::cpu::TAILFUSE_ISA

#endif
