// What hipRTC gives a kernel, for the host's compiler. Every variant parses this, so it includes nothing and
// defines little. The functions named __stand_in_* are those of machine/builtins.rs.

#define __HIPCC_RTC__ 1
#define __HIP_DEVICE_COMPILE__ 1
#define __device__
#define __global__
#define __forceinline__ inline
// Inlining would make each compile a third slower.
#define always_inline
// Blocks run one at a time, and the linker takes every variable with no initializer for shared memory.
#define __shared__ static
// Puts the entry point `threads` bytes into its section, where the linker reads the bound off. g++ 12
// crashes on a bare name here, but not on a sum.
#define __launch_bounds__(threads, ...) \
    __attribute__((patchable_function_entry((threads) + 0, (threads) + 0)))
// For storage only.
#define __bf16 short

struct dim3 {
    unsigned x, y, z;
};
extern "C" const dim3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = __STAND_IN_WAVE;

extern "C" {
float copysignf(float, float), fmaxf(float, float), fminf(float, float), fmaf(float, float, float);
float expf(float), exp2f(float), expm1f(float), logf(float), log2f(float), log1pf(float), tanhf(float);
float fabsf(float), rintf(float), sqrtf(float), sinf(float), cosf(float), erff(float);
double expm1(double), sqrt(double);
float __stand_in_exp2(float), __stand_in_reciprocal(float);
unsigned __stand_in_permute_bytes(unsigned, unsigned, unsigned);
}

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
// HIP has these for other types too, which would convert to int in silence here.
template <class A, class B> void min(A, B) = delete;
template <class A, class B> void max(A, B) = delete;

#define rsqrtf(x) (1 / sqrtf(x))
#define __logf logf
#define __ffs __builtin_ffs
#define __popc __builtin_popcount
#define __float2int_rn(x) ((int)rintf(x))
#define __float_as_uint(...) __builtin_bit_cast(unsigned, (float)(__VA_ARGS__))
#define __uint_as_float(...) __builtin_bit_cast(float, (unsigned)(__VA_ARGS__))
#define __builtin_amdgcn_exp2f __stand_in_exp2
#define __builtin_amdgcn_rcpf __stand_in_reciprocal
#define __builtin_amdgcn_perm __stand_in_permute_bytes
#define __builtin_nontemporal_load(from) (*(from))

// A thread runs undisturbed from one meeting to the next, so there is nothing to order or to schedule.
#define __threadfence() ((void)0)
#define __threadfence_system() ((void)0)
#define __builtin_amdgcn_fence(...) ((void)0)
#define __builtin_amdgcn_s_setprio(priority) ((void)0)
#define __builtin_amdgcn_sched_barrier(mask) ((void)0)
#define atomicAdd __sync_fetch_and_add
#define atomicOr __sync_fetch_and_or
#define atomicCAS __sync_val_compare_and_swap

template <class T> T atomicMin(T* at, T value) {
    T old = *at;
    if (value < old) *at = value;
    return old;
}

// Meetings of threads. Each names its place in the source and its frame, which leads to its callers.

#define __STAND_IN_QUOTE(text) #text
#define __STAND_IN_TEXT(macro) __STAND_IN_QUOTE(macro)
#define __STAND_IN_PLACE __FILE__ ":" __STAND_IN_TEXT(__LINE__)
#define __STAND_IN_FRAME __builtin_frame_address(0)

// machine/matrix.rs has the same three.
enum class __Layout : int { mfma, wmma11, wmma12, scaled };
enum class __Element : int { f16, bf16, f32 };
struct __Product {
    __Layout layout;
    __Element element;
    int side, inputs;
    const void *a, *b;
    void* sums;
    unsigned formats[2], scales[2];
};

extern "C" {
void __stand_in_barrier(const char* place, void* frame);
void __stand_in_wave_barrier(const char* place, void* frame);
unsigned __stand_in_read_lane(const char* place, void* frame, unsigned own, int lane);
unsigned __stand_in_read_first_lane(const char* place, void* frame, unsigned own);
void __stand_in_multiply(const char* place, void* frame, const __Product*);
extern const int __stand_in_lane;
}

#define __syncthreads() __stand_in_barrier(__STAND_IN_PLACE, __STAND_IN_FRAME)
#define __builtin_amdgcn_wave_barrier() __stand_in_wave_barrier(__STAND_IN_PLACE, __STAND_IN_FRAME)
#define __builtin_amdgcn_readfirstlane(x) \
    ((int)__stand_in_read_first_lane(__STAND_IN_PLACE, __STAND_IN_FRAME, x))

// A lane outside the caller's run of `width` lanes stands for the caller itself.
template <class T> T __stand_in_shuffle(const char* place, T own, int lane, int width) {
    int first = __stand_in_lane & -width;
    if (lane < first || lane >= first + width) lane = __stand_in_lane;
    unsigned bits = __stand_in_read_lane(place, __STAND_IN_FRAME, __builtin_bit_cast(unsigned, own), lane);
    return __builtin_bit_cast(T, bits);
}
template <class T> T __stand_in_shfl(const char* place, T own, int lane, int width = warpSize) {
    return __stand_in_shuffle(place, own, (__stand_in_lane & -width) + (lane & (width - 1)), width);
}
template <class T> T __stand_in_shfl_down(const char* place, T own, int by, int width = warpSize) {
    return __stand_in_shuffle(place, own, __stand_in_lane + by, width);
}
template <class T> T __stand_in_shfl_up(const char* place, T own, int by, int width = warpSize) {
    return __stand_in_shuffle(place, own, __stand_in_lane - by, width);
}
// This one may reach into an earlier run, though not into a later one.
template <class T> T __stand_in_shfl_xor(const char* place, T own, int mask, int width = warpSize) {
    int lane = __stand_in_lane ^ mask;
    if (lane >= (__stand_in_lane & -width) + width) lane = __stand_in_lane;
    unsigned bits = __stand_in_read_lane(place, __STAND_IN_FRAME, __builtin_bit_cast(unsigned, own), lane);
    return __builtin_bit_cast(T, bits);
}
#define __shfl(...) __stand_in_shfl(__STAND_IN_PLACE, __VA_ARGS__)
#define __shfl_down(...) __stand_in_shfl_down(__STAND_IN_PLACE, __VA_ARGS__)
#define __shfl_up(...) __stand_in_shfl_up(__STAND_IN_PLACE, __VA_ARGS__)
#define __shfl_xor(...) __stand_in_shfl_xor(__STAND_IN_PLACE, __VA_ARGS__)

