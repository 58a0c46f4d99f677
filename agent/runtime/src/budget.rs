//! Shares a limited resource among jobs, so that no job can take all of it.
//!
//! A job may take another permit only while it holds fewer than are free. So one job alone gets half, busy jobs end up
//! with equal shares, and one such share stays free for a job that has none. Work that gets no permit waits.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use taskward_model::ids::{JobId, JobKey, Namespace};
use tokio::sync::watch;
use tokio::time::Instant;

/// Shorter waits are not worth an event.
const NOTICEABLE: Duration = Duration::from_secs(5);

/// How far a job may get ahead of its rate. Timers are too coarse to space single permits.
const BURST: Duration = Duration::from_millis(20);

pub struct Budget {
    free: watch::Sender<usize>,
    accounts: Mutex<HashMap<JobKey, Weak<Account>>>,
    /// Keeps in order the jobs that hold no permit, so that a returned one wakes only the first of them.
    newcomers: tokio::sync::Mutex<()>,
    /// The least time, on average, between two permits for one job.
    spacing: Duration,
}

#[derive(Default)]
struct Account {
    held: AtomicUsize,
    /// Keeps the job's waiters in order. Only the first of them is woken when a permit is returned.
    /// It holds the time from which the job may have its next permit.
    queue: tokio::sync::Mutex<Option<Instant>>,
}

pub struct Permit {
    free: watch::Sender<usize>,
    account: Arc<Account>,
}

impl Budget {
    pub fn new(permits: usize) -> Self {
        Self {
            free: watch::Sender::new(permits),
            accounts: Mutex::default(),
            newcomers: Default::default(),
            spacing: Duration::ZERO,
        }
    }

    /// Also limits each job's rate, for work that is over so quickly that it would keep the main thread busy.
    pub fn with_rate(self, per_second: u32) -> Self {
        Self { spacing: Duration::from_secs(1) / per_second, ..self }
    }

    /// A budget for work that holds this many descriptors. It takes at most an eighth of the limit on open files.
    pub fn of_descriptors(for_each: u64, most: usize) -> Self {
        let limit = taskward_sys::limits::inherited_open_files().maximum.unwrap_or(u64::MAX);
        Self::new(usize::try_from(limit / 8 / for_each).unwrap_or(most).clamp(2, most))
    }

    /// Cancel-safe.
    pub async fn take(&self, job: &JobKey) -> Permit {
        let account = self.account(job);
        let (mut first, mut returns) = (account.queue.lock().await, self.free.subscribe());
        if !self.spacing.is_zero() {
            let now = Instant::now();
            let due = first.map_or(now, |due| due.max(now));
            if due > now + BURST {
                tokio::time::sleep_until(due).await;
            }
            *first = Some(due + self.spacing);
        }
        let is_newcomer = account.held.load(Ordering::Relaxed) == 0;
        let turn = if is_newcomer { Some(self.newcomers.lock().await) } else { None };
        while !self.try_take(&account) {
            let _ = returns.changed().await;
        }
        drop((first, turn));
        Permit { free: self.free.clone(), account }
    }

    /// Like `take`, and runs `report` if the wait is long.
    pub async fn take_or_report(&self, job: &JobKey, report: impl Future<Output = ()>) -> Permit {
        let mut permit = pin!(self.take(job));
        match tokio::time::timeout(NOTICEABLE, &mut permit).await {
            Ok(permit) => permit,
            Err(_) => tokio::join!(permit, report).0,
        }
    }

    fn try_take(&self, account: &Account) -> bool {
        let mut is_allowed = false;
        // Nobody is woken, since no waiter gains from fewer free permits.
        self.free.send_if_modified(|free| {
            is_allowed = account.held.load(Ordering::Relaxed) < *free;
            *free -= usize::from(is_allowed);
            account.held.fetch_add(is_allowed.into(), Ordering::Relaxed);
            false
        });
        is_allowed
    }

    fn account(&self, job: &JobKey) -> Arc<Account> {
        let mut accounts = self.accounts.lock().unwrap_or_else(PoisonError::into_inner);
        accounts.get(job).and_then(Weak::upgrade).unwrap_or_else(|| {
            let account = Arc::default();
            accounts.retain(|_, account| account.strong_count() > 0);
            accounts.insert(job.clone(), Arc::downgrade(&account));
            account
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.free.send_modify(|free| {
            *free += 1;
            self.account.held.fetch_sub(1, Ordering::Relaxed);
        });
    }
}

/// Stands for work that is the node's own, or is for all jobs.
pub fn no_job() -> JobKey {
    JobKey { namespace: Namespace(String::new()), id: JobId(String::new()) }
}

/// Whether the error says that this machine is short of something, and so nothing about a task.
pub fn is_shortage(error: &(dyn std::error::Error + 'static)) -> bool {
    use rustix::io::Errno;
    const ERRORS: [Errno; 6] =
        [Errno::MFILE, Errno::NFILE, Errno::NOMEM, Errno::NOBUFS, Errno::AGAIN, Errno::ADDRNOTAVAIL];
    let mut causes = std::iter::successors(Some(error), |error| error.source());
    causes.any(|cause| match cause.downcast_ref::<taskward_sys::Error>() {
        Some(error) => ERRORS.into_iter().any(|errno| error.is(errno)),
        None => {
            cause.downcast_ref().and_then(Errno::from_io_error).is_some_and(|errno| ERRORS.contains(&errno))
        }
    })
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Poll, Waker};

    use super::*;

    fn take_all(budget: &Budget, job: &str) -> Vec<Permit> {
        let job = JobKey { namespace: Namespace("default".into()), id: JobId(job.into()) };
        let take = || match pin!(budget.take(&job)).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(permit) => Some(permit),
            Poll::Pending => None,
        };
        std::iter::from_fn(take).collect()
    }

    #[test]
    fn each_job_leaves_as_many_as_it_takes() {
        let budget = Budget::new(16);
        let [first, second, third] = ["a", "b", "c"].map(|job| take_all(&budget, job));
        assert_eq!([first.len(), second.len(), third.len()], [8, 4, 2]);
        drop(first);
        assert_eq!(take_all(&budget, "a").len(), 5);
        drop((second, third));
        assert_eq!(take_all(&budget, "d").len(), 8);
    }
}
