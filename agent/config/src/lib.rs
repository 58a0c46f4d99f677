//! Reads the agent configuration.
