// Tells whether a release of racecheck can follow named barriers. It must report `real_race`, and
// no other kernel.
//
//   nvcc -arch=sm_90 -lineinfo -o barriers barriers.cu
//   compute-sanitizer --tool racecheck ./barriers

constexpr int TEAM = 128, STEPS = 8;
// Which hazards are reported depends on how the warps happen to run.
constexpr int CTAS = 256;

__device__ void sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ void arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// As in hisa_plan_and_score and mla_gradients: a write and a read with __syncthreads between them,
// after a barrier for only some of the warps.
__global__ void team_then_all(int* out) {
  __shared__ int within[TEAM], shared[TEAM];
  int thread = threadIdx.x, sum = 0;
  for (int step = 0; step < STEPS; ++step) {
    if (thread < TEAM) {
      within[thread] = step;
      sync(1, TEAM);
      sum += within[TEAM - 1 - thread];
      shared[thread] = sum;
    }
    __syncthreads();
    sum += shared[thread * 7 % TEAM];
    __syncthreads();
  }
  out[blockIdx.x * blockDim.x + thread] = sum;
}

// As in mla_attend: a producer and a consumer hand a stage back and forth by arrive and sync, and
// the producer also has a barrier of its own.
__global__ void hand_over(int* out) {
  __shared__ int stage[TEAM];
  int thread = threadIdx.x, sum = 0;
  for (int step = 0; step < STEPS; ++step) {
    if (thread < TEAM) {
      if (step > 0) sync(2, 2 * TEAM);
      sync(3, TEAM);
      stage[thread] = step;
      arrive(1, 2 * TEAM);
    } else {
      sync(1, 2 * TEAM);
      sum += stage[thread * 7 % TEAM];
      if (step < STEPS - 1) arrive(2, 2 * TEAM);
    }
  }
  out[blockIdx.x * blockDim.x + thread] = sum;
}

// Each team meets by itself, and then reads what the other wrote.
__global__ void real_race(int* out) {
  __shared__ int shared[2 * TEAM];
  int thread = threadIdx.x;
  shared[thread] = thread;
  sync(1 + thread / TEAM, TEAM);
  out[blockIdx.x * blockDim.x + thread] = shared[thread ^ TEAM];
}

int main() {
  int* out;
  cudaMalloc(&out, CTAS * 2 * TEAM * sizeof(int));
  team_then_all<<<CTAS, 2 * TEAM>>>(out);
  hand_over<<<CTAS, 2 * TEAM>>>(out);
  real_race<<<CTAS, 2 * TEAM>>>(out);
  return cudaDeviceSynchronize();
}
