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
constexpr int kBlock = 32;  // Inputs that share one Q8_0 scale.

enum class Format { kFloat32, kFloat16, kBFloat16, kQ8 };

struct Half { uint16_t bits; };
struct BFloat { uint16_t bits; };

// One Q8_0 block of each of 16 outputs, interleaved so that a load yields two inputs for all 16.
struct WeightBlock {
  Half scales[kLanes];
  int8_t pairs[kBlock / 2][kLanes][2];
};

struct Norm {
  const float* weight;  // Null for no norm.
  float eps;
};

struct LinearCall {
  const float* x;       // [rows, inputs]
  float* out;           // [rows, outputs]
  int rows;
  bool accumulate;      // Add to `out` instead of overwriting it.
  const void* weights;  // Panels of 16 outputs; if gated, gate and up panels alternate.
  Format format;
  int inputs, outputs;
  bool gated;
  Norm norm;
};

struct Cache {
  void* keys;    // [pages, kv_heads, head_dim, 16], so that one load reaches 16 keys.
  void* values;  // [pages, kv_heads, 16, head_dim]
  Format format;
  int kv_heads, head_dim;
};

// The fields of paceline_kernels.layout.Layout, which documents them.
struct Layout {
  int rows, segments, table_width;
  const int32_t *positions, *slots, *enters, *exits, *starts, *cached, *tables;
};

struct RotateCall {
  float* qkv;  // [rows, heads + 2 * kv_heads, head_dim]
  int heads;
  const float* angles;  // [positions, 2, head_dim / 2]: cosines, then sines.
  Norm q_norm, k_norm;
  Cache cache;
  Layout layout;
};

struct AttendCall {
  const float* qkv;
  float* out;  // [rows, heads, head_dim]
  int heads;
  bool causal;
  int window;
  Cache cache;
  Layout layout;
};

struct Kernels {
  void (*linear)(const LinearCall&);
  void (*rms_norm)(const float* x, float* out, int rows, int width, Norm);
  void (*rotate_and_store)(const RotateCall&);
  void (*attend)(const AttendCall&);
  void (*add_noise)(const float* logits, float* out, int count, const int32_t* ids, uint64_t key,
                    float scale);
  void (*top_log_probs)(const float* logits, int count, int k, int32_t* indices, float* log_probs);
};

extern const Kernels kPortable;
#if defined(__x86_64__)
extern const Kernels kAvx2, kAvx512;
#endif

}  // namespace paceline
