// What AVX2 and AVX-512 share.
#pragma once

// The 16 bits at eight places, `stride` bytes apart. Each load starts so that its own fall where they belong.
INLINE __m128i gather_eight(const uint8_t *from, size_t stride) {
    if (IS_KNOWN(stride == 18)) { // then 32 bytes have two of them, one in each half
#define TWO(i) _mm256_loadu_si256((const __m256i *)from + (i))
        __m256i all = _mm256_blend_epi32(_mm256_blend_epi32(TWO(0), TWO(1), 0x22),
                                         _mm256_blend_epi32(TWO(2), TWO(3), 0x88), 0xcc);
        return _mm_blend_epi16(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1), 0xaa);
    }
#define PIECE(i) _mm_loadu_si128((const __m128i *)(from + (stride - 2) * (i)))
#define PAIR(i) _mm_blend_epi16(PIECE(i), PIECE(i + 1), 0xaa)
    return _mm_blend_epi32(_mm_blend_epi32(PAIR(0), PAIR(2), 2), _mm_blend_epi32(PAIR(4), PAIR(6), 8), 12);
}
