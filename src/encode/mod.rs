//! Calls to queue commands, and commands to a command buffer.
