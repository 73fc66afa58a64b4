// Formats that are repacked as they load: all of a panel's codes, and then its planes of scales.
//
// Each of the 16 rows has a 32-bit lane. The lane's low halves are a stream of the even inputs' codes,
// and its high halves of the odd ones', so a shift and a mask give the pairs that `dot_pairs` takes.
// A format is a kind of codes and a kind of scales, and its weights are `scale * code - offset`.

template <int Bits>
struct Integers {
  static constexpr int kBits = Bits;

  // Inputs 2p and 2p + 1 of the 32 that start at `lanes`.
  static Pairs pair(const uint32_t* lanes, int p) {
    const int shift = p * Bits % 16;
    lanes += p * Bits / 16 * kLanes;
    Pairs codes = load_lanes(lanes);
    if (shift) codes = shifted_down(codes, shift);
    if (shift + Bits > 16) codes = either(codes, shifted_up(load_lanes(lanes + kLanes), 16 - shift));
    return shift + Bits == 16 ? codes : masked(codes, (1 << Bits) - 1);
  }
};

// Four bits choose a level. One look-up serves both bytes of a half, and so two pairs.
template <const uint8_t* Table>
struct Levels {
  static constexpr int kBits = 4;

  static Pairs pair(const uint32_t* lanes, int p) {
    const Pairs both = load_lanes(lanes + p / 4 * kLanes);
    const Pairs levels = look_up(Table, masked(p % 2 ? shifted_down(both, 4) : both, 0x0f0f));
    return p / 2 % 2 ? shifted_down(levels, 8) : masked(levels, 255);
  }
};

