//! Reads Nomad job files.
