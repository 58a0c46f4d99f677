//! The `taskward` binary.

fn main() -> std::process::ExitCode {
    taskward::main(taskward::built_in_drivers)
}
