// For `check`: the little of hipBLAS that hip-rs needs in order to build. The adapter calls none of it.

typedef void* hipblasHandle_t;
typedef unsigned hipblasStatus_t, hipblasOperation_t;
typedef unsigned short hipblasHalf;
typedef struct hipblasComplex { float x, y; } hipblasComplex;
typedef struct hipblasDoubleComplex { double x, y; } hipblasDoubleComplex;

hipblasStatus_t hipblasCreate(hipblasHandle_t*);
hipblasStatus_t hipblasDestroy(hipblasHandle_t);

#define GEMM(name, T) \
    hipblasStatus_t name(hipblasHandle_t, hipblasOperation_t, hipblasOperation_t, int, int, int, const T*, \
                         const T*, int, const T*, int, const T*, T*, int);
GEMM(hipblasHgemm, hipblasHalf)
GEMM(hipblasSgemm, float)
GEMM(hipblasDgemm, double)
GEMM(hipblasCgemm, hipblasComplex)
GEMM(hipblasZgemm, hipblasDoubleComplex)
