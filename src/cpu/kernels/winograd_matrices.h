// The matrices of F(m, r), which gets m outputs of an r-tap filter from n = m + r - 1 products:
//   y = output * ((weight * g) . (input * d)),   where y[i] = sum over j of g[j] * d[i + j].
// It is the transpose of multiplying two polynomials by evaluating them at n points and
// interpolating. The points are pairs +p, -p, which share their arithmetic; then 0 if n is even;
// and last infinity, where a polynomial's value is its leading coefficient.
#pragma once

#include <array>

namespace tailfuse::cpu::winograd {

inline constexpr int kMostPoints = 8;

using Matrix = std::array<std::array<double, kMostPoints>, kMostPoints>;

constexpr int point_pairs(int n) { return (n - 1) / 2; }

// Finite point i of n. They minimise the growth of rounding errors, among sixteenths: F(4, 3)
// amplifies them 2.7 times, where the usual 1 and 2 would make it 5.6.
constexpr double interpolation_point(int n, int i) {
  constexpr int kSixteenths[kMostPoints + 1][3] = {{},      {},       {},          {11},       {16},
                                                   {8, 19}, {11, 23}, {6, 14, 26}, {8, 16, 32}};
  const int pair = i / 2;
  return pair < point_pairs(n) ? kSixteenths[n][pair] / (i % 2 == 0 ? 16.0 : -16.0) : 0;
}

// [point][j]: evaluates a polynomial of `size` coefficients. With r of them it is the weight
// matrix, and with m the transpose of the output matrix.
constexpr Matrix evaluation_matrix(int n, int size) {
  Matrix matrix{};
  for (int i = 0; i + 1 < n; ++i) {
    double power = 1;
    for (int j = 0; j < size; ++j, power *= interpolation_point(n, i)) matrix[i][j] = power;
  }
  matrix[n - 1][size - 1] = 1;
  return matrix;
}

// [point][j]: the coefficients of each point's Lagrange polynomial.
constexpr Matrix input_matrix(int n) {
  Matrix matrix{};
  for (int i = 0; i < n; ++i) {
    auto& row = matrix[i];
    row[0] = 1;
    double scale = 1;
    for (int other = 0; other + 1 < n; ++other) {
      if (other == i) continue;
      const double root = interpolation_point(n, other);
      for (int j = n - 1; j >= 0; --j) row[j] = (j > 0 ? row[j - 1] : 0) - root * row[j];
      if (i + 1 < n) scale *= interpolation_point(n, i) - root;
    }
    for (double& coefficient : row) coefficient /= scale;
  }
  return matrix;
}

}  // namespace tailfuse::cpu::winograd
