// What the generated kernels call, beside Metal's own functions.

// As in MLX, a NaN on either side wins.
inline float larger(float a, float b) { return a > b || a != a ? a : b; }
inline float smaller(float a, float b) { return a < b || a != a ? a : b; }

inline float logistic(float x) { return 1 / (1 + precise::exp(-x)); }

// Past 10 the result is 1 in a float, and Metal's own has given NaN for large arguments.
inline float hyperbolic_tangent(float x) { return precise::tanh(larger(smaller(x, 10.0f), -10.0f)); }

// The quotient makes up for what rounding 1 + x lost.
inline float log_of_1_plus(float x) {
    float sum = 1 + x;
    if (sum == 1 || sum == INFINITY) return x;
    return precise::log(sum) * (x / (sum - 1));
}

// Near zero the difference loses its digits, and the series has them.
inline float exp_minus_1(float x) {
    float series = x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5))));
    return abs(x) < 0.1f ? series : precise::exp(x) - 1;
}

// Formula 7.1.26 of Abramowitz and Stegun, whose error is under 1.5e-7.
inline float error_function(float x) {
    float t = 1 / (1 + 0.3275911f * abs(x));
    float series = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    float size = 1 - t * series * precise::exp(-x * x);
    return x < 0 ? -size : size;
}

// Integers in the floats' order, so that even NaN has a place. Both zeros are the same.
inline int sorting_key(float x) {
    int bits = x == 0 ? 0 : as_type<int>(x);
    return bits ^ (bits >> 31 & 0x7fffffff);
}

// A negative index counts from the end. One out of range is the model's fault, and must not leave the buffer.
inline uint index_below(uint size, float index) {
    if (index < 0) index += float(size);
    return index >= 0 && index < float(size) ? uint(index) : 0;
}
