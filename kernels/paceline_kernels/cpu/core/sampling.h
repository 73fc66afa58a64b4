// Gumbel noise and top-k over one row of logits. paceline_kernels.noise defines the hash.

inline uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x21f0aaadu;
  x = (x ^ x >> 15) * 0x735a2d97u;
  return x ^ x >> 15;
}

inline float gumbel(uint32_t token, uint64_t key) {
  const uint32_t bits = scramble(scramble(token ^ uint32_t(key)) ^ uint32_t(key >> 32));
  const float uniform = (float(int32_t(bits >> 9)) + 0.5f) * 0x1p-23f;
  return -logarithm(-logarithm(uniform));
}

void add_noise(const float* logits, float* out, int count, const int32_t* ids, uint64_t key,
               float scale) {
  if (ids)
    for (int i = 0; i < count; ++i) out[i] = logits[i] + scale * gumbel(ids[i], key);
  else
    for (int i = 0; i < count; ++i) out[i] = logits[i] + scale * gumbel(i, key);
}

void top_log_probs(const float* logits, int count, int k, int32_t* indices, float* log_probs) {
  constexpr int kRun = 4 * kLanes;
  int held = 0;
  for (int run = 0; run < count; run += kRun) {
    const int end = std::min(count, run + kRun);
    if (held == k && largest(logits + run, end - run) <= log_probs[k - 1]) continue;
    for (int i = run; i < end; ++i) {
      if (held == k && logits[i] <= log_probs[k - 1]) continue;
      int at = held < k ? held++ : k - 1;
      for (; at > 0 && log_probs[at - 1] < logits[i]; --at)
        log_probs[at] = log_probs[at - 1], indices[at] = indices[at - 1];
      log_probs[at] = logits[i], indices[at] = i;
    }
  }

  const float peak = log_probs[0];
  const int padded = ceil_div(count, kLanes) * kLanes;
  float* weights = scratch<float, Kernels>(padded);
  for (int i = 0; i < count; ++i) weights[i] = exponential(logits[i] - peak);
  std::fill(weights + count, weights + padded, 0.0f);
  Vec totals = splat(0);
  for (int i = 0; i < padded; i += kLanes) totals = add(totals, load(weights + i));
  const float log_total = std::log(lane_sum(totals));
  for (int i = 0; i < k; ++i) log_probs[i] = log_probs[i] - peak - log_total;
}
