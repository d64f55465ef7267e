"""The kernels for a CPU, compiled by Numba at their first call. No result depends on the number of threads."""
