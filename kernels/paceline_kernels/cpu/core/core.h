// What the Python binding and the per-instruction-set kernels share: formats and call arguments.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

#include "pool.h"

namespace paceline {

constexpr int kLanes = 16;  // Floats in a Vec, outputs in a weight panel, and slots in a page.
constexpr int kBlock = 32;  // Activations that share a scale when they are rounded to integers.

// Numbered as GGUF numbers them, but for the last three, which it lacks.
enum class Format : int64_t {
  kFloat32 = 0, kFloat16 = 1, kBFloat16 = 30,
  kQ5_0 = 6, kQ8_0 = 8, kQ4_K = 12, kQ5_K = 13, kQ6_K = 14, kIQ4_XS = 23,
  kQ4_0 = 2, kQ4_1 = 3, kQ5_1 = 7, kQ2_K = 10, kQ3_K = 11, kIQ4_NL = 20, kMXFP4 = 39, kNVFP4 = 40,
  kInt4 = -1, kInt8 = -2, kFp8 = -3,
};

// Whether its codes are multiplied as integers.
inline bool is_integer(Format format) {
  return format != Format::kFloat32 && format != Format::kFloat16 && format != Format::kBFloat16 &&
         format != Format::kFp8;
}

struct Half { uint16_t bits; };
struct BFloat { uint16_t bits; };

// The same two bytes of each of 16 rows. Arithmetic on it applies to every row.
typedef uint16_t Word __attribute__((vector_size(2 * kLanes), may_alias));
typedef int8_t Bytes __attribute__((vector_size(2 * kLanes)));

// Panels of 16 outputs. A float panel is [inputs, 16]; blocks.h and codes.h describe the others.
struct Matrix {
  const uint8_t* panels;
  Format format;
  int64_t outputs, panel_bytes, block;

  const uint8_t* panel(size_t index) const { return panels + index * panel_bytes; }
  int block_bits() const { return __builtin_ctzll(block); }
};

struct Norm {
  const float* weight;  // Null for no norm.
  float eps;
};

// See paceline_kernels.reference.Activation.
enum class Activation { kNone, kSilu, kGelu, kClamped };

struct LinearCall {
  const float* x;         // [rows, inputs]
  float* out;             // [rows, outputs]
  int rows;
  bool accumulate;        // Add to `out` instead of overwriting it.
  const Matrix* weights;  // Their outputs go side by side; if gated, they are gate and up.
  int count, inputs;
  Activation activation;
  int bits;               // Of activations against quantised weights: 8, 16, or 32 to keep floats.
  Norm norm;
  const float* bias;      // One for each row of the weights, or null.
  const float* shifts = nullptr;  // A further bias for each row of `x`.

  bool gated() const { return activation != Activation::kNone; }
};

// The fields of paceline_kernels.reference.Routing, which documents them.
struct Routing {
  int experts, chosen;
  bool sigmoid, normalize;
  float scale, softcap;
  const float *bias, *expert_scales;
};

struct ExpertsCall {
  const float* x;       // [rows, width]
  const float* logits;  // [rows, scores]
  float* out;           // [rows, width], added to.
  int rows, scores, width;
  const Matrix* mlps;   // Gate, up and down of each expert, and then of any shared one.
  bool shared;
  int bits;
  Routing routing;
  Activation activation;
  const float *gate_up_bias, *down_bias;  // [experts, outputs], or null.
};

struct Cache {
  void* keys;    // [pages, kv_heads, head_dim, 16], so that one load reaches 16 keys.
  void* values;  // [pages, kv_heads, 16, head_dim]
  Format format;
  int kv_heads, head_dim;
  float* scales = nullptr;  // [pages, kv_heads, 2, 16] in 8 bits: of the keys, then of the values.
};

// The fields of paceline_kernels.layout.Layout, which documents them.
struct Layout {
  int rows, segments;
  const int32_t *positions, *slots, *enters, *exits, *parents;
  const int32_t *starts, *cached, *state_slots, *settled, *table_starts, *tables;
};

enum class Gate { kNone, kSigmoid, kSoftplus };

// See paceline_kernels.reference.AttentionSpec.
struct AttentionCall {
  float* projected;  // [rows, width]: queries, keys, values and gates.
  float* out;        // [rows, heads, head_dim], or null to store keys and values only.
  int width, heads;
  Layout layout;
  const float* angles;  // [positions, 2, rotated / 2]: cosines, then sines.
  int rotated;
  Norm q_norm, k_norm;
  Cache cache;
  bool causal, anchored;
  int window, ahead;
  Gate gate;
  Norm v_norm;
  const float* sinks;  // [heads], or null.
  int stored_heads;    // The KV heads in `projected`: all of them, or none.
};

// See paceline_kernels.reference.DeltaSpec.
struct DeltaCall {
  const float* projected;  // [rows, channels + value_heads * (value_dim + 2)]
  float* out;              // [rows, value_heads, value_dim]
  Layout layout;
  float* states;           // [state_slots, value_heads, key_dim, value_dim]
  float* tails;            // [state_slots, taps - 1, channels]
  int key_heads, value_heads, key_dim, value_dim, taps;
  bool tiled;
  const float *convolution, *decay, *step_bias;
  Norm norm;

  int channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
  const float* row(int index) const {
    return projected + size_t(index) * (channels() + value_heads * (value_dim + 2));
  }
};

struct Kernels {
  void (*linear)(const LinearCall&);
  void (*take_rows)(const Matrix&, int inputs, const int64_t* rows, int count, float* out);
  void (*rms_norm)(const float* x, float* out, int rows, int width, Norm);
  void (*attention)(const AttentionCall&);
  void (*delta_net)(const DeltaCall&);
  void (*experts)(const ExpertsCall&);
  void (*add_noise)(const float* logits, float* out, int count, const int32_t* ids, uint64_t key,
                    float scale);
  void (*top_log_probs)(const float* logits, int count, int k, int32_t* indices, float* log_probs);
};

extern const Kernels kPortable;
#if defined(__x86_64__)
extern const Kernels kAvx2, kAvx512, kVnni;
#endif

}  // namespace paceline
