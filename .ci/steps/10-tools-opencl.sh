# An OpenCL driver for the CPU, and a simulator that finds stray accesses and races.
install_packages ocl-icd-libopencl1 pocl-opencl-icd oclgrind
