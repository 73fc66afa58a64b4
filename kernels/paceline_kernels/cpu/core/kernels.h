// The kernels, written once over 16-lane primitives and included by each instruction set's file.
//
// They keep one rule: a row's arithmetic depends on nothing but that row and what it attends to.
// Its batch, its tile, its slot in a tree and the thread that runs it never change the order of a
// sum. That is why drafts leave the text the same bit for bit.

#include "vector_math.h"
// The rest build on vector_math.h.
#include "blocks.h"
#include "codes.h"
#include "cache.h"
#include "attention.h"
#include "delta.h"
#include "inputs.h"
#include "linear.h"
#include "sampling.h"
// And this on linear.h.
#include "experts.h"

constexpr Kernels kKernels = {linear,    take_rows, rms_norm,  attention,
                              delta_net, experts,   add_noise, top_log_probs};
