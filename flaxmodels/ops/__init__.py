"""Each platform's kernels, forms of matmul and compiler options."""
