import os

# Solvers are timed on one thread, and BLAS reads these once, as it loads.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

from examples.preconditioners.study import main

main()
