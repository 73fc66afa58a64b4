// RoPE with the cache write, and attention over paged keys under a tree mask.

inline void rotate(const AttentionCall& call, float* head, const float* angles, Norm norm) {
  if (norm.weight) normalise(head, head, call.cache.head_dim, norm);
  const int half = call.rotated / 2;
  for (int i = 0; i < half; ++i) {
    const float a = head[i], b = head[i + half], cos = angles[i], sin = angles[i + half];
    head[i] = a * cos - b * sin;
    head[i + half] = b * cos + a * sin;
  }
}

template <class Element>
void rotate_and_store_row(const AttentionCall& call, int row) {
  const Cache& cache = call.cache;
  const int dim = cache.head_dim, slot = call.layout.slots[row];
  const float* angles = call.angles + size_t(call.layout.positions[row]) * call.rotated;
  float* queries = call.projected + size_t(row) * call.width;
  for (int head = 0; head < call.heads; ++head) rotate(call, queries + head * dim, angles, call.q_norm);
  for (int head = 0; head < call.stored_heads; ++head) {
    float* key = queries + (call.heads + head) * dim;
    float* value = key + cache.kv_heads * dim;
    rotate(call, key, angles, call.k_norm);
    if (call.v_norm.weight) normalise(value, value, dim, call.v_norm);
    store_head<Element>(cache, slot, head, kKeys, key);
    store_head<Element>(cache, slot, head, kValues, value);
  }
}

void rotate_and_store(const AttentionCall& call) {
  const int rows = call.layout.rows;
  with_element(call.cache, [&](auto element) {
    parallel_for(ceil_div(rows, kLanes), [&](int group) {
      for (int row = group * kLanes; row < std::min(rows, (group + 1) * kLanes); ++row)
        rotate_and_store_row<decltype(element)>(call, row);
    });
  });
}

constexpr int kQueries = std::min(kTileRows, 12);  // In a tile.

// Queries of one segment that read the same KV head, numbered by row and then by head, and the keys
// that they may see. Their scores are [pages, queries, 16], so a tile's inner loops have fixed strides.
struct QueryTile {
  const AttentionCall& call;
  int kv_head, first, count, group;
  int start, rows, cached;  // Of the segment.
  int begin, end;           // `begin` starts a page.
  const int32_t* table;

  QueryTile(const AttentionCall& call, int segment, int kv_head, int first, int count)
      : call(call), kv_head(kv_head), first(first), count(count), group(call.heads / call.cache.kv_heads),
        start(call.layout.starts[segment]), rows(call.layout.starts[segment + 1] - start),
        cached(call.layout.cached[segment]), begin(std::max(0, cached - call.window) / kLanes * kLanes),
        end(cached + (call.causal ? row(count - 1) + 1 - start : rows)),
        table(call.layout.tables + call.layout.table_starts[segment]) {}

  int row(int query) const { return start + (first + query) / group; }
  int head(int query) const { return kv_head * group + (first + query) % group; }
  int position(int key) const { return key < cached ? key : call.layout.positions[start + key - cached]; }

  // Past the end, the last page stands in.
  template <class Element>
  const Element* page(const void* side, int key) const {
    const int index = table[unsigned(std::min(key, end - 1)) / kLanes];
    return static_cast<const Element*>(side) + page_offset(call.cache, index, kv_head);
  }
};

// Hides those of the 16 keys from `key` on that are outside a query's window, or not its ancestors.
inline void mask_page(const QueryTile& tile, int key, float* scores) {
  const AttentionCall& call = tile.call;
  int32_t enters[kLanes], exits[kLanes], at[kLanes];
  for (int i = 0; i < kLanes; ++i) {
    const int row = tile.start + key + i - tile.cached;
    const bool real = key + i < tile.end, in_tree = real && call.causal && row >= tile.start;
    enters[i] = in_tree ? call.layout.enters[row] : 0;
    exits[i] = in_tree ? call.layout.exits[row] : real ? INT32_MAX : 0;
    at[i] = real ? tile.position(key + i) : 0;
  }
  for (int q = 0; q < tile.count; ++q, scores += kLanes) {
    const int enter = call.layout.enters[tile.row(q)], position = call.layout.positions[tile.row(q)];
    const int first = (call.anchored ? tile.cached : position + 1) - call.window, ahead = call.ahead;
#pragma GCC unroll 1
    for (int i = 0; i < kLanes; ++i) {
      const bool near = (at[i] >= first) & (at[i] - position < ahead);
      scores[i] = near & (enters[i] <= enter) & (enter < exits[i]) ? scores[i] : -INFINITY;
    }
  }
}

