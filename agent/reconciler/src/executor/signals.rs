//! Signals and requests to stop, which reach a task through its driver if that has a way of its own.

use std::time::Duration;

use futures_util::future::OptionFuture;
use taskward_model::job::Signal;
use taskward_runtime::blocking::aside;
use taskward_runtime::driver::Delivery;
use taskward_supervisor::protocol::RunId;
use taskward_supervisor::signal_main;
use tokio::sync::Mutex;

use super::Executor;

/// The name, in a task's hook state, of the last run that the agent has asked to stop.
const ASKED: &str = "asked-to-stop";

impl Executor {
    pub(super) fn signal(&mut self, run: &RunId, signal: Signal) {
        let context = self.context(run);
        let delivery =
            context.and_then(|context| self.drivers.of(&context.task).ok()?.signal(&context, signal));
        self.deliver(run, signal.0.into(), delivery);
    }

    /// Returns whether the task is asked to stop from here, so that the supervisor must send it no signal.
    pub(super) fn stop_indirectly(&mut self, run: &RunId, signal: i32, timeout: Duration) -> bool {
        let Some(context) = self.context(run) else { return false };
        let state = context.hook_state();
        let of_driver = self.drivers.of(&context.task).ok().and_then(|driver| driver.stop(&context, timeout));
        let delay = self.hooks.csi.delay_stop(&context, timeout);
        // A stop is requested again after a restart of ours, and a task must hear it only once.
        if (of_driver.is_some() || context.task.csi_plugin.is_some()) && state.get::<u32>(ASKED) == run.number
        {
            return true;
        }
        if of_driver.is_none() && delay.is_none() {
            return false;
        }
        let number = run.number;
        let delivery = async move {
            OptionFuture::from(delay).await;
            // At worst the task is asked twice.
            let _ = state.put(ASKED, &number);
            OptionFuture::from(of_driver).await.unwrap_or(false)
        };
        self.deliver(run, signal, Some(Box::pin(delivery)));
        true
    }

    /// Signals the run's main process, unless the delivery succeeds.
    fn deliver(&mut self, run: &RunId, signal: i32, delivery: Option<Delivery>) {
        // The lock is fair, which keeps signals in order.
        static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());
        let cgroup = self.cgroup(run);
        self.spawn_unawaited(async move {
            if let Some(delivery) = delivery
                && delivery.await
            {
                return Ok(Ok(()));
            }
            let _lock = ONE_AT_A_TIME.lock().await;
            aside(move || signal_main(&cgroup, signal)).await
        });
    }
}
