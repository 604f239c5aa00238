// leanadam._native: the Python face of the kernel. backends/native.py is its only caller.
// A call checks all of its arguments, and takes all the memory that it needs, before it writes an element.

#include "binding/jobs.h"
#include "run/batch.h"
#include "run/dispatch.h"

namespace leanadam {
namespace {

const Kernel& kernel_for(const char* name) {
  static const auto sets = runnable_instruction_sets();  // asking the processor is slow in a virtual machine
  for (const InstructionSet& set : sets) {
    if (!std::strcmp(set.name, name)) return *set.kernel;
  }
  throw std::invalid_argument(std::string("this processor or build lacks the instruction set ") + name);
}

Owned instruction_sets(PyObject*) {
  const std::vector<InstructionSet> sets = runnable_instruction_sets();
  return list_of(sets.size(), [&](size_t i) { return PyUnicode_FromString(sets[i].name); });
}

Owned step(PyObject* arguments) {
  const char *isa, *rule;
  Threads threads;
  PyObject *tensor_class, *descriptions, *works, *values, *counts, *roots;
  checked(PyArg_ParseTuple(arguments, "(sipO)sSO!OOO", &isa, &threads.count, &threads.in_forked_process, &tensor_class,
                           &rule, &descriptions, &PyList_Type, &works, &values, &counts, &roots));
  const Kernel& kernel = kernel_for(isa);
  const TensorReader open(tensor_class);
  NewPages new_pages;
  const JobReader reader{kernel,           open,     rule, open(values, "the scalars"), open(counts, "the counts"),
                         {open, roots, 2}, new_pages};

  std::vector<Job> jobs(PyList_Size(works));
  require(size_t(PyBytes_Size(descriptions)) == jobs.size() * sizeof(Description), "the works", "wrong number");
  for (size_t i = 0; i < jobs.size(); ++i) {
    Description work;
    std::memcpy(&work, PyBytes_AsString(descriptions) + i * sizeof work, sizeof work);
    jobs[i] = reader.read(work, checked(PyList_GetItem(works, i)));
  }
  Owned capsules = new_pages.reserve(kernel, threads);
  {
    WithoutGil released;
    run_jobs(jobs, threads);
  }
  new_pages.hand_over();
  return capsules;
}

Owned sums_of_squares(PyObject* arguments) {
  const char* isa;
  Threads threads;
  int finite_only;
  PyObject *tensor_class, *items;
  checked(PyArg_ParseTuple(arguments, "(sipO)O!p", &isa, &threads.count, &threads.in_forked_process, &tensor_class,
                           &PyList_Type, &items, &finite_only));
  const Kernel& kernel = kernel_for(isa);
  const TensorReader open(tensor_class);
  std::vector<Tensor> tensors(PyList_Size(items));
  for (size_t i = 0; i < tensors.size(); ++i) tensors[i] = open.floats(PyList_GetItem(items, i), "a tensor");
  std::vector<Sum> sums;
  {
    WithoutGil released;
    sums = sum_squares(kernel, tensors, finite_only, threads);
  }
  return Owned(checked(PyByteArray_FromStringAndSize((const char*)sums.data(), sums.size() * sizeof(Sum))));
}

Owned sum_factors(PyObject* arguments) {
  const char* isa;
  Threads threads;
  PyObject *tensor_class, *descriptions, *grads, *gains, *sums;
  checked(PyArg_ParseTuple(arguments, "(sipO)SO!OO", &isa, &threads.count, &threads.in_forked_process, &tensor_class,
                           &descriptions, &PyList_Type, &grads, &gains, &sums));
  const Kernel& kernel = kernel_for(isa);
  const TensorReader open(tensor_class);
  const FactorsReader targets(open, sums, 1);
  const Tensor all_gains = open(gains, "the gains");
  const size_t count = PyList_Size(grads);
  require(size_t(PyBytes_Size(descriptions)) == count * sizeof(SumsDescription), "the gradients", "wrong number");
  std::vector<Reduction> matrices;
  for (size_t i = 0; i < count; ++i) {
    SumsDescription each;
    std::memcpy(&each, PyBytes_AsString(descriptions) + i * sizeof each, sizeof each);
    add_reductions(matrices, each, open.floats(PyList_GetItem(grads, i), "a gradient"), all_gains, targets);
  }
  {
    WithoutGil released;
    reduce(kernel, matrices, threads);
  }
  return Owned(Py_NewRef(Py_None));
}

PyMethodDef methods[] = {
    {"instruction_sets", translating_errors<instruction_sets>, METH_VARARGS, "Those that can run here, best first."},
    {"step", translating_errors<step>, METH_VARARGS,
     "step(context, rule, descriptions, works, values, counts, roots): in place. Returns each list's new pages.\n"
     "A context is (isa, threads, in_forked_process, tensor_class)."},
    {"sum_squares", translating_errors<sums_of_squares>, METH_VARARGS,
     "sum_squares(context, tensors, finite_only): the bytes of an fp64 sum and count for each tensor."},
    {"sum_factors", translating_errors<sum_factors>, METH_VARARGS,
     "sum_factors(context, descriptions, gradients, gains, sums): fills zeros with sums over rows and columns."},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", "leanadam's CPU kernel.", 0, methods, {}, {}, {}, {}};

}  // namespace
}  // namespace leanadam

PyMODINIT_FUNC PyInit__native() { return PyModuleDef_Init(&leanadam::module); }
