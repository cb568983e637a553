# The nearest thing to Metal's compiler.
install_packages clang-19