#if __STAND_IN_WAVE == 32
// Each lane reads the lane of the other 16 that its nibble of the two selectors names.
#define __builtin_amdgcn_permlanex16(old, own, low, high, fetch_inactive, bound_control) \
    __stand_in_read_lane(__STAND_IN_PLACE, __STAND_IN_FRAME, own,                        \
                         (~__stand_in_lane & 16) +                                       \
                             ((__stand_in_lane & 8 ? high : low) >> __stand_in_lane % 8 * 4 & 15))
#endif

// The matrix instructions, each only on the targets that have it.

template <__Layout LAYOUT, __Element ELEMENT, int SIDE, int INPUTS, class In, class Sums>
Sums __stand_in_product(const char* place, In a, In b, Sums sums) {
    static_assert(sizeof(In) == INPUTS * (ELEMENT == __Element::f32 ? 4 : 2), "A and B have the wrong size");
    static_assert(sizeof(Sums) == SIDE * SIDE / warpSize * 4, "C has the wrong size");
    __Product product = {LAYOUT, ELEMENT, SIDE, INPUTS, &a, &b, &sums};
    __stand_in_multiply(place, __STAND_IN_FRAME, &product);
    return sums;
}
// Its modifiers must be 0, which alone converts to a pointer: the stand-in has no broadcasts or swizzles.
template <__Element ELEMENT, int SIDE, int INPUTS, class In, class Sums>
Sums __stand_in_mfma(const char* place, In a, In b, Sums sums, void*, void*, void*) {
    return __stand_in_product<__Layout::mfma, ELEMENT, SIDE, INPUTS>(place, a, b, sums);
}
#define __STAND_IN_MFMA(element, side, inputs, ...) \
    __stand_in_mfma<__Element::element, side, inputs>(__STAND_IN_PLACE, __VA_ARGS__)
#define __STAND_IN_WMMA(layout, element, inputs, ...) \
    __stand_in_product<__Layout::layout, __Element::element, 16, inputs>(__STAND_IN_PLACE, __VA_ARGS__)

#if defined __gfx90a__ || defined __gfx942__ || defined __gfx950__
#define __builtin_amdgcn_mfma_f32_16x16x4f32(...) __STAND_IN_MFMA(f32, 16, 1, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_32x32x2f32(...) __STAND_IN_MFMA(f32, 32, 1, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(...) __STAND_IN_MFMA(f16, 16, 4, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_32x32x8f16(...) __STAND_IN_MFMA(f16, 32, 4, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(...) __STAND_IN_MFMA(bf16, 16, 4, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_32x32x8bf16_1k(...) __STAND_IN_MFMA(bf16, 32, 4, __VA_ARGS__)
#endif
#ifdef __gfx950__
template <int FORMAT_A, int FORMAT_B, int BYTE_A, int BYTE_B, class In, class Sums>
Sums __stand_in_scaled(const char* place, In a, In b, Sums sums, unsigned scale_a, unsigned scale_b) {
    static_assert(sizeof(In) == 32 && sizeof(Sums) == 16, "an operand has the wrong size");
    static_assert(FORMAT_A != 1 && FORMAT_A < 4 && FORMAT_B != 1 && FORMAT_B < 4, "the stand-in lacks E5M2 and FP4");
    __Product product = {__Layout::scaled, __Element::f32, 16, 32, &a, &b, &sums, {FORMAT_A, FORMAT_B},
                         {scale_a >> 8 * BYTE_A & 255, scale_b >> 8 * BYTE_B & 255}};
    __stand_in_multiply(place, __STAND_IN_FRAME, &product);
    return sums;
}
#define __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(a, b, c, format_a, format_b, byte_a, scale_a, byte_b, scale_b) \
    __stand_in_scaled<format_a, format_b, byte_a, byte_b>(__STAND_IN_PLACE, a, b, c, scale_a, scale_b)
#define __builtin_amdgcn_mfma_f32_16x16x32_f16(...) __STAND_IN_MFMA(f16, 16, 8, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_32x32x16_f16(...) __STAND_IN_MFMA(f16, 32, 8, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf16(...) __STAND_IN_MFMA(bf16, 16, 8, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_32x32x16_bf16(...) __STAND_IN_MFMA(bf16, 32, 8, __VA_ARGS__)
#endif
#ifdef __GFX11__
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(...) __STAND_IN_WMMA(wmma11, f16, 16, __VA_ARGS__)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(...) __STAND_IN_WMMA(wmma11, bf16, 16, __VA_ARGS__)
#endif
#ifdef __GFX12__
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(...) __STAND_IN_WMMA(wmma12, f16, 8, __VA_ARGS__)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(...) __STAND_IN_WMMA(wmma12, bf16, 8, __VA_ARGS__)
#endif
