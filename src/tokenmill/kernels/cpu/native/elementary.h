// The exponential and the activations, lane by lane, to about float32's precision. NaN stays NaN.
#pragma once

#include "operations.h"
#include "vector.h"

// Highest power first.
INLINE floats polynomial(floats x, const float *coefficients, int count) {
    floats sum = splat(coefficients[0]);
    UNROLLED for (int i = 1; i < count; i++) sum = multiply_add(sum, x, splat(coefficients[i]));
    return sum;
}

// For x below 88. Exactly 1 at 0, and exactly 0 where the result would be subnormal.
INLINE floats exponential(floats x) {
    static const float taylor[] = {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    const float log2_e = 1.44269504f, ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f;
    // x = n ln 2 + rest. Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
    const floats shifted = multiply_add(x, splat(log2_e), splat(0x1.8p23f));
    const floats n = shifted - 0x1.8p23f;
    const floats rest = multiply_add(n, splat(-ln2_low), multiply_add(n, splat(-ln2_high), x));
    const floats two_to_the_n = (floats)(((words)shifted + 127) << 23);
    return where(x < -87.0f, splat(0), polynomial(rest, taylor, 8) * two_to_the_n);
}

// The same for a result that is rounded to bfloat16: it may be off by 1 in 10,000, a twentieth of that rounding.
INLINE floats rough_exponential(floats x) {
#if defined(USE_AVX512)
    static const float fitted[] = {0.07706759f, 0.2276444f, 0.69511692f, 1};  // 2^x, from 0 to 1
    const floats power = x * 1.44269504f, fraction = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(polynomial(fraction, fitted, 4), power);  // which takes the power's floor
#else
    return exponential(x);
#endif
}

INLINE floats absolute(floats x) { return (floats)((words)x & 0x7fffffff); }

INLINE floats sigmoid(floats x) {
    const floats small = exponential(-absolute(x));
    return where(x < 0.0f, small, splat(1)) / (1.0f + small);
}

// Near 0 the quotient would lose the low bits, which a large soft cap magnifies, so Cephes's polynomial takes over.
INLINE floats hyperbolic_tangent(floats x) {
    static const float fitted[] = {-5.70498873e-3f, 2.06390888e-2f, -5.37397156e-2f, 1.33314422e-1f, -3.33332819e-1f};
    const floats small = exponential(-2.0f * absolute(x)), far = (1.0f - small) / (1.0f + small);
    const floats near = multiply_add(polynomial(x * x, fitted, 5) * (x * x), x, x);
    return where(absolute(x) < 0.625f, near, where(x < 0.0f, -far, far));
}

// The standard normal distribution function, by Abramowitz and Stegun's formula 7.1.26 for erf.
INLINE floats normal_cdf(floats x) {
    static const float fitted[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0};
    const floats z = absolute(x) * 0.70710678f;
    const floats tail = 0.5f * polynomial(1.0f / (1.0f + 0.3275911f * z), fitted, 6) * exponential(-z * z);
    return where(x < 0.0f, tail, 1.0f - tail);
}

static const float CLAMP = 7;  // config/model.py's

INLINE floats at_most(float limit, floats x) { return where(x > limit, splat(limit), x); }

INLINE floats activate(Activation activation, floats x) {
    switch (activation) {
        case SILU: return x * sigmoid(x);
        case GELU: return x * normal_cdf(x);
        case GELU_TANH: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));  // 1 + tanh u = 2 sigmoid 2u
        case RELU: return larger(splat(0), x);
        case CLAMPED_SWIGLU: return at_most(CLAMP, x) * sigmoid(1.702f * at_most(CLAMP, x));
        default: return x;
    }
}

// What an activated gate multiplies.
INLINE floats gated_value(Activation activation, floats x) {
    return activation == CLAMPED_SWIGLU ? larger(splat(-CLAMP), at_most(CLAMP, x)) + 1.0f : x;
}
