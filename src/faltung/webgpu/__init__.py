"""The WebGPU back end: the CPU's workloads, programs and fused units, emitted as WGSL."""
