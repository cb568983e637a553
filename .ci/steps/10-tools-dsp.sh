# The compiler, the linker and the emulator for Hexagon.
install_packages clang-19 lld-19 qemu-user
