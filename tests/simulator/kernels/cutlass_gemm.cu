// out = ACTIVATION(a @ b + bias), by CUTLASS. ELEMENT and B_LAYOUT are macros too.
#include <cutlass/cutlass.h>
#include <cutlass/numeric_types.h>
#include <cutlass/epilogue/thread/activation.h>
#include <cutlass/epilogue/thread/linear_combination_generic.h>
#include <cutlass/gemm/kernel/default_gemm.h>

using namespace cutlass;
using gemm::GemmShape;
using Element = ELEMENT;
using Epilogue = epilogue::thread::LinearCombinationGeneric<epilogue::thread::ACTIVATION, Element, 8, float, float,
                                                            epilogue::thread::ScaleType::NoBetaScaling>;
using Swizzle = gemm::threadblock::GemmIdentityThreadblockSwizzle<>;
using Kernel = gemm::kernel::DefaultGemm<Element, layout::RowMajor, 8, Element, layout::B_LAYOUT, 8, Element,
                                         layout::RowMajor, float, arch::OpClassTensorOp, arch::Sm80,
                                         GemmShape<128, 128, 32>, GemmShape<64, 64, 32>, GemmShape<16, 8, MMA_DEPTH>,
                                         Epilogue, Swizzle, STAGES, false, arch::OpMultiplyAdd>::GemmKernel;

extern "C" __global__ void shared_bytes(int *out) { *out = sizeof(Kernel::SharedStorage); }

extern "C" __global__ void __launch_bounds__(Kernel::kThreadCount)
    matmul(Element *a, Element *b, Element *bias, Element *out, int m, int n, int k) {
  extern __shared__ __align__(16) char storage[];
  Kernel::Params params({m, n, k}, {(m + 127) / 128, (n + 127) / 128, 1}, {a, k}, {b, layout::B_LAYOUT::packed({k, n})},
                        {bias, 0}, {out, n}, {1.0f, 1.0f});
  Kernel()(params, *reinterpret_cast<Kernel::SharedStorage *>(storage));
}
