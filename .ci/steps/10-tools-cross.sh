# To build and run the C for NEON.
install_packages gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
