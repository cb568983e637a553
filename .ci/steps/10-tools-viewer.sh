# The browser that the page of `uopc viz` is tested in.
install_packages chromium
