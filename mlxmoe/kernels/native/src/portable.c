// Plain C for any processor. It is also the definition of what each operation must do.
#define LANES 4
#define SMALL_CODE // few processors need this set, and unrolling it would double the time to install
#include "vector_types.h"

// `add_dot` subtracts this from each code of eight bits, for processors that want signed ones.
enum { BYTE_OFFSET = 0 };

INLINE words load_first(const void *from, size_t size) { return copy_first(from, size); }
INLINE floats multiply_add(floats a, floats b, floats c) { return a * b + c; }

// The sum of each vector's lanes: of neighbours first, then of neighbouring sums, and so on.
INLINE void sum_four(const floats v[4], float sums[4]) {
    for (int i = 0; i < 4; i++) sums[i] = (v[i][0] + v[i][1]) + (v[i][2] + v[i][3]);
}

// LANES 16-bit floats, widened.
INLINE floats load_bfloat16(const void *from) {
    uint16_t bits[LANES];
    memcpy(bits, from, sizeof bits);
    return (floats)((words){bits[0], bits[1], bits[2], bits[3]} << 16);
}

INLINE floats load_float16(const void *from) {
    words bits = (words)load_bfloat16(from);
    words magnitude = (bits & 0x7fffffff) >> 3;
    words infinite = (words)(magnitude >= 0x0f800000) & 0x7f800000;
    floats rebased = (floats)magnitude * 0x1p112f; // also right for subnormal numbers
    return (floats)((words)rebased | infinite | (bits & 0x80000000));
}

// The same, `stride` bytes apart, with number order[i] in lane i; 16 bytes may be read from each place.
INLINE floats gather_float16(const uint8_t *from, size_t stride, ints order) {
    uint16_t halves[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) memcpy(halves + i, from + order[i] * stride, 2);
    return load_float16(halves);
}

// LANES signed bytes, widened.
INLINE ints load_bytes(const void *from) {
    const int8_t *b = from;
    return (ints){b[0], b[1], b[2], b[3]};
}

// 16 bytes from each address: four lanes, which are called a unit.
INLINE words join_units(const void *const from[LANES / 4]) { return load_words(from[0]); }

// Within each unit, byte i of the result is table[index[i]]; each index is below 16, or from 128 for a zero.
INLINE words look_up(words table, words index) {
    bytes found = {0};
    for (int i = 0; i < 16; i++) found[i] = ((bytes)index)[i] < 16 ? ((bytes)table)[((bytes)index)[i]] : 0;
    return (words)found;
}

// A byte of v is negated if its flag, which has at most one bit set, is not zero.
INLINE words negate_where(words v, words flags) {
    bytes is_set = (bytes)((bytes)flags != 0);
    return (words)(((bytes)v ^ is_set) - is_set);
}

// Within each unit, the even and the odd lanes of a followed by b.
INLINE void unzip(words a, words b, words *even, words *odd) {
    *even = (words){a[0], a[2], b[0], b[2]};
    *odd = (words){a[1], a[3], b[1], b[3]};
}

// Adds to each lane four products: an unsigned byte of w, of so many `bits`, times the signed byte of x
// beside it. The sum is in whatever form suits the processor, and has room for `dots_that_fit` of these.
INLINE ints add_dot(ints sum, words w, words x, int bits) {
    UNROLLED for (int shift = 0; shift < 32; shift += 8) sum +=
        (ints)(w >> shift & 255) * ((ints)(x << (24 - shift)) >> 24);
    return sum;
}

INLINE int dots_that_fit(int bits) { return 8; }
INLINE ints whole_sum(ints sum, int bits) { return sum; }

// Within each unit, the sums of neighbouring lanes of a, then of b. `are_short` if all would fit in 16 bits.
INLINE ints add_pairs(ints a, ints b, bool are_short) {
    return (ints){a[0] + a[1], a[2] + a[3], b[0] + b[1], b[2] + b[3]};
}

// Lane i of the result is lane index[i] of v.
INLINE words pick_lanes(words v, ints index) {
    return (words){v[index[0]], v[index[1]], v[index[2]], v[index[3]]};
}

// The sum of each two neighbouring bytes.
INLINE shorts add_byte_pairs(words v) { return ((shorts)v & 255) + ((shorts)v >> 8); }

// 4, 8, 1 or 2, as bits 10 and 11 count from 0 to 3; negated if bit 15 is set.
INLINE shorts signed_powers(shorts x) { return (-(x >> 15) | 1) << ((x >> 10 & 3) ^ 2); }

// Adds to each lane the two products of its signed halves.
INLINE ints add_short_dot(ints sum, shorts a, shorts b) {
    ints low = ((ints)((words)a << 16) >> 16) * ((ints)((words)b << 16) >> 16);
    return sum + low + ((ints)a >> 16) * ((ints)b >> 16);
}

#include "all_kernels.h"
const instruction_set portable_kernels = KERNELS_NAMED("portable");
