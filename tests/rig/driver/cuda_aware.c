/* Preloaded to make an MPI call itself CUDA-aware. Simulated device memory is host memory. */
int MPIX_Query_cuda_support(void) { return 1; }
