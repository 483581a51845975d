// An `early` launch (see convprof.kernel.launcher) starts once every block of the one before it has ended or has let
// it start. The last launch of a call never lets it, so a call costs the same whichever kernel comes before it.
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
