// Matmul with the norm before it, and the gate or residual after it, fused in.
//
// A panel of 16 outputs is read from memory once and multiplied by a tile of rows at a time, so the
// first few rows of a step cost little more than one.

constexpr int kBandRows = 96;  // Rows whose activations stay in cache while the weights pass.
constexpr int kPanelSums = kBandRows * kLanes;
// From this many rows, as in a prompt, it pays to decode weights once for the band, and to multiply
// each activation by as many panels as the registers allow.
constexpr int kManyRows = 24;
// The same at width 4, below which only Q8_0 has a kernel: with fewer rows, decoding stalls the reads.
constexpr int kQuadRows = 12;
constexpr int kPanels = kTileVecs >= 18 ? 2 : 1;

// The one way that a group's integer products join a row's sums, whichever kernel found them.
template <int Group, bool Offset>
inline Vec add_group(Vec sums, Ints dots, Scale of, const InputBlock& input, int group) {
  sums = fma(to_floats(dots), mul(of.scale, splat(input.scale)), sums);
  if constexpr (!Offset) return sums;
  return fma(of.offset, splat(Group == kBlock ? input.minus_sum : input.minus_half_sums[group]), sums);
}

struct Span {
  const uint8_t* start;
  int bytes;
};

// Asks for the next panel's memory a little at a time, evenly over all the work on this one.
struct Prefetcher {
  const uint8_t* next;
  int bytes_per_step;

  Prefetcher(Span ahead, int steps) : next(ahead.start), bytes_per_step(ceil_div(ahead.bytes, steps)) {}

  void step() {
    for (int offset = 0; offset < bytes_per_step; offset += 64) __builtin_prefetch(next + offset);
    next += bytes_per_step;
  }
};

// Some rows of a call's input, in both forms.
struct Band {
  const float* x;             // [rows, inputs]
  const InputBlock* rounded;  // [blocks, stride], or null to use `x` whatever the weights are.
  int rows, inputs, stride;
  bool narrow;  // Whether `rounded` is at width 4.

  bool shares_blocks() const { return rounded && rows >= (narrow ? kQuadRows : kManyRows); }
};

template <class Block, int Width = 2>
struct QuantisedPanel {
  static constexpr int kRows = Block::kRows;
  const Word* words;

  static int steps(int inputs) { return inputs / Block::kGroup; }

  template <int Rows>
  void tile(const Band& band, int first_row, Prefetcher& ahead, float* out) const {
    Vec sums[Rows];
    for (Vec& sum : sums) sum = splat(0);
    for (unsigned g = 0; g < unsigned(band.inputs) / Block::kGroup; ++g) {
      const Block group(words + g / Block::kGroups * Block::kWords, g % Block::kGroups);
      const unsigned first = g * Block::kGroup;
      const InputBlock* inputs = band.rounded + size_t(first / kBlock) * band.stride + first_row;
      ahead.step();
      Ints dots[Rows];
      PACELINE_UNROLL
      for (int r = 0; r < Rows; ++r) dots[r] = first_sums<Width, Block::kGroup, Block::kOffset>(inputs[r], 0);
#pragma GCC unroll kUnrolledPairs
      for (int c = 0; c < Block::kGroup / Width; ++c) {
        const Pairs column = codes_of<Width>(group, c);
        PACELINE_UNROLL
        for (int r = 0; r < Rows; ++r) dots[r] = dot<Width>(dots[r], column, inputs[r], first % kBlock / Width + c);
      }
      PACELINE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        sums[r] = add_group<Block::kGroup, Block::kOffset>(sums[r], dots[r], scale_of(group), inputs[r], 0);
      }
    }
    for (int r = 0; r < Rows; ++r) store(out + r * kLanes, sums[r]);
  }
};

template <class Element>
struct FloatPanel {
  static constexpr int kRows = std::min(kTileRows, 8);  // Each has its own address to keep in a register.
  const Element* weights;  // [inputs, 16]

