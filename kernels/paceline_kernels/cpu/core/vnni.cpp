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
#include "kernels.h"

}  // namespace

const Kernels kVnni = kKernels;

}  // namespace paceline

#if defined(__clang__)
#pragma clang attribute pop
#endif
#endif
