// The primitives on AVX-512, given `multiply_add`. portable.cpp says what each means.

constexpr int kTileRows = 16;
constexpr int kTileVecs = 28;
constexpr int kUnrolledPairs = 16;

using Vec = __m512;
using Ints = __m512i;
using Pairs = __m512i;

inline __m256i load256(const void* from) { return _mm256_loadu_si256((const __m256i*)from); }

inline Vec splat(float x) { return _mm512_set1_ps(x); }
inline Vec load(const float* from) { return _mm512_loadu_ps(from); }
inline Vec load(const Half* from) { return _mm512_cvtph_ps(load256(from)); }
inline Vec load(const BFloat* from) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load256(from)), 16));
}
inline void store(float* to, Vec x) { _mm512_storeu_ps(to, x); }
inline Half to_half(float x) { return {_cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT)}; }

inline Vec add(Vec a, Vec b) { return _mm512_add_ps(a, b); }
inline Vec mul(Vec a, Vec b) { return _mm512_mul_ps(a, b); }
inline Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

inline Pairs load_pairs(const int8_t* from) { return _mm512_cvtepi8_epi16(load256(from)); }
inline Pairs masked(Pairs x, int16_t mask) { return _mm512_and_si512(x, _mm512_set1_epi16(mask)); }
inline Pairs load_lanes(const uint32_t* from) { return _mm512_loadu_si512(from); }
inline void store_lanes(uint32_t* to, Pairs x) { _mm512_storeu_si512(to, x); }
inline Pairs shifted_down(Pairs x, int n) { return _mm512_srli_epi16(x, n); }
inline Pairs shifted_up(Pairs x, int n) { return _mm512_slli_epi16(x, n); }
inline Pairs either(Pairs a, Pairs b) { return _mm512_or_si512(a, b); }
inline Pairs look_up(const uint8_t* table, Pairs indices) {
  return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table)), indices);
}
inline Word load_bytes(const uint8_t* from) {
  return Word(_mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i*)from)));
}
inline Pairs widen(Word x) { return _mm512_cvtepi8_epi16(__m256i(x)); }
inline Word look_up(const int8_t* table, Word indices) {
  const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table));
  return Word(_mm256_shuffle_epi8(twice, __m256i(indices)));
}
inline Ints dot_pairs(Ints sums, Pairs weights, const int16_t* pair) {
  int32_t both;
  std::memcpy(&both, pair, sizeof both);
  return multiply_add(sums, weights, _mm512_set1_epi32(both));
}
inline Vec to_floats(Ints x) { return _mm512_cvtepi32_ps(x); }
inline Vec to_floats(Word x) { return to_floats(_mm512_cvtepi16_epi32(__m256i(x))); }
