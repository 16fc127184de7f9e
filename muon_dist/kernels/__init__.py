"""Triton kernels, each beside a torch twin. Importing this package does not import Triton."""
