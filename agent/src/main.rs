//! The `taskward` binary.

fn main() -> std::process::ExitCode {
    taskward::main(taskward::drivers)
}
