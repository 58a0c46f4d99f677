//! Task drivers that are plugins: HashiCorp's for podman, and one of the tests' own whose tasks need have no process.

mod podman;
mod remote;
