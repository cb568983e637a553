//! Link and replay.
