// The elements of a cache. In 8 bits, each head of a key or of a value has a scale of its own.

struct Int8 { uint8_t bits; };
struct E4M3 { uint8_t bits; };

template <class Element>
constexpr bool kScaled = sizeof(Element) == 1;
// The largest code, and what makes up for the way that `load` widens one.
template <class Element>
constexpr float kLargest = std::is_same_v<Element, Int8> ? 127 : 448;
template <class Element>
constexpr float kUnit = std::is_same_v<Element, Int8> ? 1.0f / 256 : 256;

inline Vec load(const Int8* from) { return to_floats(Word(load_bytes(&from->bits) << 8)); }
inline Vec load(const E4M3* from) {
  const Word bits = load_bytes(&from->bits);
  return floats_of<Half>((bits + (bits & 0x80)) << 7);  // The sum moves the sign up by one.
}

// All round to the nearest, and ties to even.
inline void put(float* to, float x) { *to = x; }
inline void put(Half* to, float x) { *to = to_half(x); }
inline void put(BFloat* to, float x) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  to->bits = uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
inline void put(Int8* to, float x) { to->bits = uint8_t(bit_cast<uint32_t>(x + kRounder)); }
inline void put(E4M3* to, float x) {
  const float size = std::fabs(x);
  const uint32_t bits = bit_cast<uint32_t>(size);
  const uint32_t normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  const uint32_t subnormal = bit_cast<uint32_t>(size * 512 + kRounder);
  to->bits = uint8_t((size < 0x1p-6f ? subnormal : normal) | std::signbit(x) << 7);
}

enum Side { kKeys, kValues };

// Where one head's share of a page starts, in the keys and in the values alike.
inline size_t page_offset(const Cache& cache, int page, int kv_head) {
  return (size_t(page) * cache.kv_heads + kv_head) * cache.head_dim * kLanes;
}

inline float* page_scales(const Cache& cache, int page, int kv_head, Side side) {
  return cache.scales + ((size_t(page) * cache.kv_heads + kv_head) * 2 + side) * kLanes;
}

template <class Element>
void store_head(const Cache& cache, int slot, int kv_head, Side side, const float* x) {
  const int dim = cache.head_dim, page = slot / kLanes, row = slot % kLanes;
  float scale = 1;
  if constexpr (kScaled<Element>) {
    float peak = 1e-20f;
    for (int i = 0; i < dim; ++i) peak = std::max(peak, std::fabs(x[i]));
    scale = page_scales(cache, page, kv_head, side)[row] = peak / kLargest<Element>;
  }
  Element* to = static_cast<Element*>(side == kKeys ? cache.keys : cache.values);
  to += page_offset(cache, page, kv_head) + (side == kKeys ? row : row * dim);
  for (int i = 0; i < dim; ++i) put(to + (side == kKeys ? i * kLanes : i), x[i] / scale);
}

// Calls body with a value of the cache's element type.
template <class Body>
inline void with_element(const Cache& cache, const Body& body) {
  with_element(cache.format, body);
  if (cache.format == Format::kInt8) body(Int8());
  if (cache.format == Format::kFp8) body(E4M3());
}
