// What ACTIVATION may name.

__device__ inline float identity(float x) { return x; }
__device__ inline float relu(float x) { return x < 0 ? 0 : x; }
__device__ inline float silu(float x) { return __fdividef(x, 1 + __expf(-x)); }
__device__ inline float gelu(float x) { return 0.5f * x * (1 + erff(x * 0.70710678f)); }
__device__ inline float gelu_tanh(float x) { return __fdividef(x, 1 + __expf(-1.59576912f * (x + 0.044715f * x * x * x))); }

__device__ inline float clamped_swiglu(float x) { return x = x > 7 ? 7 : x, __fdividef(x, 1 + __expf(-1.702f * x)); }

// What a gate with this activation multiplies.
template <float (*GATE)(float)>
__device__ inline float gated_value(float x) { return x; }
template <>
__device__ inline float gated_value<clamped_swiglu>(float x) { return (x > 7 ? 7 : x < -7 ? -7 : x) + 1; }
