// The Python binding. Tensors arrive as addresses, so that the core builds without torch; the
// wrappers in paceline_kernels.cpu answer for their types and shapes.
#include <Python.h>

#include "core.h"

namespace paceline {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// Those that this processor runs, fastest first. Calls name one by its index.
const std::vector<InstructionSet> kSets = [] {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) sets.push_back({"avx512-vnni", &kVnni});
    sets.push_back({"avx512", &kAvx512});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    sets.push_back({"avx2", &kAvx2});
#endif
  sets.push_back({"portable", &kPortable});
  return sets;
}();

// Reads a call's arguments in order. Braced lists evaluate left to right, so they can build structs.
class Arguments {
 public:
  Arguments(PyObject* const* items, Py_ssize_t count) : items_(items), count_(count) {}

  int integer() { return int(PyLong_AsLong(next())); }
  bool flag() { return next() == Py_True; }
  float real() { return float(PyFloat_AsDouble(next())); }
  uint64_t word() { return PyLong_AsUnsignedLongLong(next()); }
  template <class Element = float>
  Element* address() { return reinterpret_cast<Element*>(word()); }
  float* last_address() { return used_ < count_ ? address() : nullptr; }  // It may be left out.

  const Kernels& kernels() { return *kSets[size_t(integer()) % kSets.size()].kernels; }
  Format format() { return Format(integer()); }
  Activation activation() { return Activation(integer()); }
  Norm norm() { return {address(), real()}; }
  Cache cache() { return {address(), address(), format(), integer(), integer()}; }
  Layout layout() {
    const int rows = integer(), segments = integer();
    const int32_t* by_row = address<int32_t>();
    const int32_t *starts = by_row + 5 * rows, *rest = starts + segments + 1;
    return {rows, segments,
            by_row, by_row + rows, by_row + 2 * rows, by_row + 3 * rows, by_row + 4 * rows,
            starts, rest, rest + segments, rest + 2 * segments, rest + 3 * segments,
            rest + 4 * segments + 1};
  }
  Routing routing() {
    return {integer(), integer(), flag(), flag(), real(), real(), address(), address()};
  }

  // Runs the kernel without the GIL, if the arguments were as expected.
  template <class Kernel>
  PyObject* run(const Kernel& kernel) {
    if (used_ != count_) PyErr_Format(PyExc_TypeError, "expected %zd arguments", used_);
    if (PyErr_Occurred()) return nullptr;
    Py_BEGIN_ALLOW_THREADS
    kernel();
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
  }

 private:
  PyObject* next() { return used_++ < count_ ? items_[used_ - 1] : Py_None; }

  PyObject* const* items_;
  Py_ssize_t count_, used_ = 0;
};

PyObject* instruction_sets(Arguments) {
  PyObject* names = PyTuple_New(kSets.size());
  for (size_t i = 0; names && i < kSets.size(); ++i)
    PyTuple_SetItem(names, i, PyUnicode_FromString(kSets[i].name));
  return names;
}

PyObject* use_threads(Arguments in) {
  const int count = in.integer();
  return in.run([&] { set_threads(count); });
}

PyObject* linear(Arguments in) {
  const Kernels& kernels = in.kernels();
  const LinearCall call{in.address(), in.address(), in.integer(), in.flag(), in.address<Matrix>(),
                        in.integer(), in.integer(), in.activation(), in.integer(), in.norm(),
                        in.address(), in.last_address()};
  return in.run([&] { kernels.linear(call); });
}

PyObject* take_rows(Arguments in) {
  const Kernels& kernels = in.kernels();
  const Matrix* matrix = in.address<Matrix>();
  const int inputs = in.integer(), count = in.integer();
  const int64_t* rows = in.address<int64_t>();
  float* out = in.address();
  return in.run([&] { kernels.take_rows(*matrix, inputs, rows, count, out); });
}

PyObject* rms_norm(Arguments in) {
  const Kernels& kernels = in.kernels();
  float *x = in.address(), *out = in.address();
  const int rows = in.integer(), width = in.integer();
  const Norm norm = in.norm();
  return in.run([&] { kernels.rms_norm(x, out, rows, width, norm); });
}

PyObject* attention(Arguments in) {
  const Kernels& kernels = in.kernels();
  AttentionCall call{in.address(), in.address(), in.integer(), in.integer(), in.layout(),
                     in.address(), in.integer(), in.norm(),    in.norm(),    in.cache(),
                     in.flag(),    in.flag(),    in.integer(), in.integer(), Gate(in.integer()),
                     in.norm(),    in.address(), in.integer()};
  call.cache.scales = in.last_address();
  return in.run([&] { kernels.attention(call); });
}

PyObject* delta_net(Arguments in) {
  const Kernels& kernels = in.kernels();
  const DeltaCall call{in.address(), in.address(), in.layout(),  in.address(), in.address(),
                       in.integer(), in.integer(), in.integer(), in.integer(), in.integer(),
                       in.flag(),    in.address(), in.address(), in.address(), in.norm()};
  return in.run([&] { kernels.delta_net(call); });
}

PyObject* experts(Arguments in) {
  const Kernels& kernels = in.kernels();
  const ExpertsCall call{in.address(), in.address(),         in.address(), in.integer(), in.integer(),
                         in.integer(), in.address<Matrix>(), in.flag(),    in.integer(), in.routing(),
                         in.activation(), in.address(), in.address()};
  return in.run([&] { kernels.experts(call); });
}

PyObject* add_noise(Arguments in) {
  const Kernels& kernels = in.kernels();
  float *logits = in.address(), *out = in.address();
  const int count = in.integer();
  const int32_t* ids = in.address<int32_t>();
  const uint64_t key = in.word();
  const float scale = in.real();
  return in.run([&] { kernels.add_noise(logits, out, count, ids, key, scale); });
}

PyObject* top_log_probs(Arguments in) {
  const Kernels& kernels = in.kernels();
  const float* logits = in.address();
  const int count = in.integer(), k = in.integer();
  int32_t* indices = in.address<int32_t>();
  float* log_probs = in.address();
  return in.run([&] { kernels.top_log_probs(logits, count, k, indices, log_probs); });
}

template <PyObject* (*Function)(Arguments)>
PyMethodDef method(const char* name) {
  const auto call = [](PyObject*, PyObject* const* items, Py_ssize_t count) {
    return Function({items, count});
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(+call)), METH_FASTCALL,
          nullptr};
}

PyMethodDef methods[] = {
    method<instruction_sets>("instruction_sets"),
    method<use_threads>("use_threads"),
    method<linear>("linear"),
    method<take_rows>("take_rows"),
    method<rms_norm>("rms_norm"),
    method<attention>("attention"),
    method<delta_net>("delta_net"),
    method<experts>("experts"),
    method<add_noise>("add_noise"),
    method<top_log_probs>("top_log_probs"),
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_core", "Paceline's CPU inner loops.", -1, methods};

}  // namespace
}  // namespace paceline

PyMODINIT_FUNC PyInit__core() { return PyModule_Create(&paceline::module); }
