// What every kernel builds on, and the only portable file that names a vendor. It includes nothing, since
// run-time compilers ship no headers. WAVE is 32 or 64.
//
// Host defines: PARAMS_BYTES, PARAMS_FIELDS, WAVE.

#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int i32;
typedef long long i64;
typedef float f32;
struct f16 {
    u16 bits;
};
struct bf16 {
    u16 bits;
};

// The host's codes for a dtype that is known only from the parameters.
enum TypeCode : u8 { CODE_F32, CODE_F16, CODE_BF16 };

#define DEVICE __device__ inline __attribute__((always_inline))
#define PRAGMA(text) _Pragma(#text)
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(count) PRAGMA(unroll count)
#define INFINITE __uint_as_float(0x7f800000u)
#define NOT_A_NUMBER __uint_as_float(0x7fc00000u)
#define F32_MAX 3.402823466e38f
#define F32_MIN_NORMAL 1.175494351e-38f

template <class A, class B> constexpr bool same_type = false;
template <class A> constexpr bool same_type<A, A> = true;

struct alignas(8) Words2 {
    u32 w[2];
};
struct alignas(16) Words4 {
    u32 w[4];
};

DEVICE u32 round_to_bf16_bits(f32 x) {
    u32 bits = __float_as_uint(x);
    return x != x ? 0x7fffu : (bits + 0x7fffu + ((bits >> 16) & 1)) >> 16;
}

#ifdef __HIPCC_RTC__

#define PARAMS const Params p
#define OFFSET_IN_PARAMS(field) __builtin_offsetof(Params, field)
// HIP counts waves on each of a multiprocessor's four SIMDs.
#define BOUNDS(threads, blocks) __launch_bounds__(threads, ((threads) * (blocks) / WAVE + 3) / 4)
// For code whose need of registers nobody has counted. This compiler spills where NVIDIA's computes a value again.
#define BLOCKS_IF_CHEAP(blocks) 1
// For a loop of guarded loads, each of which holds a mask of lanes in scalar registers.
#define UNROLL_GUARDED(count) UNROLL_BY(4)
DEVICE f32 shuffle_xor(f32 x, int mask) { return __shfl_xor(x, mask, WAVE); }
// Clang up to 16 lacks the builtin, and so does the hipRTC of ROCm 5.2.
#if defined(__clang__) && !__has_builtin(__builtin_amdgcn_exp2f)
DEVICE f32 fast_exp2(f32 x) { return exp2f(x); }
#else
DEVICE f32 fast_exp2(f32 x) { return __builtin_amdgcn_exp2f(x); }
#endif
DEVICE f32 fast_reciprocal(f32 x) { return __builtin_amdgcn_rcpf(x); }
DEVICE f32 unfused_product(f32 a, f32 b) {
#pragma clang fp contract(off)
    return a * b;
}
// Each digit of `picks` is the number of a byte in `b:a`.
DEVICE u32 pick_bytes(u32 a, u32 b, u32 picks) {
    u32 word = 0;
    UNROLL for (int i = 0; i < 4; i++) word |= (u32)(((u64)b << 32 | a) >> (picks >> 4 * i & 7) * 8 & 0xff) << 8 * i;
    return word;
}
// The greater of each 16 bits.
DEVICE u32 greater_halves(u32 a, u32 b) { return (a > b ? a : b) >> 16 << 16 | ((u16)a > (u16)b ? (u16)a : (u16)b); }
DEVICE f32 fast_log(f32 x) { return __logf(x); }
DEVICE f32 fast_sqrt(f32 x) { return sqrtf(x); }
DEVICE f32 fast_divide(f32 a, f32 b) { return a / b; }
DEVICE Words4 load_once(const void* from) { return *(const Words4*)from; }
DEVICE void prefetch(const void*) {}
// No instruction moves across this. To save registers, the compiler would move loads down to their uses.
DEVICE void hold_order() {
#if __has_builtin(__builtin_amdgcn_sched_barrier)
    __builtin_amdgcn_sched_barrier(0);
#endif
}
// Keeps the compiler from putting off the arithmetic behind `x`, and holding all of its inputs meanwhile.
DEVICE void compute_now([[maybe_unused]] f32& x) {
#ifdef __AMDGCN__
    asm volatile("" : "+v"(x));
#endif
}
template <class T> DEVICE T* settled(T* address) { return address; }
DEVICE f32 f16_bits_to_f32(u16 bits) { return (f32) __builtin_bit_cast(_Float16, bits); }
DEVICE u32 round_to_f16_bits(f32 x) { return __builtin_bit_cast(u16, (_Float16)x); }
DEVICE u32 round_to_f16_pair(f32 lo, f32 hi) { return round_to_f16_bits(lo) | round_to_f16_bits(hi) << 16; }

