"""A stand-in for a CUDA GPU: real numbers from the CPU, and an error wherever CUDA would raise one.

A tensor is on it if its storage is marked. Such a tensor reports cuda:0, so the CUDA branches of ssltk, torch, timm and
Accelerate all run. It has no CUDA kernels, concurrency, memory pools, compiler or NCCL, and its autocast is the CPU's.
"""
