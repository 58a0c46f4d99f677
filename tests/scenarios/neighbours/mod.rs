//! No job can hurt the node or another job. Each test has a bystander, which must not notice.

mod crashes;
mod disk;
mod large_jobs;
mod shortages;

use taskward_tests::Task;

fn sleeper() -> Task {
    Task::command("sleep", &["1000"])
}
