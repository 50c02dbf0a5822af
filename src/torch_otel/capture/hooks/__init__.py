"""What instrumentors call to report a loop, a collective, a CUDA graph or other work."""
