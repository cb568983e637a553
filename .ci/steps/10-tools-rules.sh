# The solver that proves rules.
install_packages z3
