//! Remembers a run's last failed bind, on any port. No hook fires for a failure, so it is an attempt that no
//! success follows.

use crate::abi::{BOUND_ANOTHER, BindEvent, BindRecord, DUAL_STACK, LACKS_PRIVILEGE};
use crate::kernel::{Run, Task, field, now};

const CAP_NET_BIND_SERVICE: u32 = 1 << 10;

#[inline(always)]
pub fn attempted(run: Run, event: &BindEvent, socket: u64) -> Option<()> {
    let causes = run.causes()?;
    let (net, cred): (u64, u64) = (field!(socket, sock_net)?, field!(Task::current().0, task_cred)?);
    let (first_open, capabilities): (u32, u32) =
        (field!(net, net_first_open_port)?, field!(cred, cred_capabilities)?);
    let lacks_privilege = u32::from(event.port) < first_open && capabilities & CAP_NET_BIND_SERVICE == 0;
    if causes.attempt.time != 0 {
        causes.failed = causes.attempt;
    }
    causes.attempt = BindRecord {
        time: now(),
        netns: event.netns,
        address: event.address,
        port: event.port,
        protocol: event.protocol,
        flags: u32::from(event.flags & DUAL_STACK) | if lacks_privilege { LACKS_PRIVILEGE } else { 0 },
    };
    Some(())
}

#[inline(always)]
pub fn succeeded(run: Run, event: &BindEvent) -> Option<()> {
    let causes = run.causes()?;
    // A client binds port zero, which is no second choice for a port that a server wanted.
    if causes.attempt.time != 0 && is_same(&causes.attempt, event) {
        causes.attempt.time = 0;
        causes.failed.flags |= BOUND_ANOTHER;
    }
    if is_same(&causes.failed, event) {
        causes.failed.time = 0;
    }
    Some(())
}

#[inline(always)]
fn is_same(record: &BindRecord, event: &BindEvent) -> bool {
    let ([a, b, c, d], [e, f, g, h]) = (record.address, event.address);
    (a ^ e)
        | (b ^ f)
        | (c ^ g)
        | (d ^ h)
        | u32::from((record.port ^ event.port) | (record.protocol ^ event.protocol))
        == 0
}
