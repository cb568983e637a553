//! The snapshot kit.
