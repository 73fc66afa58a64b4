// The kernels on AVX-512 with VNNI.
#if defined(__x86_64__)
#include <immintrin.h>

#include "core.h"

#if defined(__clang__)
#pragma clang attribute push( \
    __attribute__((target("avx512f,avx512bw,avx512vl,avx512vnni,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512vl,avx512vnni,fma,f16c")
#endif

namespace paceline {
namespace {

inline __m512i multiply_add(__m512i sums, __m512i a, __m512i b) {
  return _mm512_dpwssd_epi32(sums, a, b);
}

#include "avx512.h"

constexpr int kWidest = 4;

// Each output's four weights as the bytes of its lane: from two pairs, or from two words of bytes.
inline Pairs quads(Pairs first, Pairs second) {
  const __m512i low_bytes = _mm512_set4_epi32(0x0e0c0e0c, 0x0a080a08, 0x06040604, 0x02000200);
  return _mm512_mask_shuffle_epi8(_mm512_shuffle_epi8(first, low_bytes), 0xcccccccccccccccc, second, low_bytes);
}
inline Pairs load_quads(const Word* from) {
  const __m512i lanes = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
  const __m512i order = lanes | _mm512_slli_epi32(lanes, 16) | _mm512_set1_epi32(kLanes << 16);
  return _mm512_permutexvar_epi16(order, _mm512_loadu_si512(from));
}
inline Pairs plus_128(Pairs bytes) { return bytes ^ _mm512_set1_epi8(-128); }
inline Ints splat_ints(int32_t x) { return _mm512_set1_epi32(x); }
inline Ints dot_quads(Ints sums, Pairs weights, const int8_t* quad) {
  int32_t all;
  std::memcpy(&all, quad, sizeof all);
  return _mm512_dpbusd_epi32(sums, weights, splat_ints(all));
}

#include "kernels.h"

}  // namespace

const Kernels kVnni = kKernels;

}  // namespace paceline

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
