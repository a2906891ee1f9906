// Run a kernel on device 0, and print the GPU's bus id and the kernel's answer.
#include <cstdio>

__global__ void answer(int *out) { *out = 6 * 7; }

int main() {
    char bus[32];
    int *out, count, result;
    if (cudaGetDeviceCount(&count) || cudaMalloc(&out, sizeof *out)) return 1;
    answer<<<1, 1>>>(out);
    if (cudaMemcpy(&result, out, sizeof result, cudaMemcpyDeviceToHost)) return 1;
    if (cudaDeviceGetPCIBusId(bus, sizeof bus, 0)) return 1;
    printf("%d %s %d\n", count, bus, result);
}