  static int steps(int inputs) { return ceil_div(inputs, kLanes); }

  template <int Rows>
  void tile(const Band& band, int first_row, Prefetcher& ahead, float* out) const {
    const float* x = band.x + size_t(first_row) * band.inputs;
    Vec sums[Rows];
    for (Vec& sum : sums) sum = splat(0);
    for (int k = 0; k < band.inputs; k += kLanes) {
      ahead.step();
      multiply_panel<Rows>(sums, x + k, band.inputs, weights + k * kLanes, kLanes,
                           std::min(kLanes, band.inputs - k));
    }
    for (int r = 0; r < Rows; ++r) store(out + r * kLanes, sums[r]);
  }
};

struct Fp8Panel : Fp8Codes {
  static constexpr int kRows = std::min(kTileRows, 8);

  static int steps(int inputs) { return inputs / kBlock; }

  template <int Rows>
  void tile(const Band& band, int first_row, Prefetcher& ahead, float* out) const {
    const float* x = band.x + size_t(first_row) * band.inputs;
    Vec sums[Rows];
    for (Vec& sum : sums) sum = splat(0);
    for (unsigned first = 0; first < unsigned(band.inputs); first += kBlock) {
      ahead.step();
      const Vec times = scale(first);
#pragma GCC unroll 1
      for (unsigned pair = first / 2; pair < (first + kBlock) / 2; ++pair) {
        PACELINE_UNROLL
        for (int odd = 0; odd < 2; ++odd) {
          const Vec column = mul(values(pair, odd), times);
          PACELINE_UNROLL
          for (int r = 0; r < Rows; ++r)
            sums[r] = fma(splat(x[size_t(r) * band.inputs + 2 * pair + odd]), column, sums[r]);
        }
      }
    }
    for (int r = 0; r < Rows; ++r) store(out + r * kLanes, sums[r]);
  }
};

// In tiles of nearly equal height; `out` is [rows, 16].
template <class Panel>
__attribute__((noinline)) void multiply_tiles(Panel panel, Band band, Span next, float* out) {
  const int tiles = ceil_div(band.rows, Panel::kRows);
  Prefetcher ahead(next, Panel::steps(band.inputs) * tiles);
  for (int tile = 0; tile < tiles; ++tile) {
    const int begin = band.rows * tile / tiles, end = band.rows * (tile + 1) / tiles;
    with_rows<Panel::kRows>(end - begin, [&](auto height) {
      panel.template tile<height()>(band, begin, ahead, out + begin * kLanes);
    });
  }
}

// Adds a block from each of some panels, times some rows, to their sums: [Panels, kBandRows, 16].
template <int Rows, int Panels, int Width, int Group, bool Offset, class Codes>
inline void add_block(const Codes* blocks, const InputBlock* inputs, float* sums) {
  PACELINE_UNROLL
  for (int g = 0; g < kBlock / Group; ++g) {
    Ints dots[Panels][Rows];
    PACELINE_UNROLL
    for (int i = 0; i < Panels * Rows; ++i)
      dots[i / Rows][i % Rows] = first_sums<Width, Group, Offset>(inputs[i % Rows], g);
#pragma GCC unroll kUnrolledPairs
    for (int p = g * Group / Width; p < (g + 1) * Group / Width; ++p) {
      Pairs columns[Panels];
      PACELINE_UNROLL
      for (int c = 0; c < Panels; ++c) columns[c] = blocks[c].pair(p);
      PACELINE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        PACELINE_UNROLL
        for (int c = 0; c < Panels; ++c) dots[c][r] = dot<Width>(dots[c][r], columns[c], inputs[r], p);
      }
    }
    PACELINE_UNROLL
    for (int c = 0; c < Panels; ++c) {
      const Scale of = blocks[c].of(g);
      PACELINE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        float* sum = sums + c * kPanelSums + r * kLanes;
        store(sum, add_group<Group, Offset>(load(sum), dots[c][r], of, inputs[r], g));
      }
    }
  }
}

