//! The code that drivers, hooks and the reconciler share.
//!
//! | Module | Concern |
//! |---|---|
//! | `driver`, `capabilities`, `error` | the interface of a driver |
//! | `host` | the machine's facts |
//! | `context`, `report` | one run of one task, and how work on it reports back |
//! | `allocdir`, `task_path`, `staging`, `netns`, `hook_state`, `full_disk` | a task's files |
//! | `account`, `resources` | a task's user, limits and volumes |
//! | `exec` | a command in a running task |
//! | `log_reader`, `kept_output`, `holder` | a task's output |
//! | `socket_diag`, `listeners` | open sockets, and where a task listens |
//! | `blocking`, `helper` | work that must not run on the async runtime |
//! | `budget`, `crashes` | what keeps one job from using up the node, or from stopping the agent |
//! | `clock`, `metrics` | the time, and what `/metrics` shows |
//! | `naming`, `paths`, `records`, `digest`, `backoff` | helpers for names, paths, small files, digests and retries |

pub mod account;
pub mod allocdir;
pub mod backoff;
pub mod blocking;
pub mod budget;
pub mod capabilities;
pub mod clock;
pub mod context;
pub mod crashes;
pub mod digest;
pub mod driver;
pub mod error;
pub mod exec;
pub mod full_disk;
pub mod helper;
pub mod holder;
pub mod hook_state;
pub mod host;
pub mod kept_output;
pub mod listeners;
pub mod log_reader;
pub mod metrics;
pub mod monitor;
pub mod naming;
pub mod netns;
pub mod paths;
pub mod records;
pub mod report;
pub mod resources;
pub mod socket_diag;
pub mod staging;
pub mod task_path;
