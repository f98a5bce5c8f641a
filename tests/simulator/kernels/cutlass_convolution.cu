// out = silu(convolution(image, filter) + bias), channels last, by CUTLASS's implicit GEMM.
#include <cutlass/cutlass.h>
#include <cutlass/numeric_types.h>
#include <cutlass/conv/kernel/default_conv2d_fprop.h>
#include <cutlass/epilogue/thread/linear_combination_silu.h>

using namespace cutlass;
using gemm::GemmShape;
using Layout = layout::TensorNHWC;
using Epilogue =
    epilogue::thread::LinearCombinationSilu<half_t, 8, float, float, epilogue::thread::ScaleType::NoBetaScaling>;
using Kernel = conv::kernel::DefaultConv2dFprop<half_t, Layout, half_t, Layout, half_t, Layout, float,
                                                arch::OpClassTensorOp, arch::Sm80, GemmShape<128, 64, 32>,
                                                GemmShape<64, 32, 32>, GemmShape<16, 8, 16>, Epilogue,
                                                gemm::threadblock::GemmIdentityThreadblockSwizzle<>, 3,
                                                arch::OpMultiplyAdd, conv::IteratorAlgorithm::kOptimized>::Kernel;

extern "C" __global__ void shared_bytes(int *out) { *out = sizeof(Kernel::SharedStorage); }

extern "C" __global__ void __launch_bounds__(Kernel::kThreadCount)
    convolve(half_t *image, half_t *filter, half_t *bias, half_t *out, int n, int h, int w, int c, int k, int window,
             int stride, int padding) {
  extern __shared__ __align__(16) char storage[];
  int p = (h + 2 * padding - window) / stride + 1, q = (w + 2 * padding - window) / stride + 1;
  conv::Conv2dProblemSize problem(n, h, w, c, k, window, window, p, q, padding, padding, stride, stride, 1, 1,
                                  conv::Mode::kCrossCorrelation);
  Kernel::Arguments arguments(problem, {image, Layout::packed({n, h, w, c})},
                              {filter, Layout::packed({k, window, window, c})}, {bias, Layout(0, 0, 0)},
                              {out, Layout::packed({n, p, q, k})}, {1.0f, 1.0f});
  Kernel()(Kernel::Params(arguments), *reinterpret_cast<Kernel::SharedStorage *>(storage));
}
