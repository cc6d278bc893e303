// A decoder for each of GGUF's block types; native/src/blocks.h draws their layouts. MLX puts its own headers before
// this, and blocks.py defines BLOCK_BYTES, BLOCK_RUNS and DECODER for the type in hand.
//
// A decoder gives run `i` of the block at `b`. A run is 16 weights in a row: the most that always share a scale.

namespace gguf {

struct Run { // weight = code * scale + bias
    float4 codes[4];
    float scale, bias;
};

// ---- Loads. A block is aligned only as far as its size is.

inline uint load16(const device uchar *p) { return uint(*(const device ushort *)p); }
inline float load_half(const device uchar *p) { return float(*(const device half *)p); }

inline uint load32(const device uchar *p) {
    if (BLOCK_BYTES % 4 == 0) return *(const device uint *)p;
    if (BLOCK_BYTES % 2 == 0) return as_type<uint>(ushort2(*(const device packed_ushort2 *)p));
    return as_type<uint>(uchar4(*(const device packed_uchar4 *)p));
}

// ---- Sixteen codes, one in each byte of a uint4

inline uint4 bytes(const device uchar *p) { return uint4(load32(p), load32(p + 4), load32(p + 8), load32(p + 12)); }
inline uint4 nibbles(const device uchar *p, uint high) { return (bytes(p) >> (4 * high)) & 0x0f0f0f0fu; }

// Of run i, where each 32 bytes hold 128 weights' two bits, or 256 weights' one bit.
inline uint4 two_bits(const device uchar *p, uint i) {
    return (bytes(p + i / 8 * 32 + i % 2 * 16) >> (i / 2 % 4 * 2)) & 0x03030303u;
}
inline uint4 one_bit(const device uchar *p, uint i) { return (bytes(p + i % 2 * 16) >> (i / 2)) & 0x01010101u; }

// Bit n goes to byte n.
inline uint4 spread(uint bits) { return (((uint4(bits) >> uint4(0, 4, 8, 12)) & 15u) * 0x00204081u) & 0x01010101u; }

// No code is 0, so no carry leaves its byte.
inline uint4 with_signs(uint4 codes, uint signs) { return (codes ^ (spread(signs) * 255u)) + spread(signs); }

// Sixteen signs from fourteen bits. Each eight have an even number of minuses.
inline uint even_signs(uint bits) {
    uint low = bits & 127u, high = (bits >> 7) & 127u;
    return low | ((popcount(low) & 1u) << 7) | (high << 8) | ((popcount(high) & 1u) << 15);
}

// Two entries of a grid whose entries are eight codes, or four of one whose entries are four.
inline uint4 eights(const device uint *grid, uint first, uint second) {
    return uint4(grid[2 * first], grid[2 * first + 1], grid[2 * second], grid[2 * second + 1]);
}
inline uint4 fours(const device uint *grid, uint4 at) { return uint4(grid[at.x], grid[at.y], grid[at.z], grid[at.w]); }

inline Run run_of(uint4 codes, float scale, float bias) { // the bytes are signed
    Run run;
    for (int k = 0; k < 4; k++) run.codes[k] = float4(as_type<char4>(uint(codes[k])));
    run.scale = scale;
    run.bias = bias;
    return run;
}

inline Run run_of_levels(uint4 codes, const device uint *levels, float scale) { // the levels are floats
    Run run;
    for (int k = 0; k < 4; k++) run.codes[k] = as_type<float4>(fours(levels, uint4(as_type<uchar4>(uint(codes[k])))));
    run.scale = scale;
    run.bias = 0.0f;
    return run;
}

inline uint nibble(const device uchar *p, uint n) { return (uint(p[n / 2]) >> (n % 2 * 4)) & 15u; }

// Q4_K and Q5_K: a scale and a minimum of six bits, for each 32 weights.
inline Run run_with_minimum(uint4 codes, const device uchar *b, uint i) {
    uint shift = i / 2 % 4 * 8;
    uint first = load32(b + 4) >> shift, second = load32(b + 8) >> shift, third = load32(b + 12) >> shift;
    uint scale = i < 8 ? first & 63u : (third & 15u) | ((first >> 2) & 48u);
    uint minimum = i < 8 ? second & 63u : ((third >> 4) & 15u) | ((second >> 2) & 48u);
    return run_of(codes, load_half(b) * float(scale), -load_half(b + 2) * float(minimum));
}

// ---- The decoders

#define DECODE(type) inline Run decode_##type(const device uchar *b, uint i, const device uint *codebook)

DECODE(Q4_0) { return run_of(nibbles(b + 2, i), load_half(b), -8.0f * load_half(b)); }

DECODE(Q4_1) { return run_of(nibbles(b + 4, i), load_half(b), load_half(b + 2)); }

DECODE(Q5_0) {
    return run_of(nibbles(b + 6, i) | (spread(load16(b + 2 + 2 * i)) << 4u), load_half(b), -16.0f * load_half(b));
}

DECODE(Q5_1) {
    return run_of(nibbles(b + 8, i) | (spread(load16(b + 4 + 2 * i)) << 4u), load_half(b), load_half(b + 2));
}

DECODE(Q8_0) { return run_of(bytes(b + 2 + 16 * i), load_half(b), 0.0f); }

DECODE(Q2_K) {
    uint both = b[i];
    return run_of(two_bits(b + 16, i), load_half(b + 80) * float(both & 15u), -load_half(b + 82) * float(both >> 4));
}

DECODE(Q3_K) {
    uint low = (uint(b[96 + i % 8]) >> (i / 8 * 4)) & 15u, high = (uint(b[104 + i % 4]) >> (i / 4 * 2)) & 3u;
    float scale = load_half(b + 108) * (float(low | (high << 4)) - 32.0f);
    return run_of(two_bits(b + 32, i) | (one_bit(b, i) << 2u), scale, -4.0f * scale);
}

DECODE(Q4_K) { return run_with_minimum(nibbles(b + 16 + i / 4 * 32 + i % 2 * 16, i / 2 % 2), b, i); }

DECODE(Q5_K) {
    return run_with_minimum(nibbles(b + 48 + i / 4 * 32 + i % 2 * 16, i / 2 % 2) | (one_bit(b + 16, i) << 4u), b, i);
}

DECODE(Q6_K) {
    float scale = load_half(b + 208) * float(as_type<char>(uchar(b[192 + i])));
    uint4 low = nibbles(b + i / 8 * 64 + i % 4 * 16, i / 4 % 2);
    return run_of(low | (two_bits(b + 128, i) << 4u), scale, -32.0f * scale);
}

DECODE(MXFP4) { // the levels are doubled, so the scale is 2^(exponent - 128)
    uint exponent = b[0], bits = exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23;
    return run_of_levels(nibbles(b + 1, i), codebook, as_type<float>(bits));
}

DECODE(IQ4_NL) { return run_of_levels(nibbles(b + 2, i), codebook, load_half(b)); }

DECODE(IQ4_XS) {
    uint scale = nibble(b + 4, i / 2) | (((load16(b + 2) >> (i / 2 * 2)) & 3u) << 4);
    return run_of_levels(nibbles(b + 8 + i / 2 * 16, i % 2), codebook, load_half(b) * (float(scale) - 32.0f));
}

DECODE(IQ3_S) {
    uint4 high = (uint4(nibble(b + 66, i)) >> uint4(0, 1, 2, 3)) & 1u;
    uint4 codes = fours(codebook, uint4(as_type<uchar4>(load32(b + 2 + 4 * i))) | (high << 8u));
    float scale = load_half(b) * float(1 + 2 * nibble(b + 106, i / 2));
    return run_of(with_signs(codes, load16(b + 74 + 2 * i)), scale, 0.0f);
}

DECODE(IQ3_XXS) {
    uint rest = load32(b + 66 + i / 2 * 4); // 28 bits of signs, and a scale
    uint4 codes = fours(codebook, uint4(as_type<uchar4>(load32(b + 2 + 4 * i))));
    float scale = load_half(b) * (0.5f + float(rest >> 28)) * 0.5f;
    return run_of(with_signs(codes, even_signs(rest >> (i % 2 * 14))), scale, 0.0f);
}

DECODE(IQ2_S) {
    uint low = load16(b + 2 + 2 * i), high = nibble(b + 66, i);
    uint4 codes = eights(codebook, (low & 255u) | ((high & 3u) << 8), (low >> 8) | ((high >> 2) << 8));
    float scale = load_half(b) * (0.5f + float(nibble(b + 74, i))) * 0.25f;
    return run_of(with_signs(codes, load16(b + 34 + 2 * i)), scale, 0.0f);
}

DECODE(IQ2_XS) {
    uint first = load16(b + 2 + 4 * i), second = load16(b + 4 + 4 * i); // an entry, and seven signs
    uint4 codes = eights(codebook, first & 511u, second & 511u);
    float scale = load_half(b) * (0.5f + float(nibble(b + 66, i))) * 0.25f;
    return run_of(with_signs(codes, even_signs((first >> 9) | ((second >> 9) << 7))), scale, 0.0f);
}

DECODE(IQ2_XXS) {
    uint entries = load16(b + 2 + i / 2 * 8 + i % 2 * 2), rest = load32(b + 6 + i / 2 * 8); // as in IQ3_XXS
    uint4 codes = eights(codebook, entries & 255u, entries >> 8);
    float scale = load_half(b) * (0.5f + float(rest >> 28)) * 0.25f;
    return run_of(with_signs(codes, even_signs(rest >> (i % 2 * 14))), scale, 0.0f);
}

DECODE(IQ1_S) {
    uint low = load16(b + 2 + 2 * i), rest = load16(b + 34 + i / 2 * 2), high = rest >> (i % 2 * 6);
    uint4 codes = eights(codebook, (low & 255u) | ((high & 7u) << 8), (low >> 8) | (((high >> 3) & 7u) << 8));
    float scale = load_half(b) * float(1 + 2 * ((rest >> 12) & 7u));
    return run_of(codes, scale, (rest >> 15) != 0 ? -0.125f * scale : 0.125f * scale);
}

DECODE(IQ1_M) { // the block's own scale is the top four bits of each 16 bits of the others
    uint low = load16(b + 2 * i), high = b[32 + i], first = load32(b + 48), second = load32(b + 52);
    uint whole = ((first >> 12) & 15u) | ((first >> 24) & 0xf0u) | ((second >> 4) & 0xf00u) | ((second >> 28) << 12);
    uint own = ((i < 8 ? first : second) >> (i / 4 % 2 * 16 + i % 4 * 3)) & 7u;
    uint4 codes = eights(codebook, (low & 255u) | ((high & 7u) << 8), (low >> 8) | (((high >> 4) & 7u) << 8));
    Run run = run_of(codes, float(as_type<half>(ushort(whole))) * float(1 + 2 * own), 0.0f);
    for (int k = 0; k < 4; k++) run.codes[k] += (high & (k < 2 ? 8u : 128u)) != 0 ? -0.125f : 0.125f;
    return run;
}

// ---- What the kernels call

inline uint runs_in(int row_bytes) { return uint(row_bytes) / BLOCK_BYTES * BLOCK_RUNS; }

inline Run decode(const device uchar *row, uint run, const device uint *codebook) {
    return DECODER(row + run / BLOCK_RUNS * BLOCK_BYTES, run % BLOCK_RUNS, codebook);
}

// `total` is the sum of the sixteen values, which is all that the bias needs.
inline float times(Run run, const thread float4 *values, float total) {
    float sum = 0.0f;
    for (int k = 0; k < 4; k++) sum += dot(run.codes[k], values[k]);
    return run.scale * sum + run.bias * total;
}

} // namespace gguf
