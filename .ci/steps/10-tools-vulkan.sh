# A Vulkan driver for the CPU, and what checks modules and calls.
install_packages libvulkan1 mesa-vulkan-drivers vulkan-validationlayers spirv-tools