#else

#define PARAMS const __grid_constant__ Params p
#define OFFSET_IN_PARAMS(field) __INTADDR__(&((Params*)0)->field)
#define BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)
#define BLOCKS_IF_CHEAP(blocks) blocks
#define UNROLL_GUARDED(count) UNROLL_BY(count)
DEVICE f32 shuffle_xor(f32 x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
DEVICE f32 fast_exp2(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE f32 fast_reciprocal(f32 x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE f32 unfused_product(f32 a, f32 b) { return __fmul_rn(a, b); }
DEVICE u32 pick_bytes(u32 a, u32 b, u32 picks) { return __byte_perm(a, b, picks); }
DEVICE u32 greater_halves(u32 a, u32 b) { return __vmaxu2(a, b); }
DEVICE f32 fast_log(f32 x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return unfused_product(x, 0.69314718056f);
}
// These two are good to 2 ulp over the whole range, subnormals included.
DEVICE f32 fast_sqrt(f32 x) {
    asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
    return x;
}
DEVICE f32 fast_divide(f32 a, f32 b) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
// Passes L1 by, which leaves it to data that is read again.
DEVICE Words4 load_once(const void* from) {
    Words4 v;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.w[0]), "=r"(v.w[1]), "=r"(v.w[2]), "=r"(v.w[3])
                 : "l"(from));
    return v;
}
// Reads no value, so it may come before await_earlier_kernels().
DEVICE void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }
DEVICE void hold_order() {}
// The same address in global memory. The compiler can then neither work it out again at each use, nor merge
// offsets into its terms.
template <class T> DEVICE T* settled(T* address) {
    asm("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
    return address;
}
DEVICE void compute_now(f32&) {}
DEVICE f32 f16_bits_to_f32(u16 bits) {
    f32 x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}
DEVICE u32 round_to_f16_pair(f32 lo, f32 hi) {
    u32 pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(lo), "f"(hi));
#else
    asm("{ .reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
        : "=r"(pair)
        : "f"(lo), "f"(hi));
#endif
    return pair;
}

#endif

#if __CUDA_ARCH__ >= 800

DEVICE u32 round_to_bf16_pair(f32 lo, f32 hi) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(lo), "f"(hi));
    return pair;
}
// Starts a copy of 16 bytes that the same thread may read after finish_copies().
DEVICE void start_copy(Words4* shared, const void* global) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((u32)__cvta_generic_to_shared(shared)),
                 "l"(global)
                 : "memory");
}
DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#else

DEVICE u32 round_to_bf16_pair(f32 lo, f32 hi) {
    return round_to_bf16_bits(lo) | round_to_bf16_bits(hi) << 16;
}
DEVICE void start_copy(Words4* shared, const void* global) { *shared = *(const Words4*)global; }
DEVICE void finish_copies() {}

#endif

#if __CUDA_ARCH__ >= 890

// To the nearest finite values of the format with 3 or 2 bits of mantissa.
DEVICE u32 round_to_fp8_pair(f32 lo, f32 hi, int mantissa) {
    u16 pair;
    if (mantissa == 3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(lo), "f"(hi));
    else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(lo), "f"(hi));
    return pair;
}

#else

