// Activations as they are multiplied by quantised weights: integers, with a scale for every 32.
//
// They have 16 bits, which loses next to nothing, or else 8. With VNNI a lane multiplies four bytes in
// the time of two shorts, so `Width`, the inputs that a lane takes at once, is 2 or 4. The sums are exact
// either way, so every instruction set and either width gives the same bits.

struct InputBlock {
  union {
    int16_t values[kBlock];  // At width 2.
    struct {
      int8_t bytes[kBlock];
      int32_t excess, half_excesses[2];  // Minus what signed codes gain by being made unsigned.
    } narrow;
  };
  float scale;
  float minus_sum, minus_half_sums[2];  // What a group's offset is multiplied by.
};

template <int Width>
inline void quantise(const float* x, float most, InputBlock& block) {
  const Vec low = load(x), high = load(x + kLanes);
  const float peak = lane_max(max(max(low, high), max(mul(low, splat(-1)), mul(high, splat(-1)))));
  const float inverse = peak > 1e-30f ? most / peak : 0, scale = peak / most;
  float shifted[kBlock], sums[2];
  for (int half = 0; half < 2; ++half) {
    const Vec rounded = add(mul(half ? high : low, splat(inverse)), splat(kRounder));
    store(shifted + half * kLanes, rounded);
    sums[half] = lane_sum(add(rounded, splat(-kRounder)));
    block.minus_half_sums[half] = -sums[half] * scale;
  }
  block.scale = scale, block.minus_sum = -(sums[0] + sums[1]) * scale;
  if constexpr (Width == 2) {
    for (int i = 0; i < kBlock; ++i) block.values[i] = int16_t(bit_cast<int32_t>(shifted[i]));
  } else {
    for (int i = 0; i < kBlock; ++i) block.narrow.bytes[i] = int8_t(bit_cast<int32_t>(shifted[i]));
    const int32_t first = int32_t(-128 * sums[0]), second = int32_t(-128 * sums[1]);
    block.narrow.excess = first + second;
    block.narrow.half_excesses[0] = first, block.narrow.half_excesses[1] = second;
  }
}

// Adds the products of a column of codes and the inputs from `Width * column` on.
template <int Width, class Input>
inline Ints dot(Ints sums, Pairs codes, const Input& input, int column) {
  if constexpr (Width == 2) return dot_pairs(sums, codes, input.values + 2 * column);
  else return dot_quads(sums, codes, input.narrow.bytes + 4 * column);
}

// What a group's sums start from. Only formats without an offset have signed codes.
template <int Width, int Group, bool Offset, class Input>
inline Ints first_sums(const Input& input, int group) {
  if constexpr (Width == 2 || Offset) return Ints();
  else return splat_ints(Group == kBlock ? input.narrow.excess : input.narrow.half_excesses[group]);
}

// A column of a group's codes. Only Q8_0 has them at width 4 without being decoded.
template <int Width, class Block>
inline Pairs codes_of(const Block& group, int column) {
  if constexpr (Width == 2) return group.codes(column);
  else return plus_128(load_quads(group.values + 2 * column));
}

// A decoded block's codes at width 4, as unsigned bytes in the first half of its lanes.
template <class Block>
inline void decode_quads(const Block& block, Decoded& __restrict out) {
  PACELINE_UNROLL
  for (int q = 0; q < kBlock / 4; ++q) {
    if constexpr (std::is_same_v<Block, Stored<Q8_0>>)
      store_lanes(out.lanes[q], codes_of<4>(block.group(block.index), q));
    else if constexpr (Block::kOffset)
      store_lanes(out.lanes[q], quads(block.pair(2 * q), block.pair(2 * q + 1)));
    else
      store_lanes(out.lanes[q], plus_128(quads(block.pair(2 * q), block.pair(2 * q + 1))));
  }
  decode_scales(block, out);
}
