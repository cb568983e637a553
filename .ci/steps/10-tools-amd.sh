# The compiler for AMD's GPUs, and AMD's runtimes with their headers.
install_packages clang-19 lld-19 llvm-19 libhsa-runtime-dev libamdhip64-dev linux-libc-dev
# Only Linux's source has the headers for PM4 and SDMA.
((FULL == 0)) || install_packages linux-source-6.1 xz-utils