DEVICE u32 round_to_fp8_bits(f32 x, int mantissa) {
    const u32 bias = mantissa == 3 ? 7 : 15, dropped = 23 - mantissa;
    const f32 magnitude = fminf(fabsf(x), mantissa == 3 ? 448.0f : 57344.0f);
    const u32 bits = __float_as_uint(magnitude);
    const u32 normal = (bits - ((127 - bias) << 23) + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
    // The last place of this number is the least subnormal code, so the sum rounds to one.
    const u32 anchor = (128 - bias + dropped) << 23, subnormal = __float_as_uint(magnitude + __uint_as_float(anchor)) - anchor;
    return x != x ? 0x7f : (bits < (128 - bias) << 23 ? subnormal : normal) | (__float_as_uint(x) >> 24 & 0x80);
}
DEVICE u32 round_to_fp8_pair(f32 lo, f32 hi, int mantissa) {
    return round_to_fp8_bits(lo, mantissa) | round_to_fp8_bits(hi, mantissa) << 8;
}

#endif

#if __CUDA_ARCH__ >= 900

// The host lets a kernel start before those ahead of it have ended, which hides the launch. So every thread calls this
// before it touches global memory. The next kernel may start at once, since it will wait for the end of this one.
DEVICE void await_earlier_kernels() {
    asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
}
// For a kernel that fills the card. The next starts only after the wait, or a run of such would pile up unevenly.
DEVICE void await_earlier_kernels_alone() {
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
// Orders no access to memory.
DEVICE void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
// The same shared variable in another block of the cluster.
template <class T> DEVICE T* in_block(T* shared, u32 rank) {
    asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
    return shared;
}

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// A phase ends once all its arrivals, and all the bytes that they announced, have come.
struct Barrier {
    u64 state;

    DEVICE void init(u32 arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }

    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    // At the same barrier in a block of the cluster.
    DEVICE void arrive_in(u32 rank) {
        asm volatile("{ .reg .b32 other; mapa.shared::cluster.u32 other, %0, %1;"
                     "mbarrier.arrive.shared::cluster.b64 _, [other]; }" ::"r"(shared_address(this)), "r"(rank)
                     : "memory");
    }

    DEVICE void arrive_expecting(u32 bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }

    // Writes `value` to the shared variable `to` of another block of the cluster, as bytes of its barrier.
    template <class Value> DEVICE void post(u32 rank, Value* to, const Value& value) {
        u32 words[sizeof(Value) / 4], address = shared_address(to), barrier = shared_address(this);
        memcpy(words, &value, sizeof(Value));
        asm("mapa.shared::cluster.u32 %0, %0, %2; mapa.shared::cluster.u32 %1, %1, %2;"
            : "+r"(address), "+r"(barrier)
            : "r"(rank));
        UNROLL for (u32 i = 0; i < sizeof(Value) / 4; i++)
            asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                         :
                         : "r"(address + 4 * i), "r"(words[i]), "r"(barrier)
                         : "memory");
    }

    // For the last phase of this parity. A new barrier counts as having ended an odd one.
    DEVICE void wait(u32 parity) {
        asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
                     "@!ended bra again; }" ::"r"(shared_address(this)), "r"(parity)
                     : "memory");
    }
};

#else

// Here a cluster is one block.
DEVICE void await_earlier_kernels() {}
DEVICE void await_earlier_kernels_alone() {}
DEVICE void cluster_arrive() {}
DEVICE void cluster_wait() { __syncthreads(); }
template <class T> DEVICE T* in_block(T* shared, u32) { return shared; }

#endif

// Addresses and integers of one size are alike to the host.
template <class A, class B>
constexpr bool same_kind = sizeof(A) == sizeof(B) && same_type<A, f32> == same_type<B, f32> &&
                           same_type<A, double> == same_type<B, double>;

