// Run a kernel on device 0, and print the GPU's bus id and the kernel's answer.
#include <cstdio>

__global__ void answer(int *out) { *out = 6 * 7; }

int main() {
    char bus[32];
    int *out, count;
    if (cudaGetDeviceCount(&count) || cudaMallocManaged(&out, sizeof *out)) return 1;
    answer<<<1, 1>>>(out);
    if (cudaDeviceSynchronize() || cudaDeviceGetPCIBusId(bus, sizeof bus, 0)) return 1;
    printf("%d %s %d\n", count, bus, *out);
}
