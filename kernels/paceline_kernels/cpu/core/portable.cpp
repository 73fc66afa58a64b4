// The kernels in plain C++, for Arm and older x86. The compiler vectorises the lane loops.
#include "core.h"

namespace paceline {
namespace {

constexpr int kTileRows = 4;  // Rows that share each load of a weight.
constexpr int kTileVecs = 2;  // Those that a tile may keep in registers.
constexpr int kUnrolledPairs = 1;  // More takes minutes to compile.
constexpr int kWidest = 2;  // The most inputs that a lane multiplies at once.

struct Vec { float lane[kLanes]; };
struct Ints { int32_t lane[kLanes]; };
struct Pairs { int16_t first[kLanes], second[kLanes]; };  // Two weights of each of 16 outputs.

template <class Lane>
inline Vec each(const Lane& lane) {
  Vec result;
  for (int i = 0; i < kLanes; ++i) result.lane[i] = lane(i);
  return result;
}

inline float from_bits(uint32_t bits) {
  float x;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

// Both conversions move the exponent's bias by a multiplication, which also covers subnormals.
inline float from_half(Half x) {
  return from_bits((x.bits & 0x8000u) << 16 | (x.bits & 0x7fffu) << 13) * 0x1p112f;
}
inline Half to_half(float x) {
  const float scaled = std::min(std::fabs(x), 65504.0f) * 0x1p-112f;
  uint32_t bits;
  std::memcpy(&bits, &scaled, sizeof bits);
  return {uint16_t((std::signbit(x) ? 0x8000 : 0) | (bits + 0xfff + (bits >> 13 & 1)) >> 13)};
}

inline Vec splat(float x) { return each([&](int) { return x; }); }
inline Vec load(const float* from) { return each([&](int i) { return from[i]; }); }
inline Vec load(const Half* from) { return each([&](int i) { return from_half(from[i]); }); }
inline Vec load(const BFloat* from) {
  return each([&](int i) { return from_bits(uint32_t(from[i].bits) << 16); });
}
inline void store(float* to, Vec x) { std::memcpy(to, x.lane, sizeof x.lane); }

inline Vec add(Vec a, Vec b) { return each([&](int i) { return a.lane[i] + b.lane[i]; }); }
inline Vec mul(Vec a, Vec b) { return each([&](int i) { return a.lane[i] * b.lane[i]; }); }
inline Vec max(Vec a, Vec b) { return each([&](int i) { return std::max(a.lane[i], b.lane[i]); }); }
inline float fma(float a, float b, float c) { return a * b + c; }
inline Vec fma(Vec a, Vec b, Vec c) { return add(mul(a, b), c); }

inline Pairs load_pairs(const int8_t* from) {
  Pairs pairs;
  for (int i = 0; i < kLanes; ++i) pairs.first[i] = from[2 * i], pairs.second[i] = from[2 * i + 1];
  return pairs;
}
// Each output's two weights are the halves of 32 bits.
inline Pairs load_lanes(const uint32_t* from) {
  Pairs pairs;
  for (int i = 0; i < kLanes; ++i) pairs.first[i] = from[i], pairs.second[i] = from[i] >> 16;
  return pairs;
}
inline void store_lanes(uint32_t* to, const Pairs& x) {
  for (int i = 0; i < kLanes; ++i) to[i] = uint16_t(x.first[i]) | uint32_t(x.second[i]) << 16;
}
template <class Change>
inline Pairs each(Pairs x, const Change& change) {
  for (int i = 0; i < kLanes; ++i) x.first[i] = change(x.first[i]), x.second[i] = change(x.second[i]);
  return x;
}
inline Pairs masked(Pairs x, int16_t mask) { return each(x, [&](int16_t half) { return half & mask; }); }
inline Pairs shifted_down(Pairs x, int n) { return each(x, [&](uint16_t half) { return half >> n; }); }
inline Pairs shifted_up(Pairs x, int n) { return each(x, [&](uint16_t half) { return half << n; }); }
inline Pairs either(Pairs a, Pairs b) {
  for (int i = 0; i < kLanes; ++i) a.first[i] |= b.first[i], a.second[i] |= b.second[i];
  return a;
}
inline Word load_bytes(const uint8_t* from) {
  Word word;
  for (int i = 0; i < kLanes; ++i) word[i] = from[i];
  return word;
}
// As load_pairs, for signed bytes that are already loaded.
inline Pairs widen(Word x) { return load_pairs(reinterpret_cast<const int8_t*>(&x)); }
// Replaces each byte, which must be below 16, by that entry of the table.
inline Word look_up(const int8_t* table, Word indices) {
  Bytes bytes = Bytes(indices);
  for (int i = 0; i < 2 * kLanes; ++i) bytes[i] = table[bytes[i]];
  return Word(bytes);
}
inline Pairs look_up(const uint8_t* table, Pairs indices) {
  return each(indices, [&](uint16_t half) { return table[half & 15] | table[half >> 8] << 8; });
}
// Adds to each output's sum its two weights times the two inputs at `pair`.
inline Ints dot_pairs(Ints sums, const Pairs& weights, const int16_t* pair) {
  for (int i = 0; i < kLanes; ++i)
    sums.lane[i] += weights.first[i] * pair[0] + weights.second[i] * pair[1];
  return sums;
}
inline Vec to_floats(Ints x) { return each([&](int i) { return float(x.lane[i]); }); }
inline Vec to_floats(Word x) { return each([&](int i) { return float(int16_t(x[i])); }); }

#include "kernels.h"

}  // namespace

const Kernels kPortable = kKernels;

}  // namespace paceline