// PARAMS_FIELDS has one of these for each number that the host gives.
#define HOST_SETS(field, offset, type)                                                                 \
    static_assert(OFFSET_IN_PARAMS(field) == offset && same_kind<decltype(value_of(((Params*)0)->field)), type>, \
                  "the host sets " #field " as " #type " at byte " #offset);
template <class A> __device__ A value_of(A);

// An entry point of `threads` a block, with registers left for `blocks` on a multiprocessor.
#define KERNEL(name, threads, blocks)                                                   \
    static_assert(sizeof(Params) == PARAMS_BYTES, "the host packs a different Params"); \
    PARAMS_FIELDS                                                                       \
    extern "C" __global__ void BOUNDS(threads, blocks) name(PARAMS)

template <class T> DEVICE T least(T a, T b) { return a < b ? a : b; }
DEVICE f32 fast_exp(f32 x) { return fast_exp2(x * 1.4426950409f); }
DEVICE bool is_finite(f32 x) { return fabsf(x) <= F32_MAX; }
DEVICE bool is_aligned(const void* address, u32 bytes) { return (u64)address % bytes == 0; }

// N neighbouring elements, kept as loaded so that 16-bit data takes half the registers.
template <class T, int N> struct Vec {
    static constexpr int BYTES = sizeof(T) * N, WORDS = (BYTES + 3) / 4;
    u32 w[WORDS];

    // `from` is aligned to the vector's size, or to 16 bytes if that is less. Likewise for store().
    static DEVICE Vec load(const T* from) {
        Vec v;
        if constexpr (BYTES == 1) v.w[0] = *(const u8*)from;
        else if constexpr (BYTES == 2) v.w[0] = *(const u16*)from;
        else if constexpr (BYTES == 4) v.w[0] = *(const u32*)from;
        else if constexpr (BYTES == 8) v.template load_as<Words2>(from);
        else v.template load_as<Words4>(from);
        return v;
    }

    // For input in global memory that the kernel reads once and does not write.
    static DEVICE Vec stream(const T* from) {
        if constexpr (BYTES == 16) {
            Words4 v = load_once(from);
            return {{v.w[0], v.w[1], v.w[2], v.w[3]}};
        } else {
            return load(from);
        }
    }

    static DEVICE Vec load_if(bool present, const T* from) { return present ? load(from) : Vec{}; }

    // The first `count` elements and then zeros, from an address that need not be aligned.
    static DEVICE Vec gather(const T* from, i64 count) {
        static_assert(sizeof(T) <= 4);
        Vec v{};
        UNROLL for (int i = 0; i < N; i++)
            if (i < count)
                v.w[i * sizeof(T) / 4] |= Vec<T, 1>::load(from + i).w[0] << (i * sizeof(T) % 4 * 8);
        return v;
    }

    static DEVICE Vec round(const f32 (&x)[N]) {
        Vec v;
        UNROLL for (int i = 0; i < WORDS; i++) {
            if constexpr (same_type<T, f32>) v.w[i] = __float_as_uint(x[i]);
            else if constexpr (same_type<T, u8>)
                v.w[i] = (u32)x[4 * i] | (u32)x[(4 * i + 1) % N] << 8 | (u32)x[(4 * i + 2) % N] << 16 | (u32)x[(4 * i + 3) % N] << 24;
            else if constexpr (same_type<T, f16>) v.w[i] = round_to_f16_pair(x[2 * i], x[(2 * i + 1) % N]);
            else v.w[i] = round_to_bf16_pair(x[2 * i], x[(2 * i + 1) % N]);
        }
        return v;
    }

    DEVICE f32 operator[](int i) const {
        if constexpr (same_type<T, f32>) return __uint_as_float(w[i]);
        else if constexpr (same_type<T, u8>) return (f32)(w[i / 4] >> (i % 4 * 8) & 0xff);
        else if constexpr (same_type<T, f16>) return f16_bits_to_f32((u16)(w[i / 2] >> (i % 2 * 16)));
        else return __uint_as_float(i % 2 ? w[i / 2] & 0xffff0000u : w[i / 2] << 16);
    }

    DEVICE void store(T* to) const {
        if constexpr (BYTES == 1) *(u8*)to = (u8)w[0];
        else if constexpr (BYTES == 2) *(u16*)to = (u16)w[0];
        else if constexpr (BYTES == 4) *(u32*)to = w[0];
        else if constexpr (BYTES == 8) store_as<Words2>(to);
        else store_as<Words4>(to);
    }

    // The first `count` elements, to an address that need not be aligned.
    DEVICE void scatter(T* to, i64 count) const {
        static_assert(sizeof(T) <= 4);
        UNROLL for (int i = 0; i < N; i++)
            if (i < count) Vec<T, 1>{{w[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8)}}.store(to + i);
    }

  private:
    template <class Piece> DEVICE void load_as(const T* from) {
        constexpr int PER_PIECE = sizeof(Piece) / 4;
        UNROLL for (int i = 0; i < WORDS / PER_PIECE; i++) {
            Piece piece = ((const Piece*)from)[i];
            UNROLL for (int j = 0; j < PER_PIECE; j++) w[i * PER_PIECE + j] = piece.w[j];
        }
    }

    template <class Piece> DEVICE void store_as(T* to) const {
        constexpr int PER_PIECE = sizeof(Piece) / 4;
        UNROLL for (int i = 0; i < WORDS / PER_PIECE; i++) {
            Piece piece;
            UNROLL for (int j = 0; j < PER_PIECE; j++) piece.w[j] = w[i * PER_PIECE + j];
            ((Piece*)to)[i] = piece;
        }
    }
};

template <class T> DEVICE f32 read(const T* from) { return Vec<T, 1>::load(from)[0]; }
template <class T, int N> DEVICE void write(T* to, const f32 (&x)[N]) { Vec<T, N>::round(x).store(to); }
template <class T> DEVICE void write(T* to, f32 x) { Vec<T, 1>::round({x}).store(to); }

// Every element of a vector, widened.
template <class T, int N> DEVICE void widen(f32 (&to)[N], const Vec<T, N>& from) {
    UNROLL for (int i = 0; i < N; i++) to[i] = from[i];
}

// Rounds each value to T and widens it again.
template <class T, int N> DEVICE void round_to(f32 (&x)[N]) { widen(x, Vec<T, N>::round(x)); }

// A matrix whose rows are dense.
template <class T> struct Rows {
    T* data;
    i64 stride;
    DEVICE T* operator[](i64 row) const { return data + row * stride; }
};

// Reduces, in a fixed order, over each run of TEAM threads in a block of BLOCK. TEAM is a power of two up
// to WAVE, or a multiple of WAVE. Every thread of the block takes part, and gets its run's result.
template <int TEAM, int BLOCK = TEAM> class Reducer {
  public:
    static constexpr int MOST_VALUES = 4;

  private:
    static constexpr int WAVES = TEAM / WAVE;
    // Calls alternate between two buffers, so that one barrier each is enough.
    int buffer = 0;

    DEVICE f32* mailbox(int value) const {
        __shared__ __attribute__((aligned(16))) f32 mail[2][MOST_VALUES][BLOCK / WAVE];
        return mail[buffer][value];
    }

  public:
    // Within a wave, `team` may be a lower power of two that is the same in every thread.
    template <int N, class Op> DEVICE void reduce(f32 (&x)[N], Op op, int team = TEAM) {
        static_assert(N <= MOST_VALUES);
        UNROLL for (int step = 1; step < TEAM && step < WAVE; step *= 2)
            if (step < team)
                UNROLL for (int i = 0; i < N; i++) x[i] = op(x[i], shuffle_xor(x[i], step));
        if constexpr (TEAM > WAVE) {
            if (threadIdx.x % WAVE == 0)
                UNROLL for (int i = 0; i < N; i++) mailbox(i)[threadIdx.x / WAVE] = x[i];
            __syncthreads();
            int first = TEAM == BLOCK ? 0 : threadIdx.x / TEAM * WAVES;
            UNROLL for (int i = 0; i < N; i++) {
                x[i] = mailbox(i)[first];
                UNROLL for (int wave = 1; wave < WAVES; wave++) x[i] = op(x[i], mailbox(i)[first + wave]);
            }
            buffer ^= 1;
        }
    }

    template <int N> DEVICE void sum(f32 (&x)[N]) {
        reduce(x, [](f32 a, f32 b) { return a + b; });
    }

    DEVICE f32 sum(f32 x) {
        f32 one[1] = {x};
        sum(one);
        return one[0];
    }

    DEVICE f32 max(f32 x) {
        f32 one[1] = {x};
        reduce(one, [](f32 a, f32 b) { return fmaxf(a, b); });
        return one[0];
    }
};

// A compensated sum, for a thread that adds up an unbounded number of terms.
struct LongSum {
    f32 total = 0, lost = 0;
    DEVICE void add(f32 x) {
        f32 term = x - lost, next = total + term;
        lost = is_finite(next) ? (next - total) - term : 0;
        total = next;
    }
};

// The sum of `count` values, in every thread of a block of 1024.
DEVICE f32 sum_in_block(const f32* values, i64 count) {
    LongSum sum;
    UNROLL_BY(8) for (i64 i = threadIdx.x; i < count; i += 1024) sum.add(values[i]);
    return Reducer<1024>().sum(sum.total);
}
