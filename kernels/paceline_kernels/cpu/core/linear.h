// Matmul with the norm before it, and the gate or residual after it, fused in.
//
// A panel of 16 outputs is read from memory once and multiplied by a tile of rows at a time, so the
// first few rows of a step cost little more than one. Against Q8_0 weights, activations are rounded
// to 16 bits: without VNNI that multiplies as fast as 8 bits would, and loses next to nothing.

constexpr int kBandRows = 96;  // Rows whose activations stay in cache while the weights pass.

struct InputBlock {
  int16_t values[kBlock];
  float scale;
};

inline void quantise(const float* x, InputBlock& block) {
  const Vec low = load(x), high = load(x + kLanes);
  const float peak = lane_max(max(max(low, high), max(mul(low, splat(-1)), mul(high, splat(-1)))));
  const float inverse = peak > 1e-30f ? 32767 / peak : 0;
  for (int i = 0; i < kBlock; ++i)
    block.values[i] = int16_t(bit_cast<int32_t>(x[i] * inverse + kRounder));
  block.scale = peak / 32767;
}

// Asks for the next panel's memory a little at a time, evenly over all the work on this one.
struct Prefetcher {
  const char* next;
  int bytes_per_step;

  void step() {
    for (int offset = 0; offset < bytes_per_step; offset += 64) __builtin_prefetch(next + offset);
    next += bytes_per_step;
  }
};

struct QuantisedProduct {
  const WeightBlock* weights;  // [panels, blocks]
  const InputBlock* x;         // [blocks, rows]
  int blocks, rows;

  Prefetcher prefetcher(int panel, int tiles) const {
    const auto* next = reinterpret_cast<const char*>(weights + size_t(panel + 1) * blocks);
    return {next, ceil_div(sizeof(WeightBlock), tiles)};
  }

  template <int Rows>
  void tile(int panel, int first_row, Prefetcher& ahead, float* out) const {
    Vec sums[Rows];
    for (Vec& sum : sums) sum = splat(0);
    for (int b = 0; b < blocks; ++b) {
      const WeightBlock& block = weights[size_t(panel) * blocks + b];
      const InputBlock* inputs = x + size_t(b) * rows + first_row;
      ahead.step();
      Ints dots[Rows] = {};
      PACELINE_UNROLL
      for (int pair = 0; pair < kBlock / 2; ++pair) {
        const Pairs column = load_pairs(&block.pairs[pair][0][0]);
        PACELINE_UNROLL
        for (int r = 0; r < Rows; ++r)
          dots[r] = dot_pairs(dots[r], column, inputs[r].values + 2 * pair);
      }
      const Vec scales = load(block.scales);
      PACELINE_UNROLL
      for (int r = 0; r < Rows; ++r)
        sums[r] = fma(to_floats(dots[r]), mul(scales, splat(inputs[r].scale)), sums[r]);
    }
    for (int r = 0; r < Rows; ++r) store(out + r * kLanes, sums[r]);
  }
};

template <class Element>
struct FloatProduct {
  const Element* weights;  // [panels, inputs, 16]
  const float* x;          // [rows, inputs]
  int inputs;

  const Element* column(int panel, int k) const {
    return weights + (size_t(panel) * inputs + k) * kLanes;
  }

  Prefetcher prefetcher(int panel, int tiles) const {
    const auto* next = reinterpret_cast<const char*>(column(panel + 1, 0));
    return {next, ceil_div(kLanes * kLanes * sizeof(Element), tiles)};
  }

  template <int Rows>
  void tile(int panel, int first_row, Prefetcher& ahead, float* out) const {
    Vec sums[Rows];
    for (Vec& sum : sums) sum = splat(0);
    for (int k = 0; k < inputs; k += kLanes) {
      ahead.step();
      multiply_panel<Rows>(sums, x + size_t(first_row) * inputs + k, inputs, column(panel, k),
                           kLanes, std::min(kLanes, inputs - k));
    }
    for (int r = 0; r < Rows; ++r) store(out + r * kLanes, sums[r]);
  }
};

// One panel times up to kBandRows rows, in tiles of nearly equal height; `out` is [rows, 16].
template <class Product>
void multiply_band(const Product& product, int panel, int first_row, int rows, float* out) {
  const int tiles = ceil_div(rows, kTileRows);
  Prefetcher ahead = product.prefetcher(panel, tiles);
  for (int tile = 0; tile < tiles; ++tile) {
    const int begin = rows * tile / tiles, end = rows * (tile + 1) / tiles;
    with_rows(end - begin, [&](auto height) {
      product.template tile<height()>(panel, first_row + begin, ahead, out + begin * kLanes);
    });
  }
}

template <class Product>
void multiply(const LinearCall& call, const Product& product) {
  const int panels = ceil_div(call.outputs, kLanes), bands = ceil_div(call.rows, kBandRows);
  parallel_for(bands * panels, [&](int item) {
    const int band = item / panels, panel = item % panels;
    const int first_row = call.rows * band / bands;
    const int rows = call.rows * (band + 1) / bands - first_row;
    float result[kBandRows * kLanes], up[kBandRows * kLanes];
    multiply_band(product, call.gated ? 2 * panel : panel, first_row, rows, result);
    if (call.gated) {
      multiply_band(product, 2 * panel + 1, first_row, rows, up);
      for (int i = 0; i < rows * kLanes; ++i)
        result[i] = result[i] / (1 + exponential(-result[i])) * up[i];
    }
    const int width = std::min(kLanes, call.outputs - panel * kLanes);
    for (int r = 0; r < rows; ++r) {
      float* out = call.out + size_t(first_row + r) * call.outputs + panel * kLanes;
      const float* sums = result + r * kLanes;
      if (width == kLanes)
        store(out, call.accumulate ? add(load(out), load(sums)) : load(sums));
      else
        for (int i = 0; i < width; ++i) out[i] = call.accumulate ? out[i] + sums[i] : sums[i];
    }
  });
}

void linear(const LinearCall& call) {
  const bool quantised = call.format == Format::kQ8;
  const int blocks = quantised ? call.inputs / kBlock : 0;
  float* normed = scratch<float, LinearCall>(size_t(call.rows) * call.inputs);
  InputBlock* rounded = scratch<InputBlock, LinearCall>(size_t(call.rows) * blocks);
  const float* x = call.norm.weight ? normed : call.x;

  parallel_for(ceil_div(call.rows, kLanes), [&](int group) {
    for (int row = group * kLanes; row < std::min(call.rows, (group + 1) * kLanes); ++row) {
      const size_t at = size_t(row) * call.inputs;
      if (call.norm.weight) normalise(call.x + at, normed + at, call.inputs, call.norm);
      for (int b = 0; b < blocks; ++b)
        quantise(x + at + b * kBlock, rounded[size_t(b) * call.rows + row]);
    }
  });

  if (quantised) {
    const auto* weights = static_cast<const WeightBlock*>(call.weights);
    return multiply(call, QuantisedProduct{weights, rounded, blocks, call.rows});
  }
  with_element(call.format, [&](auto element) {
    using Element = decltype(element);
    multiply(call, FloatProduct<Element>{static_cast<const Element*>(call.weights), x, call.inputs});
  });
}
