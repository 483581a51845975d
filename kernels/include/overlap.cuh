// Lets a launch start while the one before it, of the same call, still runs. See `early` in convprof.kernel.launcher.
#pragma once

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Until it has ended and its writes can be seen. Returns at once in an ordinary launch.
__device__ inline void wait_for_last_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
