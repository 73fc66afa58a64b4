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

// Queries of one segment that read the same KV head, numbered by row and then by head.
struct QueryTile {
  int segment, kv_head, first, count;
};

// Turns one row's scores for keys [begin, end) into softmax numerators, and returns their sum.
// Hidden keys weigh exactly zero, and each key is added to the lane of its position, not its slot,
// so a node in a tree gets the very sum that it would get as a plain row.
inline float weigh(const AttentionCall& call, int segment, int row, int head, float* scores,
                   int begin, int end) {
  const Layout& layout = call.layout;
  const int cached = layout.cached[segment], position = layout.positions[row];
  const int shift = layout.starts[segment] - cached;  // From a new key's index to its row.
  const int padded = ceil_div(end, kLanes) * kLanes;
  const int first = (call.anchored ? cached : position + 1) - call.window;
  for (int key = begin; key < std::min(cached, first); ++key) scores[key] = -INFINITY;
  for (int key = cached, enter = layout.enters[row]; key < end; ++key) {
    const bool ancestor = (layout.enters[key + shift] <= enter) & (enter < layout.exits[key + shift]);
    const int at = layout.positions[key + shift];
    const bool near = (at >= first) & (at - position < call.ahead);
    scores[key] = near & (ancestor | !call.causal) ? scores[key] : -INFINITY;
  }
  std::fill(scores + end, scores + padded, -INFINITY);

  const float sink = call.sinks ? call.sinks[head] : -INFINITY;
  const float peak = std::max(largest(scores + begin, padded - begin), sink);
  for (int key = begin; key < padded; ++key) scores[key] = exponential(scores[key] - peak);

  Vec whole_pages = splat(0);
  int key = begin;
  for (; key + kLanes <= cached; key += kLanes) whole_pages = add(whole_pages, load(scores + key));
  float lanes[kLanes];
  store(lanes, whole_pages);
  for (; key < end; ++key)
    lanes[unsigned(key < cached ? key : layout.positions[key + shift]) % kLanes] += scores[key];
  return lane_sum(load(lanes)) + exponential(sink - peak);
}

template <class Element>
inline void prefetch_page(const Element* page, int head_dim) {
  for (int i = 0; i < head_dim * kLanes; i += 64 / sizeof(Element)) __builtin_prefetch(page + i);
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

// Multiplies a tile's scores, [queries, end], by one side's scales. Those of slots that were never
// written may be anything, and so may their products, which nothing reads.
inline void apply_scales(const Cache& cache, const int32_t* table, QueryTile tile, Side side,
                         float unit, float* scores, int begin, int end) {
  for (int key = begin; key < end; key += kLanes) {
    const Vec scales = mul(load(page_scales(cache, table[key / kLanes], tile.kv_head, side)), splat(unit));
    for (int q = 0; q < tile.count; ++q)
      store(scores + q * end + key, mul(load(scores + q * end + key), scales));
  }
}

template <int Queries, class Element>
void attend_tile(const AttentionCall& call, QueryTile tile) {
  const Cache& cache = call.cache;
  const Layout& layout = call.layout;
  const int dim = cache.head_dim, group = call.heads / cache.kv_heads;
  const int start = layout.starts[tile.segment], cached = layout.cached[tile.segment];
  const int32_t* table = layout.tables + layout.table_starts[tile.segment];
  const auto row_of = [&](int q) { return start + (tile.first + q) / group; };
  const auto head_of = [&](int q) { return tile.kv_head * group + (tile.first + q) % group; };
  const auto page_of = [&](const void* side, int key) {
    return static_cast<const Element*>(side) + page_offset(cache, table[key / kLanes], tile.kv_head);
  };

  const int last_row = call.causal ? row_of(Queries - 1) : layout.starts[tile.segment + 1] - 1;
  const int begin = std::max(0, cached - call.window) / kLanes * kLanes;
  const int end = cached + last_row - start + 1, stride = ceil_div(end, kLanes) * kLanes;
  float* queries = scratch<float, AttentionCall>(size_t(Queries) * (dim + stride));
  float* scores = queries + Queries * dim;

  const float scale = 1 / std::sqrt(float(dim));
  for (int q = 0; q < Queries; ++q) {
    const float* query = call.projected + size_t(row_of(q)) * call.width + head_of(q) * dim;
    for (int i = 0; i < dim; ++i) queries[q * dim + i] = query[i] * scale;
  }

  Vec sums[Queries];
  for (int key = begin; key < end; key += kLanes) {
    if (key + kLanes < end) prefetch_page(page_of(cache.keys, key + kLanes), dim);
    prefetch_page(page_of(cache.values, key), dim);
    for (Vec& sum : sums) sum = splat(0);
    multiply_panel<Queries>(sums, queries, dim, page_of(cache.keys, key), kLanes, dim);
    for (int q = 0; q < Queries; ++q) store(scores + q * stride + key, sums[q]);
  }

  float totals[Queries];
  if (kScaled<Element>) apply_scales(cache, table, tile, kKeys, kUnit<Element>, scores, begin, stride);
  for (int q = 0; q < Queries; ++q)
    totals[q] = weigh(call, tile.segment, row_of(q), head_of(q), scores + q * stride, begin, end);
  if (kScaled<Element>) apply_scales(cache, table, tile, kValues, kUnit<Element>, scores, begin, stride);

  for (int i = 0; i < dim; i += kLanes) {
    for (Vec& sum : sums) sum = splat(0);
    for (int key = begin; key < end; key += kLanes)
      multiply_panel<Queries>(sums, scores + key, stride, page_of(cache.values, key) + i, dim,
                              std::min(kLanes, end - key));
    for (int q = 0; q < Queries; ++q)
      store(call.out + (size_t(row_of(q)) * call.heads + head_of(q)) * dim + i,
            mul(sums[q], splat(1 / totals[q])));
  }
  if (call.gate != Gate::kNone)
    for (int q = 0; q < Queries; ++q) apply_gate(call, row_of(q), head_of(q));
}

void attend(const AttentionCall& call) {
  const Layout& layout = call.layout;
  std::vector<QueryTile> tiles;
  for (int segment = 0; segment < layout.segments; ++segment) {
    const int rows = layout.starts[segment + 1] - layout.starts[segment];
    const int queries = rows * (call.heads / call.cache.kv_heads);
    for (int kv_head = 0; kv_head < call.cache.kv_heads; ++kv_head)
      for (int first = 0; first < queries; first += kTileRows)
        tiles.push_back({segment, kv_head, first, std::min(kTileRows, queries - first)});
  }
  with_element(call.cache, [&](auto element) {
    parallel_for(int(tiles.size()), [&](int item) {
      with_rows(tiles[item].count, [&](auto queries) {
        attend_tile<queries(), decltype(element)>(call, tiles[item]);
      });
    });
  });
}

void attention(const AttentionCall& call) {
  rotate_and_store(call);
  if (call.out) attend(call);
}
