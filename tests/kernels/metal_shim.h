// Enough of Metal's language for clang to compile a kernel as C++. Add to it as kernels need more.
// tests/support/metal_shim.py compiles the kernels, and metal_shim.cpp runs their threads.
#include <stddef.h>
#include <stdint.h>

#if __clang_major__ < 17
#error "arithmetic on half and bfloat needs clang 17 or later"
#endif

// ---- Types

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef _Float16 half, float16_t;
typedef __bf16 bfloat, bfloat16_t;

constexpr half operator""h(long double x) { return half(x); }

template <typename T, int N> using vec = T __attribute__((ext_vector_type(N)));

#define SHIM_VECTORS(T)                                                                                      \
    typedef vec<T, 2> T##2, packed_##T##2 __attribute__((aligned(sizeof(T))));                               \
    typedef vec<T, 3> T##3;                                                                                  \
    typedef vec<T, 4> T##4, packed_##T##4 __attribute__((aligned(sizeof(T))));
SHIM_VECTORS(char)
SHIM_VECTORS(uchar)
SHIM_VECTORS(short)
SHIM_VECTORS(ushort)
SHIM_VECTORS(int)
SHIM_VECTORS(uint)
SHIM_VECTORS(half)
SHIM_VECTORS(bfloat)
SHIM_VECTORS(float)

namespace shim {
template <typename T> constexpr int length = __builtin_vectorelements(T);
template <typename T>
constexpr bool is_vector = __builtin_classify_type(T()) == __builtin_classify_type(int2());

template <typename V, typename Part> void append(V &whole, int &at, Part part) {
    if constexpr (is_vector<Part>)
        for (int i = 0; i < length<Part>; i++) whole[at++] = part[i];
    else whole[at++] = part;
}

template <typename Part> constexpr int elements() {
    if constexpr (is_vector<Part>) return length<Part>;
    else return 1;
}

// A vector's constructor: one scalar for all its elements, or scalars and vectors in a row, each converted.
template <typename V, typename... Parts> V construct(Parts... parts) {
    constexpr int given = (elements<Parts>() + ...);
    static_assert(given == 1 || given == length<V>, "wrong number of elements for this vector");
    V whole;
    for (int at = 0; at < length<V>;) (append(whole, at, parts), ...);
    return whole;
}

// ---- What metal_shim.cpp provides

enum { LANES = 32 };

// Named as Metal's attributes are.
struct Thread {
    uint3 thread_position_in_grid, thread_position_in_threadgroup, threadgroup_position_in_grid;
    uint3 threads_per_grid, threads_per_threadgroup, threadgroups_per_grid;
    uint thread_index_in_threadgroup, thread_index_in_simdgroup, simdgroup_index_in_threadgroup;
    uint simdgroups_per_threadgroup, threads_per_simdgroup;
};

// What the lanes of a SIMD group brought to one operation. An absent lane's bits are all set.
struct Exchange {
    uint present;
    alignas(16) char values[LANES][16];
};

struct Kernel {
    void (*run)(const uintptr_t *buffers, const Thread &);
    char *memory, *memory_end; // its threadgroup variables
    char *image, *image_end;   // its library, which holds its constants
};

const Thread &self();
void wait_for_threadgroup(int line);
const Exchange &wait_for_simdgroup(const void *value, size_t size, int line);

template <typename T> T of_lane(const Exchange &exchange, uint lane) {
    T value;
    __builtin_memcpy(&value, exchange.values[lane % LANES], sizeof value);
    return value;
}

template <typename T> T shuffle(T value, uint lane, int line) {
    return of_lane<T>(wait_for_simdgroup(&value, sizeof value, line), lane);
}

template <typename T, typename Combine> T reduce(T value, Combine combine, int line) {
    const Exchange &exchange = wait_for_simdgroup(&value, sizeof value, line);
    uint first = __builtin_ctz(exchange.present);
    T result = of_lane<T>(exchange, first);
    for (uint lane = first + 1; lane < LANES; lane++)
        if (exchange.present >> lane & 1) result = combine(result, of_lane<T>(exchange, lane));
    return result;
}
} // namespace shim

// ---- The standard library

template <typename To, typename From> To as_type(From from) { return __builtin_bit_cast(To, from); }

