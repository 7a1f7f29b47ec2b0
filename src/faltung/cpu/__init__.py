"""The CPU back end: generated kernels, and the plans and threads that run them."""
