// A mixture of experts. Each expert is read once for all the rows that chose it, and a row adds up
// its experts in the order of their numbers, whatever else is in the batch.

struct Share {
  int row;
  float weight;
};

// Adds the row to the lists of the experts that it chooses.
inline void route(const ExpertsCall& call, int row, std::vector<std::vector<Share>>& shares) {
  const Routing& routing = call.routing;
  const float* logits = call.logits + size_t(row) * call.scores;
  std::vector<float> scores(logits, logits + routing.experts);
  if (routing.softcap)
    for (float& score : scores) score = routing.softcap * std::tanh(score / routing.softcap);
  const float peak = largest(scores.data(), routing.experts);
  float total = 0;
  for (float& score : scores)
    total += score = routing.sigmoid ? sigmoid(score) : exponential(score - peak);
  if (!routing.sigmoid)
    for (float& score : scores) score /= total;

  std::vector<float> ranks = scores;
  for (int e = 0; routing.bias && e < routing.experts; ++e) ranks[e] += routing.bias[e];
  std::vector<int> chosen(routing.chosen);
  total = 0;
  for (int& expert : chosen) {
    expert = int(std::max_element(ranks.begin(), ranks.end()) - ranks.begin());
    ranks[expert] = -INFINITY;
    total += scores[expert];
  }
  const float scale = routing.scale / (routing.normalize ? std::max(total, 1e-30f) : 1);
  for (int expert : chosen) {
    const float own = routing.expert_scales ? routing.expert_scales[expert] : 1;
    shares[expert].push_back({row, scores[expert] * scale * own});
  }
  if (call.shared)
    shares.back().push_back({row, call.scores > routing.experts ? sigmoid(logits[routing.experts]) : 1});
}

void experts(const ExpertsCall& call) {
  std::vector<std::vector<Share>> shares(call.routing.experts + call.shared);
  for (int row = 0; row < call.rows; ++row) route(call, row, shares);

  const size_t width = call.width;
  for (size_t expert = 0; expert < shares.size(); ++expert) {
    const Matrix* mlp = call.mlps + 3 * expert;
    const int rows = int(shares[expert].size()), inner = int(mlp->outputs);
    if (!rows) continue;
    float* x = scratch<float, ExpertsCall>(rows * (width + inner));
    float* hidden = x + rows * width;
    for (int r = 0; r < rows; ++r)
      std::copy_n(call.x + shares[expert][r].row * width, width, x + r * width);
    const bool biased = call.gate_up_bias && expert < size_t(call.routing.experts);
    linear({x, hidden, rows, false, mlp, 2, call.width, call.activation, call.bits, {},
            biased ? call.gate_up_bias + expert * 2 * inner : nullptr});
    linear({hidden, x, rows, false, mlp + 2, 1, inner, Activation::kNone, call.bits, {},
            biased ? call.down_bias + expert * width : nullptr});
    for (int r = 0; r < rows; ++r) {
      const Share share = shares[expert][r];
      float* out = call.out + share.row * width;
      for (size_t i = 0; i < width; ++i) out[i] += share.weight * x[r * width + i];
    }
  }
}
