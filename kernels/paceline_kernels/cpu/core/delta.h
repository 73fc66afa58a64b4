// Gated DeltaNet over trees, a step at a time, so that a node gets the very bits of a plain row.
//
// A state's columns do not mix. So a strip of 16 of them is carried depth first through the tree,
// and is copied only where a branch must be come back to.

// The input that lies `index` rows into a segment. Negative ones are its tail, or zero at the start.
inline const float* delta_input(const DeltaCall& call, int segment, int index) {
  const Layout& layout = call.layout;
  if (index >= 0) return call.row(layout.starts[segment] + index);
  if (!layout.cached[segment]) return nullptr;
  return call.tails + (size_t(layout.state_slots[segment] + 1) * (call.taps - 1) + index) * call.channels();
}

// One row's queries, keys and values, from the row and its ancestors.
inline void convolve(const DeltaCall& call, int segment, int index, float* out) {
  const int channels = call.channels(), start = call.layout.starts[segment];
  std::fill_n(out, channels, 0.0f);
  for (int tap = call.taps - 1; tap >= 0; --tap) {
    const float* weights = call.convolution + size_t(tap) * channels;
    if (const float* x = delta_input(call, segment, index))
      for (int c = 0; c < channels; ++c) out[c] += weights[c] * x[c];
    index = index >= 0 ? call.layout.parents[start + index] : index - 1;
  }
  for (int c = 0; c < channels; ++c) out[c] = silu(out[c]);
  for (int head = 0; head < 2 * call.key_heads; ++head, out += call.key_dim) {
    float squares = 1e-6f;
    for (int i = 0; i < call.key_dim; ++i) squares += out[i] * out[i];
    const float scale = 1 / std::sqrt(squares * (head < call.key_heads ? call.key_dim : 1));
    for (int i = 0; i < call.key_dim; ++i) out[i] *= scale;
  }
}

struct DeltaStep {
  int row;
  int from, to;  // Levels of the stack of strips.
  float beta, fade;
};

// A segment's rows depth first. A last child takes over its parent's strip.
inline std::vector<DeltaStep> plan_steps(const DeltaCall& call, int segment, int head) {
  const Layout& layout = call.layout;
  const int start = layout.starts[segment];
  std::vector<DeltaStep> steps(layout.starts[segment + 1] - start);
  for (int row = start; row < layout.starts[segment + 1]; ++row) {
    const int parent = start + std::max(layout.parents[row], 0);
    const int from = steps[layout.enters[parent]].to;
    const float* scalars = call.row(row + 1) - 2 * call.value_heads + head;
    const float step = softplus(scalars[call.value_heads] + call.step_bias[head]);
    steps[layout.enters[row]] = {row, from, from + (layout.exits[row] != layout.exits[parent]),
                                 sigmoid(scalars[0]), exponential(call.decay[head] * step)};
  }
  return steps;
}

inline void run_head(const DeltaCall& call, const float* mixed, int segment, int head) {
  const Layout& layout = call.layout;
  const int keys = call.key_dim, values = call.value_dim, strip = keys * kLanes;
  const int key_head = call.tiled ? head % call.key_heads : head * call.key_heads / call.value_heads;
  float* state = call.states + (size_t(layout.state_slots[segment]) * call.value_heads + head) * keys * values;
  const auto out_of = [&](int row) { return call.out + (size_t(row) * call.value_heads + head) * values; };
  const std::vector<DeltaStep> steps = plan_steps(call, segment, head);
  int levels = 1;
  for (const DeltaStep& step : steps) levels = std::max(levels, step.to + 1);
  float* stack = scratch<float, DeltaStep>(size_t(levels) * strip);

  for (int column = 0; column < values; column += kLanes) {
    for (int i = 0; i < keys; ++i)
      store(stack + i * kLanes, layout.cached[segment] ? load(state + i * values + column) : splat(0));
    for (const DeltaStep& step : steps) {
      const float* row = mixed + size_t(step.row) * call.channels();
      const float *q = row + key_head * keys, *k = q + call.key_heads * keys;
      const Vec v = load(row + 2 * call.key_heads * keys + head * values + column);
      const float* before = stack + step.from * strip;
      float* after = stack + step.to * strip;
      Vec recalled = splat(0), out = splat(0);
      multiply_panel<1>(&recalled, k, 0, before, kLanes, keys);
      const Vec update = mul(splat(step.beta), fma(splat(-step.fade), recalled, v));
      for (int i = 0; i < keys; ++i) {
        const Vec now = fma(splat(k[i]), update, mul(splat(step.fade), load(before + i * kLanes)));
        store(after + i * kLanes, now);
        out = fma(splat(q[i]), now, out);
      }
      store(out_of(step.row) + column, out);
    }
    if (layout.settled[segment])
      for (int i = 0; i < keys; ++i) store(state + i * values + column, load(stack + i * kLanes));
  }
  for (const DeltaStep& step : steps) {
    float* out = out_of(step.row);
    const float* gates = call.row(step.row) + call.channels() + head * values;
    normalise(out, out, values, call.norm);
    for (int i = 0; i < values; ++i) out[i] *= silu(gates[i]);
  }
}

inline void save_tail(const DeltaCall& call, int segment) {
  const Layout& layout = call.layout;
  const int rows = layout.starts[segment + 1] - layout.starts[segment], channels = call.channels();
  float* tail = call.tails + size_t(layout.state_slots[segment]) * (call.taps - 1) * channels;
  for (int index = rows - (call.taps - 1); index < rows; ++index, tail += channels) {
    const float* x = delta_input(call, segment, index);
    x ? void(std::copy_n(x, channels, tail)) : void(std::fill_n(tail, channels, 0.0f));
  }
}

void delta_net(const DeltaCall& call) {
  const Layout& layout = call.layout;
  float* mixed = scratch<float, DeltaCall>(size_t(layout.rows) * call.channels());
  parallel_for(layout.rows, [&](int row) {
    const int32_t* starts = layout.starts;
    const int segment = int(std::upper_bound(starts, starts + layout.segments, row) - starts) - 1;
    convolve(call, segment, row - starts[segment], mixed + size_t(row) * call.channels());
  });
  parallel_for(layout.segments * call.value_heads, [&](int item) {
    run_head(call, mixed, item / call.value_heads, item % call.value_heads);
  });
  for (int segment = 0; segment < layout.segments; ++segment)
    if (layout.settled[segment]) save_tail(call, segment);
}
