//! HTTP: the whole API on `api.sock`, and metrics, health and the status page on the TCP port too.
//!
//! `routes` has the table. Handlers hold no state of their own: they call an operation, or read the reconciler.

mod admission;
mod allocations;
mod answers;
mod connection;
mod control;
mod error;
mod events;
mod exec;
mod files;
mod job_metrics;
mod job_report;
mod job_views;
mod jobs;
mod listeners;
mod logs;
mod metrics;
mod node;
mod nomad_metrics;
mod nomad_node;
mod page;
mod plan;
mod port_views;
mod query;
mod rollouts;
mod routes;
mod services;
mod submission;
mod task_api;
mod variables;
mod versions;
mod why;

pub use self::listeners::Listeners;
