# The newest and the oldest LLVM that device llvm is checked with, and the tool that reads object files back.
install_packages libllvm19 libllvm15 llvm-19