// Turns scores into softmax numerators, and gives each query's sum of them.
// Hidden keys weigh exactly zero, and each key is added to the lane of its position, not its slot,
// so a node in a tree gets the very sum that it would get as a plain row.
__attribute__((noinline)) void weigh(const QueryTile& tile, float* scores, float* totals) {
  const AttentionCall& call = tile.call;
  const int count = tile.count, width = count * kLanes;
  float peaks[kQueries * kLanes], sums[kQueries * kLanes];
  std::fill_n(peaks, width, -INFINITY), std::fill_n(sums, width, 0.0f);
  for (int key = tile.begin; key < tile.end; key += kLanes) {
    float* page = scores + size_t(key) * count;
    if (key + kLanes > tile.cached || key < tile.cached + tile.rows - call.window) mask_page(tile, key, page);
    for (int i = 0; i < width; i += kLanes) store(peaks + i, max(load(peaks + i), load(page + i)));
  }
  for (int q = 0; q < count; ++q) {
    const float sink = call.sinks ? call.sinks[tile.head(q)] : -INFINITY;
    const float peak = std::max(lane_max(load(peaks + q * kLanes)), sink);
    store(peaks + q * kLanes, splat(peak));
    totals[q] = exponential(sink - peak);
  }

  int branch = tile.cached;  // The first key whose position is not its slot.
  while (branch < tile.end && tile.position(branch) == branch) ++branch;
  for (int key = tile.begin; key < tile.end; key += kLanes) {
    float* page = scores + size_t(key) * count;
    const int stop = std::min(key + kLanes, tile.end);
    for (int i = 0; i < width; ++i) page[i] = bounded_exponential(page[i] - peaks[i]);
    if (stop <= branch)
      for (int i = 0; i < width; i += kLanes) store(sums + i, add(load(sums + i), load(page + i)));
    else
      for (int k = key; k < stop; ++k)
        for (int i = 0, lane = tile.position(k) % kLanes; i < width; i += kLanes) sums[i + lane] += page[i + k - key];
  }
  for (int q = 0; q < count; ++q) totals[q] += lane_sum(load(sums + q * kLanes));
}

inline void apply_gate(const AttentionCall& call, int row, int head) {
  const int dim = call.cache.head_dim, first = (call.heads + 2 * call.stored_heads) * dim;
  const int count = (call.width - first) / call.heads, span = dim / count;
  const float* gates = call.projected + size_t(row) * call.width + first + head * count;
  float* out = call.out + (size_t(row) * call.heads + head) * dim;
  for (int g = 0; g < count; ++g) {
    const float factor = call.gate == Gate::kSigmoid ? sigmoid(gates[g]) : softplus(gates[g]);
    for (int i = 0; i < span; ++i) out[g * span + i] *= factor;
  }
}

// Multiplies scores by one side's scales. Those of slots that were never written may be anything,
// and so may their products, which nothing reads.
inline void apply_scales(const QueryTile& tile, Side side, float unit, float* scores) {
  for (int key = tile.begin; key < tile.end; key += kLanes) {
    const float* scales = page_scales(tile.call.cache, tile.table[key / kLanes], tile.kv_head, side);
    const Vec times = mul(load(scales), splat(unit));
    float* page = scores + size_t(key) * tile.count;
    for (int i = 0; i < tile.count * kLanes; i += kLanes) store(page + i, mul(load(page + i), times));
  }
}

// Running sums for some queries times as many columns of 16 as fill the registers.
template <int Queries, class Element>
struct Products {
  static constexpr int kFit = kTileVecs / (Queries + 1), kColumns = kFit >= 4 ? 4 : kFit >= 2 ? 2 : 1;
  Vec sums[kColumns][Queries];

  // sums[c][q] += x[q][k] * columns[c][k] for k in order. `x` is [Queries, 16].
  void add(const float* x, const Element* const* columns, const Element* const* later, size_t stride, int depth) {
#pragma GCC unroll 1
    for (int k = 0; k < depth; ++k) {
      Vec loaded[kColumns];
      PACELINE_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        __builtin_prefetch(later[c] + k * stride);
        loaded[c] = load(columns[c] + k * stride);
      }
      PACELINE_UNROLL
      for (int q = 0; q < Queries; ++q) {
        PACELINE_UNROLL
        for (int c = 0; c < kColumns; ++c) sums[c][q] = fma(splat(x[q * kLanes + k]), loaded[c], sums[c][q]);
      }
    }
  }

  template <class Body>
  void each(const Body& body) {
    PACELINE_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      PACELINE_UNROLL
      for (int q = 0; q < Queries; ++q) body(sums[c][q], (c * Queries + q) * kLanes);
    }
  }
};

