// Bindings for the executor of a GPU.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>

#include "arrays.h"
#include "cuda/network.h"

namespace logitd {

void bind_cuda(nb::module_& m) {
  using namespace cuda;
  using Stored = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
  m.def("cuda_lacks", &lacking_part);
  nb::class_<Device>(m, "CudaDevice")
      .def(nb::new_([](const std::string& library, int number) {
        return std::make_shared<Device>(library, number);
      }))
      .def_prop_ro("name", &Device::name)
      .def_prop_ro("capability", &Device::capability)
      .def("free_memory", &Device::free_memory)
      .def("load", [](Device& device, nb::bytes cubin) { device.load(cubin.data()); })
      .def("kernels_used", &Device::kernels_used);
  nb::class_<Weights>(m, "CudaMatrix")
      .def(nb::init<std::shared_ptr<Device>, int, int, WeightFormat, Dtype>())
      .def("set_bias",
           [](Weights& matrix, Floats bias) {
             matrix.set_bias({bias.data(), bias.data() + bias.size()});
           })
      .def("fill", [](Weights& matrix, int first, Stored rows) {
        require(rows.shape(1) == matrix.stored_row_bytes(), "the rows do not fit the matrix");
        nb::gil_scoped_release unlocked;
        matrix.fill(first, int(rows.shape(0)), reinterpret_cast<const std::byte*>(rows.data()));
      });
  nb::class_<Head>(m, "CudaHead").def("logits", &head_logits<Head>);
  nb::class_<Network, Executor>(m, "CudaNetwork")
      .def(nb::init<Graph, std::vector<SharedWeights>, std::vector<SharedWeights>, Numerics,
                    std::shared_ptr<Device>>())
      .def("head", &Network::head);
}

}  // namespace logitd
