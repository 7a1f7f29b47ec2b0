"""Kernel generators. Each emits one function that computes a region of its output."""
