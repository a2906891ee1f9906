// Kernels that each use a small part of the GPU, so that processes could run side by side.
#include <cstdio>

__global__ void spin(float *out) {
    float x = threadIdx.x;
    for (int i = 0; i < 200000; i++) x = x * 0.999f + 1.0f;
    out[blockIdx.x * blockDim.x + threadIdx.x] = x;
}

int main() {
    float *out;
    cudaMalloc(&out, 8 * 128 * sizeof(float));
    for (int i = 0; i < 1500; i++) spin<<<8, 128>>>(out);
    cudaError_t status = cudaDeviceSynchronize();
    if (status) fprintf(stderr, "%s\n", cudaGetErrorString(status));
    return status;
}
