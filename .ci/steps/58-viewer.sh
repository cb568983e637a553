# The page of `uopc viz`, in Chromium.
pytest -q -p no:cacheprovider tests/viewer
