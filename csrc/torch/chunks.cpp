// The chunked GEMM's binding, in builds that have the Hopper kernel. Python checks the arguments.
#include <pybind11/pybind11.h>

#ifdef FUSED_WGRAD_SM90
#include "../core/sm90/chunks.h"
#include "tensors.h"

namespace fused_wgrad {
namespace {

// One product. Each method queues its work on the current stream.
class ChunkedGemm {
 public:
  ChunkedGemm(const Tensor& rows, const Tensor& matrix, const MaybeTensor& bias,
              const Tensor& product, const Tensor& state, int first_chunk, int first_place,
              int sm_margin)
      : held_{rows, matrix, bias, product, state},
        device_(rows.device()),
        problem_{matrix_of(rows),
                 matrix_of(matrix),
                 matrix_of(product),
                 bias ? bias->const_data_ptr() : nullptr,
                 static_cast<int>(state.numel() / 2),
                 first_chunk,
                 first_place,
                 sm_margin,
                 state.data_ptr<int>()} {}

  bool is_supported() const { return sm90::supports(problem_, Call(device_).context); }

  void multiply_arrived(const Tensor& own) const {
    sm90::multiply_as_chunks_arrive(problem_, matrix_of(own), Call(device_).context);
  }

  void announce_arrival(int place) const {
    sm90::announce_arrival(problem_.state + place, Call(device_).context);
  }

  void multiply_all() {
    whole_ = sm90::multiply_and_announce_chunks(problem_, Call(device_).context);
  }

  void wait_for(int place) const {
    sm90::wait_for_chunk(problem_.state + place, whole_, Call(device_).context);
  }

 private:
  std::vector<MaybeTensor> held_;
  c10::Device device_;
  sm90::ChunkedProblem problem_;
  int whole_ = 0;
};

void copy_beside_gemm(const Tensor& to, const Tensor& from) {
  sm90::copy_beside_gemm(to.data_ptr(), from.data_ptr(), to.nbytes(), Call(to.device()).context);
}

void sum_terms(const Tensor& total, const Tensor& terms) {
  sm90::sum_terms({total.data_ptr(), total.numel(), dtype_of(total).value()}, terms.data_ptr(),
                  terms.size(0), Call(total.device()).context);
}

}  // namespace
}  // namespace fused_wgrad
#endif

namespace fused_wgrad {

void bind_chunks([[maybe_unused]] pybind11::module_& module) {
#ifdef FUSED_WGRAD_SM90
  py::class_<ChunkedGemm>(module, "ChunkedGemm", py::module_local())
      .def(py::init<const Tensor&, const Tensor&, const MaybeTensor&, const Tensor&, const Tensor&,
                    int, int, int>())
      .def("is_supported", &ChunkedGemm::is_supported)
      .def("multiply_arrived", &ChunkedGemm::multiply_arrived)
      .def("announce_arrival", &ChunkedGemm::announce_arrival)
      .def("multiply_all", &ChunkedGemm::multiply_all)
      .def("wait_for", &ChunkedGemm::wait_for);
  module.def("copy_beside_gemm", copy_beside_gemm);
  module.def("sum_terms", sum_terms);
#endif
}

}  // namespace fused_wgrad
