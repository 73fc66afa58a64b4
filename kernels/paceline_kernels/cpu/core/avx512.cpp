// The kernels on AVX-512 without VNNI, as in Skylake.
#if defined(__x86_64__)
#include <immintrin.h>

#include "core.h"

#if defined(__clang__)
#pragma clang attribute push( \
    __attribute__((target("avx512f,avx512bw,avx512vl,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512vl,fma,f16c")
#endif

namespace paceline {
namespace {

inline __m512i multiply_add(__m512i sums, __m512i a, __m512i b) {
  sums = _mm512_add_epi32(sums, _mm512_madd_epi16(a, b));
  asm("" : "+v"(sums));  // As in avx2.cpp.
  return sums;
}

constexpr int kWidest = 2;

#include "avx512.h"
#include "kernels.h"

}  // namespace

const Kernels kAvx512 = kKernels;

}  // namespace paceline

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
