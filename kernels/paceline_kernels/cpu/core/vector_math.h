// Arithmetic that several kernels share. Loops over scalars here are written to be vectorised.

#define PACELINE_UNROLL _Pragma("GCC unroll 16")

template <class To, class From>
inline To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Adding this pushes a float's fraction out, leaving the nearest integer in its low bits.
constexpr float kRounder = 0x1.8p23f;

// For x up to 88.
inline float bounded_exponential(float x) {
  const float shifted = fma(x, 1.44269504f, kRounder), n = shifted - kRounder;
  const float r = fma(n, 2.12194440e-4f, fma(n, -0.693359375f, x));  // ln 2, in two parts.
  float series = 1.0f / 720;
  PACELINE_UNROLL
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = fma(series, r, term);
  // Exactly zero well above the subnormal range, where products with the result would be slow.
  return x < -60.0f ? 0.0f : bit_cast<float>(bit_cast<uint32_t>(series) + (bit_cast<uint32_t>(shifted) << 23));
}

inline float exponential(float x) { return bounded_exponential(std::min(x, 88.0f)); }
inline float sigmoid(float x) { return 1 / (1 + exponential(-x)); }
inline float silu(float x) { return x / (1 + exponential(-x)); }
// The tanh form, since 1 + tanh(u) is twice the sigmoid of 2u.
inline float gelu(float x) { return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }
inline float softplus(float x) { return x > 20 ? x : std::log1p(exponential(x)); }

// For positive normal x; its relative error stays small near 1.
inline float logarithm(float x) {
  const int32_t exponent = (bit_cast<int32_t>(x) - 0x3f3504f3) >> 23;  // Counted from 1 / sqrt(2).
  const float m = bit_cast<float>(bit_cast<int32_t>(x) - exponent * (1 << 23));
  const float s = (m - 1) / (m + 1);
  float series = 2.0f / 9;
  for (float term : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) series = series * (s * s) + term;
  return series * s + float(exponent) * 0.693147181f;
}

// Combines the two halves of the lanes, again and again.
template <class Combine>
inline float fold(Vec x, const Combine& combine) {
  typedef float Quarter __attribute__((vector_size(kLanes)));
  Quarter quarters[4];
  store(reinterpret_cast<float*>(quarters), x);
  const Quarter rest = combine(combine(quarters[0], quarters[2]), combine(quarters[1], quarters[3]));
  return combine(combine(rest[0], rest[2]), combine(rest[1], rest[3]));
}

inline float lane_sum(Vec x) { return fold(x, [](auto a, auto b) { return a + b; }); }
inline float lane_max(Vec x) { return fold(x, [](auto a, auto b) { return a < b ? b : a; }); }

inline float largest(const float* x, int count) {
  Vec best = splat(-INFINITY);
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) best = max(best, load(x + i));
  float result = lane_max(best);
  for (; i < count; ++i) result = std::max(result, x[i]);
  return result;
}

inline void normalise(const float* x, float* out, int width, Norm norm) {
  Vec squares = splat(0);
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
  float total = lane_sum(squares);
  for (; i < width; ++i) total += x[i] * x[i];
  const float scale = 1 / std::sqrt(total / width + norm.eps);
  for (i = 0; i < width; ++i) out[i] = x[i] * scale * norm.weight[i];
}

void rms_norm(const float* x, float* out, int rows, int width, Norm norm) {
  for (size_t row = 0; row < size_t(rows); ++row)
    normalise(x + row * width, out + row * width, width, norm);
}

// sums[r] += x[r][k] * panel[k] for k in order.
template <int Rows, class Element>
inline void multiply_panel(Vec* sums, const float* x, size_t x_stride, const Element* panel,
                           size_t panel_stride, int depth) {
  for (int k = 0; k < depth; ++k) {
    const Vec column = load(panel + k * panel_stride);
    PACELINE_UNROLL
    for (int r = 0; r < Rows; ++r) sums[r] = fma(splat(x[r * x_stride + k]), column, sums[r]);
  }
}

// Calls body with `rows`, from 1 to Rows, as a compile-time constant.
template <int Rows = kTileRows, class Body>
inline void with_rows(int rows, const Body& body) {
  if (rows == Rows) return body(std::integral_constant<int, Rows>());
  if constexpr (Rows > 1) with_rows<Rows - 1>(rows, body);
}

// Calls body with a value of the element type that a float format names.
template <class Body>
inline void with_element(Format format, const Body& body) {
  if (format == Format::kFloat32) body(float());
  if (format == Format::kFloat16) body(Half());
  if (format == Format::kBFloat16) body(BFloat());
}

// Memory that stays with the calling thread, valid until it next asks with the same Use.
template <class Element, class Use>
Element* scratch(size_t count) {
  struct alignas(64) Line { char bytes[64]; };  // So that no load straddles two.
  thread_local std::vector<Line> buffer;
  const size_t lines = count * sizeof(Element) / sizeof(Line) + 1;
  if (buffer.size() < lines) buffer.resize(lines);
  return reinterpret_cast<Element*>(buffer.data());
}