template <int Panels, int Width, int Group, bool Offset>
__attribute__((noinline, flatten)) void add_decoded(const Decoded* blocks, const InputBlock* inputs, int rows,
                                                    const InputBlock* later, float* sums) {
  constexpr int kRows = 4 * Panels;
  for (int r = 0; r < rows; r += kRows) {
    asm volatile("" ::: "memory");  // Or the compiler copies the blocks to the stack first.
    for (size_t i = 0; i < kRows * sizeof *later; i += 64)
      __builtin_prefetch(reinterpret_cast<const char*>(later + r) + i);
    with_rows<kRows>(std::min(kRows, rows - r), [&](auto height) {
      add_block<height(), Panels, Width, Group, Offset>(blocks, inputs + r, sums + r * kLanes);
    });
  }
}

// Rows share decoded blocks, through code that all the formats have in common.
template <int Panels, int Width, class Block>
__attribute__((noinline)) void multiply_decoded(const Matrix& matrix, size_t panel, Band band, float* out) {
  const unsigned blocks = band.inputs / kBlock;
  Prefetcher ahead({matrix.panel(panel + Panels), int(Panels * matrix.panel_bytes)}, blocks);
  Decoded decoded[Panels];
  for (int c = 0; c < Panels; ++c) std::fill_n(out + c * kPanelSums, band.rows * kLanes, 0.0f);
  for (unsigned b = 0; b < blocks; ++b) {
    ahead.step();
#pragma GCC unroll 1
    for (int c = 0; c < Panels; ++c) {
      Block block(matrix.panel(panel + c), band.inputs, matrix.block_bits());
      block.index = b;
      if constexpr (Width == 2) decode(block, decoded[c]);
      else decode_quads(block, decoded[c]);
    }
    const InputBlock* inputs = band.rounded + size_t(b) * band.stride;
    const InputBlock* later = inputs + band.stride;
    add_decoded<Panels, Width, Block::kGroup, Block::kOffset>(decoded, inputs, band.rows, later, out);
  }
}

// One row multiplies codes as they are decoded.
template <class Block>
__attribute__((noinline)) void multiply_codes(Block block, Band band, Span next, float* out) {
  const unsigned blocks = band.inputs / kBlock;
  Prefetcher ahead(next, blocks);
  float sum[kLanes] = {};
  for (; block.index < blocks; ++block.index) {
    ahead.step();
    add_block<1, 1, 2, Block::kGroup, true>(&block, band.rounded + size_t(block.index) * band.stride, sum);
  }
  store(out, load(sum));
}

// A panel's weights as floats, [inputs, 16], until this thread next asks for some.
inline const float* expanded(const Matrix& matrix, size_t panel, int inputs) {
  float* out = scratch<float, Band>(size_t(inputs) * kLanes);
  const void* at = matrix.panel(panel);
  with_element(matrix.format, [&](auto element) {
    for (int i = 0; i < inputs * kLanes; i += kLanes)
      store(out + i, load(static_cast<const decltype(element)*>(at) + i));
  });
  with_block(matrix.format, [&](auto* type) {
    expand<std::remove_pointer_t<decltype(type)>>(static_cast<const Word*>(at), inputs, out);
  });
  with_codes(matrix, panel, inputs, [&](auto block) {
    Decoded decoded;
    for (; block.index < unsigned(inputs) / kBlock; ++block.index) {
      decode(block, decoded);
      expand(decoded, block.kGroup, out + block.index * kBlock * kLanes);
    }
  });
  if (matrix.format == Format::kFp8) {
    const Fp8Codes codes(matrix, panel, inputs);
    for (int i = 0; i < inputs; ++i) store(out + i * kLanes, mul(codes.values(i / 2, i % 2), codes.scale(i)));
  }
  return out;
}

