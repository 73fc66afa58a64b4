// GGUF's block formats, decoded for 16 rows at once.
//
// A panel holds its rows' bytes unchanged, two at a time, so every offset here is GGUF's own, halved.
// Each type views one group of a block: its weights are `scale * code - offset`, and `codes(p)`
// gives inputs 2p and 2p + 1 of the group.

inline Vec halves(const Word* word) { return load(reinterpret_cast<const Half*>(word)); }
inline Word byte_at(const Word* words, int index) { return words[index / 2] >> index % 2 * 8 & 255; }
inline Word nibbles(Word word, int shift) { return word >> shift & 0x0f0f; }
inline Word minus(Word bytes, int8_t amount) { return Word(Bytes(bytes) - amount); }

template <int Words, int Groups, int Group = 32, bool Offset = false>
struct BlockShape {
  static constexpr int kWords = Words, kGroups = Groups, kGroup = Group;
  static constexpr bool kOffset = Offset;
  static constexpr int kRows = std::min(kTileRows, 8);  // Taller tiles are slow to compile.
};

struct Q8_0 : BlockShape<17, 1> {
  static constexpr int kRows = kTileRows;
  const Word* values;
  Vec scale;

  Q8_0(const Word* block, int) : values(block + 1), scale(halves(block)) {}
  Pairs codes(int p) const { return load_pairs(reinterpret_cast<const int8_t*>(values + p)); }
};

struct Q5_0 : BlockShape<11, 1> {
  const Word* block;
  Vec scale;

  Q5_0(const Word* block, int) : block(block), scale(halves(block)) {}
  Pairs codes(int p) const {
    const Word high = block[1 + p / 8] >> p % 8 * 2;
    return widen(minus(nibbles(block[3 + p % 8], p / 8 * 4) | (high & 1) << 4 | (high & 2) << 11, 16));
  }
};

// Q4_K and Q5_K start alike: two halves, then eight 6-bit scales and minimums in twelve bytes.
template <int Words>
struct KBlock : BlockShape<Words, 8, 32, true> {
  Vec scale, offset;

  KBlock(const Word* block, int group) {
    const Word* bytes = block + 2;
    Word times = byte_at(bytes, group % 4), minimum = byte_at(bytes, 4 + group % 4);
    if (group < 4) {
      times &= 63, minimum &= 63;
    } else {
      const Word low = byte_at(bytes, 4 + group);
      times = (low & 15) | times >> 6 << 4, minimum = low >> 4 | minimum >> 6 << 4;
    }
    scale = mul(halves(block), to_floats(times));
    offset = mul(halves(block + 1), to_floats(minimum));
  }
};

// A high nibble is masked where it lies, and the scale makes up for that.
struct Q4_K : KBlock<72> {
  const Word* values;
  int16_t mask;

  Q4_K(const Word* block, int group)
      : KBlock(block, group), values(block + 8 + group / 2 * 16), mask(15 << group % 2 * 4) {
    scale = mul(scale, splat(group % 2 ? 1.0f / 16 : 1));
  }
  Pairs codes(int p) const {
    return masked(load_pairs(reinterpret_cast<const int8_t*>(values + p)), mask);
  }
};

struct Q5_K : KBlock<88> {
  const Word *high, *low;
  int group;

  Q5_K(const Word* block, int group)
      : KBlock(block, group), high(block + 8), low(block + 24 + group / 2 * 16), group(group) {}
  Pairs codes(int p) const {
    return widen(nibbles(low[p], group % 2 * 4) | (high[p] >> group & 0x0101) << 4);
  }
};

struct Q6_K : BlockShape<105, 16, 16> {
  const Word *low, *high;
  int quarter;  // Of the half block that the group lies in.
  Vec scale;

  Q6_K(const Word* block, int group)
      : low(block + group / 8 * 32 + group % 4 * 8),
        high(block + 64 + group / 8 * 16 + group % 2 * 8),
        quarter(group % 8 / 2),
        scale(mul(halves(block + 104), to_floats(Word((byte_at(block + 96, group) ^ 128) - 128)))) {}
  Pairs codes(int p) const {
    return widen(minus(nibbles(low[p], quarter / 2 * 4) | (high[p] >> quarter * 2 & 0x0303) << 4, 32));
  }
};

struct IQ4_XS : BlockShape<68, 8> {
  const Word* indices;
  Vec scale;

  IQ4_XS(const Word* block, int group) : indices(block + 4 + group * 8) {
    const Word times = (block[2 + group / 4] >> group % 4 * 4 & 15) | (block[1] >> group * 2 & 3) << 4;
    scale = mul(halves(block), to_floats(Word(times - 32)));
  }
  Pairs codes(int p) const {
    static constexpr int8_t kLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                           1,    13,   25,  38,  53,  69,  89,  113};
    return widen(look_up(kLevels, nibbles(indices[p % 8], p / 8 * 4)));
  }
};

// Calls body with a null pointer to the block type that a format names, if it names one.
template <class Body>
inline void with_block(Format format, const Body& body) {
  if (format == Format::kQ8_0) body(static_cast<Q8_0*>(nullptr));
  if (format == Format::kQ5_0) body(static_cast<Q5_0*>(nullptr));
  if (format == Format::kQ4_K) body(static_cast<Q4_K*>(nullptr));
  if (format == Format::kQ5_K) body(static_cast<Q5_K*>(nullptr));
  if (format == Format::kQ6_K) body(static_cast<Q6_K*>(nullptr));
  if (format == Format::kIQ4_XS) body(static_cast<IQ4_XS*>(nullptr));
}

inline Vec one_of(const Pairs& pair, int which) {
  static constexpr int16_t kPick[3] = {1, 0, 1};  // Its two pairs pick a first and a second input.
  return to_floats(dot_pairs(Ints(), pair, kPick + which));
}

// A panel's weights as floats, [inputs, 16].
template <class Block>
void expand(const Word* panel, int inputs, float* out) {
  for (int g = 0; g < inputs / Block::kGroup; ++g) {
    const Block group(panel + g / Block::kGroups * Block::kWords, g % Block::kGroups);
    for (int i = 0; i < Block::kGroup; ++i, out += kLanes) {
      Vec weights = mul(group.scale, one_of(group.codes(i / 2), i % 2));
      if constexpr (Block::kOffset) weights = fma(group.offset, splat(-1), weights);
      store(out, weights);
    }
  }
}
