namespace router {

// Whole numbers in the order that MLX sorts floats: the two zeros are equal, and NaN is last.
inline uint key_of(float value) {
    uint bits = as_type<uint>(value), size = bits & 0x7fffffffu;
    if (size > 0x7f800000u) return 0xffffffffu;
    return bits == size ? 0x80000000u + size : 0x80000000u - size;
}

} // namespace router