// IQ4_NL's levels plus 128, and twice E2M1's plus 12.
constexpr uint8_t kNonLinear[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                    129, 141, 153, 166, 181, 197, 217, 241};
constexpr uint8_t kE2M1[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

struct Scale {
  Vec scale, offset;
};

inline Scale centred(Vec scale, float zero) { return {scale, mul(scale, splat(zero))}; }

// A panel's planes of scales. An element of a plane is the same number of each of the 16 rows.
struct Planes {
  const uint8_t* start;
  unsigned inputs;
  int group_bits;  // The logarithm of the group's size, where the format leaves that open.

  template <class Element>
  const Element* at(size_t index, size_t earlier_row_bytes = 0) const {
    return reinterpret_cast<const Element*>(start + earlier_row_bytes * kLanes) + index * kLanes;
  }
  Word bytes(size_t index) const { return load_bytes(at<uint8_t>(index)); }
};

template <class Float>
inline Vec floats_of(Word bits) {
  Float each[kLanes];
  std::memcpy(each, &bits, sizeof each);
  return load(each);
}

template <int Zero>
struct HalfScales : Planes {
  static constexpr int kGroup = 32;
  Scale of(unsigned g) const { return centred(load(at<Half>(g)), Zero); }
};

struct HalfScalesAndMinimums : Planes {
  static constexpr int kGroup = 32;
  Scale of(unsigned g) const { return {load(at<Half>(2 * g)), mul(load(at<Half>(2 * g + 1)), splat(-1))}; }
};

struct Q2Scales : Planes {
  static constexpr int kGroup = 16;
  Scale of(unsigned g) const {
    const Half* block = at<Half>(g / 16 * 2, inputs / 16);
    const Word steps = bytes(g);
    return {mul(load(block), to_floats(Word(steps & 15))),
            mul(load(block + kLanes), to_floats(Word(steps >> 4)))};
  }
};

struct Q3Scales : Planes {
  static constexpr int kGroup = 16;
  Scale of(unsigned g) const {
    return centred(mul(load(at<Half>(g / 16, inputs / 16)), to_floats(Word(bytes(g) - 32))), 4);
  }
};

struct MxScales : Planes {
  static constexpr int kGroup = 32;
  Scale of(unsigned g) const { return centred(mul(floats_of<BFloat>(bytes(g) << 7), splat(0.5f)), 12); }
};

// An E4M3, moved into a half, is 256 times too small. The second plane multiplies the whole row.
struct NvScales : Planes {
  static constexpr int kGroup = 16;
  Scale of(unsigned g) const {
    const Vec row = mul(load(at<float>(0, inputs / 16)), splat(256 / 2));
    return centred(mul(floats_of<Half>(bytes(g) << 7), row), 12);
  }
};

// A float whose lowest byte is the zero point.
struct ScalesWithZeros : Planes {
  static constexpr int kGroup = 32;
  Scale of(unsigned g) const {
    const int32_t* words = at<int32_t>(g * kGroup >> group_bits);
    float scales[kLanes], zeros[kLanes];
#pragma GCC unroll 1
    for (int i = 0; i < kLanes; ++i) scales[i] = bit_cast<float>(words[i] & ~255), zeros[i] = words[i] & 255;
    return {load(scales), mul(load(scales), load(zeros))};
  }
};

// A block of 32 inputs, ready for any number of rows. It holds no Vec or Pairs, since GCC would
// copy those through memory in halves.
struct alignas(64) Decoded {
  uint32_t lanes[kBlock / 2][kLanes];
  float scales[2][kLanes], offsets[2][kLanes];

  Pairs pair(int p) const { return load_lanes(lanes[p]); }
  Scale of(int g) const { return {load(scales[g]), load(offsets[g])}; }
};

// Its weights as floats, [32, 16].
__attribute__((noinline)) void expand(const Decoded& block, int group, float* out) {
  for (int i = 0; i < kBlock; ++i) {
    const Scale of = block.of(i / group);
    store(out + i * kLanes, fma(of.offset, splat(-1), mul(of.scale, one_of(block.pair(i / 2), i % 2))));
  }
}

// The same view of a panel's block number `index`, which decodes what it is asked for.
template <class Codes, class Scales>
struct Coded {
  static constexpr int kGroup = Scales::kGroup, kGroups = kBlock / kGroup;
  static constexpr bool kOffset = true;
  const uint32_t* lanes;
  Scales scales;
  unsigned index = 0;

  Coded(const uint8_t* panel, unsigned inputs, int group_bits)
      : lanes(reinterpret_cast<const uint32_t*>(panel)),
        scales{{panel + size_t(inputs) * Codes::kBits / 8 * kLanes, inputs, group_bits}} {}

  Pairs pair(int p) const { return Codes::pair(lanes + size_t(index) * Codes::kBits * kLanes, p); }
  Scale of(int g) const { return scales.of(index * kGroups + g); }
};

template <class Block>
inline Scale scale_of(const Block& group) {
  if constexpr (Block::kOffset) return {group.scale, group.offset};
  return {group.scale, splat(0)};
}

// And of a panel in one of the formats of blocks.h.
template <class Block>
struct Stored {
  static constexpr int kGroup = Block::kGroup, kGroups = kBlock / kGroup;
  static constexpr bool kOffset = Block::kOffset;
  const Word* words;
  unsigned index = 0;

  Stored(const uint8_t* panel, unsigned, int) : words(reinterpret_cast<const Word*>(panel)) {}

  Block group(unsigned g) const { return {words + g / Block::kGroups * Block::kWords, int(g % Block::kGroups)}; }
  Pairs pair(int p) const { return group(index * kGroups + 2 * p / kGroup).codes(p % (kGroup / 2)); }
  Scale of(int g) const { return scale_of(group(index * kGroups + g)); }
};

template <class Block>
inline void decode_scales(const Block& block, Decoded& __restrict out) {
  for (int g = 0; g < Block::kGroups; ++g) {
    const Scale of = block.of(g);
    store(out.scales[g], of.scale), store(out.offsets[g], of.offset);
  }
}

template <class Block>
inline void decode(const Block& block, Decoded& __restrict out) {
#pragma GCC unroll kUnrolledPairs
  for (int p = 0; p < kBlock / 2; ++p) store_lanes(out.lanes[p], block.pair(p));
  decode_scales(block, out);
}

// Calls body with the first block of a matrix's panel, if its format is one of these.
template <class Body>
inline void with_codes(const Matrix& matrix, size_t panel, unsigned inputs, const Body& body) {
  const uint8_t* at = matrix.panel(panel);
  const int bits = matrix.block_bits();
  switch (matrix.format) {
    case Format::kQ2_K: return body(Coded<Integers<2>, Q2Scales>(at, inputs, bits));
    case Format::kQ3_K: return body(Coded<Integers<3>, Q3Scales>(at, inputs, bits));
    case Format::kQ4_0: return body(Coded<Integers<4>, HalfScales<8>>(at, inputs, bits));
    case Format::kQ4_1: return body(Coded<Integers<4>, HalfScalesAndMinimums>(at, inputs, bits));
    case Format::kQ5_1: return body(Coded<Integers<5>, HalfScalesAndMinimums>(at, inputs, bits));
    case Format::kInt4: return body(Coded<Integers<4>, ScalesWithZeros>(at, inputs, bits));
    case Format::kInt8: return body(Coded<Integers<8>, ScalesWithZeros>(at, inputs, bits));
    case Format::kIQ4_NL: return body(Coded<Levels<kNonLinear>, HalfScales<128>>(at, inputs, bits));
    case Format::kMXFP4: return body(Coded<Levels<kE2M1>, MxScales>(at, inputs, bits));
    case Format::kNVFP4: return body(Coded<Levels<kE2M1>, NvScales>(at, inputs, bits));
    default: return;
  }
}

// FP8 spans too many powers of two for 16-bit integers, so it is multiplied as floats.
struct Fp8Codes {
  const Word* words;  // Two inputs each.
  Planes scales;

  Fp8Codes(const Matrix& matrix, size_t panel, unsigned inputs)
      : words(reinterpret_cast<const Word*>(matrix.panel(panel))),
        scales{matrix.panel(panel) + size_t(inputs) * kLanes, inputs, matrix.block_bits()} {}

  Vec scale(unsigned input) const { return mul(load(scales.at<float>(input >> scales.group_bits)), splat(256)); }
  Vec values(unsigned pair, bool odd) const {
    typedef int16_t Signed __attribute__((vector_size(2 * kLanes)));
    const Word word = odd ? words[pair] : words[pair] << 8;
    return floats_of<Half>(Word(Signed(word) >> 1) & 0xbf80);
  }
};
