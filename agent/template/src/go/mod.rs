//! Values as text, byte for byte as Go's libraries write them.

pub mod fmt;
pub mod json;
pub mod printf;
pub mod spew;
pub mod toml;
pub mod yaml;