inline void multiply(const Matrix& matrix, size_t panel, const Band& band, float* out) {
  const void* at = matrix.panel(panel);
  const Span next{matrix.panel(panel + 1), int(matrix.panel_bytes)};
  if (is_integer(matrix.format) && !band.rounded)
    return multiply_tiles(FloatPanel<float>{expanded(matrix, panel, band.inputs)}, band, next, out);
  if (matrix.format == Format::kQ8_0 && band.narrow)
    return multiply_tiles(QuantisedPanel<Q8_0, kWidest>{static_cast<const Word*>(at)}, band, next, out);
  with_element(matrix.format, [&](auto element) {
    using Element = decltype(element);
    multiply_tiles(FloatPanel<Element>{static_cast<const Element*>(at)}, band, next, out);
  });
  with_block(matrix.format, [&](auto* type) {
    using Block = std::remove_pointer_t<decltype(type)>;
    multiply_tiles(QuantisedPanel<Block>{static_cast<const Word*>(at)}, band, next, out);
  });
  with_codes(matrix, panel, band.inputs, [&](auto block) {
    if (band.rows == 1) return multiply_codes(block, band, next, out);
    multiply_decoded<1, 2, decltype(block)>(matrix, panel, band, out);
  });
  if (matrix.format == Format::kFp8) multiply_tiles(Fp8Panel{{matrix, panel, unsigned(band.inputs)}}, band, next, out);
}

template <int Panels, int Width>
inline void multiply_integers(const Matrix& matrix, size_t panel, const Band& band, float* out) {
  with_block(matrix.format, [&](auto* type) {
    multiply_decoded<Panels, Width, Stored<std::remove_pointer_t<decltype(type)>>>(matrix, panel, band, out);
  });
  with_codes(matrix, panel, band.inputs, [&](auto block) {
    multiply_decoded<Panels, Width, decltype(block)>(matrix, panel, band, out);
  });
}

// `out` is [count, kBandRows, 16].
inline void multiply_panels(const Matrix& matrix, size_t panel, int count, const Band& band, float* out) {
  if (band.shares_blocks() && count == kPanels && is_integer(matrix.format)) {
    if (band.narrow) return multiply_integers<kPanels, kWidest>(matrix, panel, band, out);
    return multiply_integers<kPanels, 2>(matrix, panel, band, out);
  }
  for (int c = 0; c < count; ++c) multiply(matrix, panel + c, band, out + c * kPanelSums);
}

// For an embedding that is also the head.
void take_rows(const Matrix& matrix, int inputs, const int64_t* rows, int count, float* out) {
  parallel_for(count, [&](int r) {
    const float* weights = expanded(matrix, rows[r] / kLanes, inputs) + rows[r] % kLanes;
    for (int i = 0; i < inputs; ++i) out[size_t(r) * inputs + i] = weights[i * kLanes];
  });
}

// All the rows, normalised and, if any weights want that, rounded.
inline Band prepare(const LinearCall& call) {
  bool round = false, narrow = kWidest == 4 && call.bits == 8;
  for (int i = 0; i < call.count; ++i) {
    round |= call.bits < 32 && is_integer(call.weights[i].format);
    const bool whole_panels = call.weights[i].outputs % (kPanels * kLanes) == 0;
    narrow &= call.weights[i].format == Format::kQ8_0 || (call.rows >= kQuadRows && whole_panels);
  }
  const float most = call.bits == 8 ? 127 : 32767;
  const int blocks = round ? call.inputs / kBlock : 0;
  float* normed = scratch<float, LinearCall>(size_t(call.rows) * call.inputs);
  InputBlock* rounded = scratch<InputBlock, LinearCall>(size_t(call.rows) * blocks);
  const float* x = call.norm.weight ? normed : call.x;
  parallel_for(ceil_div(call.rows, kLanes), [&](int group) {
    const size_t first = group * kLanes, end = std::min(call.rows, (group + 1) * kLanes);
    const size_t at = first * call.inputs;
    if (call.norm.weight) rms_norm(call.x + at, normed + at, int(end - first), call.inputs, call.norm);
    for (size_t b = 0; b < size_t(blocks); ++b)
      for (size_t row = first; row < end; ++row) {
        const float* values = x + row * call.inputs + b * kBlock;
        InputBlock& block = rounded[b * call.rows + row];
        narrow ? quantise<kWidest>(values, most, block) : quantise<2>(values, most, block);
      }
  });
  return {x, round ? rounded : nullptr, call.rows, call.inputs, call.rows, round && narrow};
}

