"""All code that is particular to a platform: kernels, forms of matmul and compiler options."""
