//! The rule language, the matcher and the drivers.
