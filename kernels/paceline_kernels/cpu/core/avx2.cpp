// The kernels on AVX2 with FMA and F16C. portable.cpp says what each primitive means.
#if defined(__x86_64__)
#include <immintrin.h>

#include "core.h"

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

namespace paceline {
namespace {

constexpr int kTileRows = 6;  // Twelve of the sixteen registers hold sums.
constexpr int kTileVecs = 7;
constexpr int kUnrolledPairs = 16;
constexpr int kWidest = 2;

struct Vec { __m256 low, high; };
struct Ints { __m256i low, high; };
using Pairs = Ints;

inline __m128i load128(const void* from) { return _mm_loadu_si128((const __m128i*)from); }
inline __m256 widen_bfloat(const BFloat* from) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load128(from)), 16));
}

inline Vec splat(float x) { return {_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
inline Vec load(const float* from) { return {_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8)}; }
inline Vec load(const BFloat* from) { return {widen_bfloat(from), widen_bfloat(from + 8)}; }
inline Vec load(const Half* from) {
  return {_mm256_cvtph_ps(load128(from)), _mm256_cvtph_ps(load128(from + 8))};
}
inline void store(float* to, Vec x) { _mm256_storeu_ps(to, x.low), _mm256_storeu_ps(to + 8, x.high); }
inline Half to_half(float x) { return {_cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT)}; }

inline Vec add(Vec a, Vec b) { return {_mm256_add_ps(a.low, b.low), _mm256_add_ps(a.high, b.high)}; }
inline Vec mul(Vec a, Vec b) { return {_mm256_mul_ps(a.low, b.low), _mm256_mul_ps(a.high, b.high)}; }
inline Vec max(Vec a, Vec b) { return {_mm256_max_ps(a.low, b.low), _mm256_max_ps(a.high, b.high)}; }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline Vec fma(Vec a, Vec b, Vec c) {
  return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}

inline Pairs load_pairs(const int8_t* from) {
  return {_mm256_cvtepi8_epi16(load128(from)), _mm256_cvtepi8_epi16(load128(from + 16))};
}
inline Pairs masked(Pairs x, int16_t mask) {
  return {x.low & _mm256_set1_epi16(mask), x.high & _mm256_set1_epi16(mask)};
}
inline Pairs load_lanes(const uint32_t* from) {
  return {_mm256_loadu_si256((const __m256i*)from), _mm256_loadu_si256((const __m256i*)from + 1)};
}
inline void store_lanes(uint32_t* to, Pairs x) {
  _mm256_storeu_si256((__m256i*)to, x.low), _mm256_storeu_si256((__m256i*)to + 1, x.high);
}
inline Pairs shifted_down(Pairs x, int n) { return {_mm256_srli_epi16(x.low, n), _mm256_srli_epi16(x.high, n)}; }
inline Pairs shifted_up(Pairs x, int n) { return {_mm256_slli_epi16(x.low, n), _mm256_slli_epi16(x.high, n)}; }
inline Pairs either(Pairs a, Pairs b) { return {a.low | b.low, a.high | b.high}; }
inline Pairs look_up(const uint8_t* table, Pairs indices) {
  const __m256i twice = _mm256_broadcastsi128_si256(load128(table));
  return {_mm256_shuffle_epi8(twice, indices.low), _mm256_shuffle_epi8(twice, indices.high)};
}
inline Word load_bytes(const uint8_t* from) { return Word(_mm256_cvtepu8_epi16(load128(from))); }
inline Pairs widen(Word x) {
  return {_mm256_cvtepi8_epi16(_mm256_castsi256_si128(__m256i(x))),
          _mm256_cvtepi8_epi16(_mm256_extracti128_si256(__m256i(x), 1))};
}
inline Word look_up(const int8_t* table, Word indices) {
  return Word(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load128(table)), __m256i(indices)));
}
inline Ints dot_pairs(Ints sums, Pairs weights, const int16_t* pair) {
  int32_t both;
  std::memcpy(&both, pair, sizeof both);
  const __m256i x = _mm256_set1_epi32(both);
  sums.low = _mm256_add_epi32(sums.low, _mm256_madd_epi16(weights.low, x));
  sums.high = _mm256_add_epi32(sums.high, _mm256_madd_epi16(weights.high, x));
  // Left alone, the compiler regroups an unrolled loop's additions and runs out of registers.
  asm("" : "+x"(sums.low), "+x"(sums.high));
  return sums;
}
inline Vec to_floats(Ints x) { return {_mm256_cvtepi32_ps(x.low), _mm256_cvtepi32_ps(x.high)}; }
inline Vec to_floats(Word x) {
  return to_floats(Ints{_mm256_cvtepi16_epi32(_mm256_castsi256_si128(__m256i(x))),
                        _mm256_cvtepi16_epi32(_mm256_extracti128_si256(__m256i(x), 1))});
}

#include "kernels.h"

}  // namespace

const Kernels kAvx2 = kKernels;

}  // namespace paceline

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