namespace metal {
// Operands must have one type, which is stricter than Metal, where a scalar widens to a vector.
template <typename T> T min(T a, T b) { return __builtin_elementwise_min(a, b); }
template <typename T> T max(T a, T b) { return __builtin_elementwise_max(a, b); }
template <typename T> T clamp(T x, T low, T high) { return min(max(x, low), high); }
template <typename T> T abs(T x) { return __builtin_elementwise_abs(x); }
template <typename T> T floor(T x) { return __builtin_elementwise_floor(x); }
template <typename T> T rint(T x) { return __builtin_elementwise_rint(x); }
template <typename T> T sqrt(T x) { return __builtin_elementwise_sqrt(x); }
template <typename T> T rsqrt(T x) { return T(1) / sqrt(x); }
template <typename T> T exp(T x) { return __builtin_elementwise_exp(x); }
template <typename T> T log(T x) { return __builtin_elementwise_log(x); }
template <typename T> T trunc(T x) { return __builtin_elementwise_trunc(x); }
inline float sin(float x) { return __builtin_sinf(x); }
inline float cos(float x) { return __builtin_cosf(x); }
inline float tanh(float x) { return __builtin_tanhf(x); }
inline float pow(float x, float y) { return __builtin_powf(x, y); }
template <typename T> T fma(T a, T b, T c) { return __builtin_elementwise_fma(a, b, c); }
inline uint popcount(uint x) { return __builtin_popcount(x); }
template <typename T> T select(T no, T yes, bool condition) { return condition ? yes : no; }
template <typename V> auto dot(V a, V b) {
    auto sum = a[0] * b[0];
    for (int i = 1; i < shim::length<V>; i++) sum += a[i] * b[i];
    return sum;
}
namespace fast = ::metal;
namespace precise = ::metal;

// `line` tells one call from another, so that threads that have diverged are noticed.
#define SHIM_LINE int line = __builtin_LINE()
enum class mem_flags { mem_none, mem_device, mem_threadgroup };
constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }
inline void threadgroup_barrier(mem_flags, SHIM_LINE) { shim::wait_for_threadgroup(line); }
inline void simdgroup_barrier(mem_flags, SHIM_LINE) { shim::shuffle(0, 0, line); }

template <typename T> T simd_shuffle(T x, ushort lane, SHIM_LINE) { return shim::shuffle(x, lane, line); }
template <typename T> T simd_broadcast(T x, ushort lane, SHIM_LINE) { return shim::shuffle(x, lane, line); }
template <typename T> T simd_shuffle_xor(T x, ushort mask, SHIM_LINE) {
    return shim::shuffle(x, shim::self().thread_index_in_simdgroup ^ mask, line);
}
template <typename T> T simd_shuffle_down(T x, ushort delta, SHIM_LINE) {
    uint lane = shim::self().thread_index_in_simdgroup;
    return shim::shuffle(x, lane + delta < shim::LANES ? lane + delta : lane, line);
}
template <typename T> T simd_sum(T x, SHIM_LINE) {
    return shim::reduce(x, [](T a, T b) { return a + b; }, line);
}
template <typename T> T simd_min(T x, SHIM_LINE) { return shim::reduce(x, min<T>, line); }
template <typename T> T simd_max(T x, SHIM_LINE) { return shim::reduce(x, max<T>, line); }

// An 8 by 8 matrix that a SIMD group holds between its lanes, two neighbours in a row each. Their places on Apple's
// GPUs are those of `get_coord` in MLX's steel/gemm/mma.h.
struct simdgroup_float8x8 {
    float2 own;
    float2 &thread_elements() { return own; }
};
inline uint shim_lane_at(uint row, uint column) { return row / 4 * 16 + column / 4 * 8 + row % 4 * 2 + column / 2 % 2; }
template <typename T, int Columns, int Rows> simdgroup_float8x8 make_filled_simdgroup_matrix(T value) {
    static_assert(__is_same(T, float) && Columns == 8 && Rows == 8);
    return {{value, value}};
}
inline void simdgroup_multiply_accumulate(simdgroup_float8x8 &result, simdgroup_float8x8 a, simdgroup_float8x8 b,
                                          simdgroup_float8x8 c, SHIM_LINE) {
    float4 both = {a.own.x, a.own.y, b.own.x, b.own.y};
    const shim::Exchange &all = shim::wait_for_simdgroup(&both, sizeof both, line);
    uint lane = shim::self().thread_index_in_simdgroup;
    uint row = (lane / 4 & 4) + lane / 2 % 4;
    uint column = (lane / 4 & 2) * 2 + lane % 2 * 2;
    for (uint k = 0; k < 8; k++)
        c.own += shim::of_lane<float4>(all, shim_lane_at(row, k))[k % 2] *
                 shim::of_lane<float4>(all, shim_lane_at(k, column)).zw;
    result = c;
}
} // namespace metal
using namespace metal; // as MLX's own preamble does

// ---- Keywords

#define device __attribute__((address_space(1)))
#define constant const __attribute__((address_space(2)))
#define threadgroup __attribute__((address_space(3)))
#define thread
#define METAL_FUNC inline
#define INFINITY __builtin_inff()

#pragma GCC poison double