// `sums` is [rows, 16], of which `width` columns are real.
inline void add_bias(float* sums, int rows, const float* bias, size_t stride, int width) {
  for (int r = 0; r < rows; ++r)
    for (int i = 0; i < width; ++i) sums[r * kLanes + i] += bias[r * stride + i];
}

inline void activate(Activation activation, float* gates, const float* up, int count) {
  if (activation == Activation::kSilu)
    for (int i = 0; i < count; ++i) gates[i] = silu(gates[i]) * up[i];
  if (activation == Activation::kGelu)
    for (int i = 0; i < count; ++i) gates[i] = gelu(gates[i]) * up[i];
  if (activation == Activation::kClamped)
    for (int i = 0; i < count; ++i) {
      const float gate = std::min(gates[i], 7.0f);
      gates[i] = gate * sigmoid(1.702f * gate) * (std::clamp(up[i], -7.0f, 7.0f) + 1);
    }
}

void linear(const LinearCall& call) {
  const Band all = prepare(call);
  const int bands = ceil_div(call.rows, kBandRows);
  // The outputs of one item of work.
  const int span = (call.rows >= kManyRows || all.shares_blocks() ? kPanels : 1) * kLanes;
  int spans = 0, outputs = 0;
  for (int i = 0; i < (call.gated() ? 1 : call.count); ++i)
    spans += ceil_div(call.weights[i].outputs, span), outputs += call.weights[i].outputs;

  parallel_for(bands * spans, [&](int item) {
    const int first_row = call.rows * (item / spans) / bands;
    Band band = all;
    band.rows = call.rows * (item / spans + 1) / bands - first_row;
    band.x += size_t(first_row) * call.inputs;
    if (band.rounded) band.rounded += first_row;
    const Matrix* matrix = call.weights;
    int first = item % spans * span, column = 0;
    for (; first >= matrix->outputs; ++matrix)
      first -= ceil_div(matrix->outputs, span) * span, column += matrix->outputs;

    alignas(64) float results[kPanels * kPanelSums], ups[kPanels * kPanelSums];
    const int panels = ceil_div(std::min<int>(span, matrix->outputs - first), kLanes);
    multiply_panels(*matrix, first / kLanes, panels, band, results);
    if (call.gated()) multiply_panels(matrix[1], first / kLanes, panels, band, ups);

    for (int c = 0; c < panels; ++c, first += kLanes) {
      float *result = results + c * kPanelSums, *up = ups + c * kPanelSums;
      const int width = std::min<int>(kLanes, matrix->outputs - first);
      const size_t columns = call.gated() ? 2 * outputs : outputs;
      const auto add_biases = [&](float* sums, int at) {
        if (call.bias) add_bias(sums, band.rows, call.bias + at, 0, width);
        if (call.shifts) add_bias(sums, band.rows, call.shifts + first_row * columns + at, columns, width);
      };
      add_biases(result, column + first);
      if (call.gated()) {
        add_biases(up, outputs + first);
        activate(call.activation, result, up, band.rows * kLanes);
      }
      for (int r = 0; r < band.rows; ++r) {
        float* out = call.out + size_t(first_row + r) * outputs + column + first;
        const float* sums = result + r * kLanes;
        if (width == kLanes)
          store(out, call.accumulate ? add(load(out), load(sums)) : load(sums));
        else
          for (int i = 0; i < width; ++i) out[i] = call.accumulate ? out[i] + sums[i] : sums[i];
      }
    }
  });
}