// `queries` is [head_dim / 16, Queries, 16]. Each column is a page of keys.
template <int Queries, class Element>
__attribute__((noinline)) void score_keys(const QueryTile& tile, const float* queries, float* scores) {
  constexpr int kColumns = Products<Queries, Element>::kColumns;
  const Cache& cache = tile.call.cache;
  for (int key = tile.begin; key < tile.end; key += kColumns * kLanes) {
    const Element* pages[2 * kColumns];
    for (int c = 0; c < 2 * kColumns; ++c) pages[c] = tile.page<Element>(cache.keys, key + c * kLanes);
    Products<Queries, Element> products;
    products.each([](Vec& sum, int) { sum = splat(0); });
    for (int i = 0; i < cache.head_dim; i += kLanes) {
      products.add(queries + i * Queries, pages, pages + kColumns, kLanes, kLanes);
      for (const Element*& page : pages) page += kLanes * kLanes;
    }
    products.each([&](Vec& sum, int at) { store(scores + size_t(key) * Queries + at, sum); });
  }
}

// Adds to `mixed`, which is laid out as the queries are. Each column is 16 of a value's elements.
template <int Queries, class Element>
__attribute__((noinline)) void mix_values(const QueryTile& tile, const float* weights, float* mixed) {
  constexpr int kColumns = Products<Queries, Element>::kColumns;
  constexpr int kRun = 8 * kLanes;  // Keys whose values and weights stay in cache while the columns pass.
  const Cache& cache = tile.call.cache;
  const int dim = cache.head_dim;
  for (int run = tile.begin; run < tile.end; run += kRun)
    for (int i = 0; i < dim; i += kColumns * kLanes) {
      Products<Queries, Element> products;
      products.each([&](Vec& sum, int at) { sum = load(mixed + i * Queries + at); });
      for (int key = run; key < std::min(run + kRun, tile.end); key += kLanes) {
        const Element *columns[kColumns], *later[kColumns];
        for (int c = 0; c < kColumns; ++c) {
          const int offset = std::min(i + c * kLanes, dim - kLanes);
          columns[c] = tile.page<Element>(cache.values, key) + offset;
          later[c] = tile.page<Element>(cache.values, key + kRun) + offset;
        }
        products.add(weights + size_t(key) * Queries, columns, later, dim, std::min(kLanes, tile.end - key));
      }
      products.each([&](Vec& sum, int at) { store(mixed + i * Queries + at, sum); });
    }
}

template <class Element>
void attend_tile(const QueryTile& tile) {
  const AttentionCall& call = tile.call;
  const int dim = call.cache.head_dim, count = tile.count;
  const int spare = 4 * kLanes;  // For the columns that run past the end.
  float* queries = scratch<float, AttentionCall>(size_t(count) * (2 * (dim + spare) + tile.end));
  float *mixed = queries + count * dim, *scores = mixed + count * (dim + spare);

  const Vec scale = splat(1 / std::sqrt(float(dim)));
  for (int q = 0; q < count; ++q) {
    const float* query = call.projected + size_t(tile.row(q)) * call.width + tile.head(q) * dim;
    for (int i = 0; i < dim; i += kLanes) store(queries + i * count + q * kLanes, mul(load(query + i), scale));
  }

  float totals[kQueries];
  with_rows<kQueries>(count, [&](auto height) { score_keys<height(), Element>(tile, queries, scores); });
  if (kScaled<Element>) apply_scales(tile, kKeys, kUnit<Element>, scores);
  weigh(tile, scores, totals);
  if (kScaled<Element>) apply_scales(tile, kValues, kUnit<Element>, scores);
  std::fill(mixed, scores, 0.0f);
  with_rows<kQueries>(count, [&](auto height) { mix_values<height(), Element>(tile, scores, mixed); });

  for (int q = 0; q < count; ++q) {
    float* out = call.out + (size_t(tile.row(q)) * call.heads + tile.head(q)) * dim;
    for (int i = 0; i < dim; i += kLanes)
      store(out + i, mul(load(mixed + i * count + q * kLanes), splat(1 / totals[q])));
    if (call.gate != Gate::kNone) apply_gate(call, tile.row(q), tile.head(q));
  }
}

void attend(const AttentionCall& call) {
  const Layout& layout = call.layout;
  std::vector<QueryTile> tiles;
  for (int segment = 0; segment < layout.segments; ++segment) {
    const int rows = layout.starts[segment + 1] - layout.starts[segment];
    const int queries = rows * (call.heads / call.cache.kv_heads);
    for (int kv_head = 0; kv_head < call.cache.kv_heads; ++kv_head)
      for (int first = 0; first < queries; first += kQueries)
        tiles.emplace_back(call, segment, kv_head, first, std::min(kQueries, queries - first));
  }
  with_element(call.cache, [&](auto element) {
    parallel_for(int(tiles.size()), [&](int item) { attend_tile<decltype(element)>(tiles[item]); });
  });
}

void attention(const AttentionCall& call) {
  rotate_and_store(call);
  if (call.out) attend(call);
}
