//! Watches binds, and refuses those that would take another owner's port.
//!
//! One set of hooks is attached to the runs' tree and one to the host's cgroup. The second usually
//! contains the first, so each passes over the other's processes.

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::{bpf_get_netns_cookie, bpf_set_retval};
use aya_ebpf::macros::{cgroup_sock, cgroup_sock_addr};
use aya_ebpf::programs::{SockAddrContext, SockContext};

use crate::abi::{
    Address, BIND_ATTEMPTED, BIND_REFUSED, BIND_SUCCEEDED, BindEvent, DUAL_STACK, FROM_RUN, LEASES_PER_PORT,
    PROBE_MARK, PortKey, PortLeases, TCP, UDP,
};
use crate::failed_binds;
use crate::kernel::{Run, Task, address_of, current_may_have_causes, field, read, setting};
use crate::maps::LEASES;
use crate::report::{Source, report};

const ALLOW: i32 = 1;
const REFUSE: i32 = 0;
const EADDRINUSE: i32 = 98;
/// The third word of a mapped IPv4 address.
const MAPPED: u32 = 0xffff_u32.to_be();

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Runs,
    Host,
}

#[derive(Clone, Copy, PartialEq)]
enum Family {
    V4,
    V6,
}

macro_rules! hooks {
    ($side:expr, $family:expr, $before:ident: $bind:ident, $after:ident: $post_bind:ident) => {
        #[cgroup_sock_addr($bind)]
        pub fn $before(context: SockAddrContext) -> i32 {
            before_bind(&context, $side, $family).unwrap_or(ALLOW)
        }

        #[cgroup_sock($post_bind)]
        pub fn $after(context: SockContext) -> i32 {
            after_bind(&context, $side, $family);
            ALLOW
        }
    };
}

hooks!(Side::Runs, Family::V4, run_bind4: bind4, run_bound4: post_bind4);
hooks!(Side::Runs, Family::V6, run_bind6: bind6, run_bound6: post_bind6);
hooks!(Side::Host, Family::V4, host_bind4: bind4, host_bound4: post_bind4);
hooks!(Side::Host, Family::V6, host_bind6: bind6, host_bound6: post_bind6);

#[inline(always)]
fn before_bind(context: &SockAddrContext, side: Side, family: Family) -> Option<i32> {
    let request = context.sock_addr;
    // SAFETY: the kernel passes a valid context. The verifier wants whole fields read one at a
    // time, and only those of the hook's own family.
    let (port, address, socket) = unsafe {
        let word = |index: usize| (&raw const (*request).user_ip6[index]).read_volatile();
        let address = match family {
            Family::V4 => [0, 0, MAPPED, (&raw const (*request).user_ip4).read_volatile()],
            Family::V6 => [word(0), word(1), word(2), word(3)],
        };
        let port = u16::from_be((&raw const (*request).user_port).read_volatile() as u16);
        (port, address, (&raw const (*request).__bindgen_anon_1.sk).read_volatile())
    };

    let mut event = BindEvent { netns: netns(context), port, address, ..BindEvent::default() };
    let leases = leases_on(&event);
    if port == 0 || (side == Side::Host && leases.is_none() && !current_may_have_causes()) {
        return None;
    }
    let (socket, run) = (address_of(socket)?, handled_run(side)?);
    if let Some(run) = run {
        describe_socket(&mut event, socket, family)?;
        failed_binds::attempted(run, &event, socket);
    }
    let leases = leases?;
    describe_socket(&mut event, socket, family)?;
    let source = describe_source(&mut event, socket, run, true)?;

    let refuse = (event.flags & FROM_RUN != 0 || setting!(enforce_host) != 0) && trespasses(&event, leases);
    event.outcome = if refuse { BIND_REFUSED } else { BIND_ATTEMPTED };
    report(&mut event, source);
    if !refuse {
        return Some(ALLOW);
    }
    // SAFETY: the helper takes a plain number. Without it the error would be EPERM.
    unsafe { bpf_set_retval(-EADDRINUSE) };
    Some(REFUSE)
}

#[inline(always)]
fn after_bind(context: &SockContext, side: Side, family: Family) -> Option<()> {
    // This hook's context is the kernel's `struct sock` itself.
    let socket = address_of(context.sock)?;
    let port: u16 = field!(socket, sock_port)?;
    let mut event = BindEvent { netns: netns(context), port, ..BindEvent::default() };
    let leased = leases_on(&event).is_some();
    // Port zero is `IP_BIND_ADDRESS_NO_PORT`, which takes none.
    if port == 0 || (side == Side::Host && !leased && !current_may_have_causes()) {
        return None;
    }
    let run = handled_run(side)?;
    if run.is_none() && !leased {
        return None;
    }
    event.address = match family {
        Family::V4 => [0, 0, MAPPED, field!(socket, sock_address4)?],
        Family::V6 => field!(socket, sock_address6)?,
    };
    event.outcome = BIND_SUCCEEDED;
    describe_socket(&mut event, socket, family)?;
    if let Some(run) = run {
        failed_binds::succeeded(run, &event);
    }
    if side == Side::Runs || leased {
        let source = describe_source(&mut event, socket, run, leased)?;
        report(&mut event, source);
    }
    Some(())
}

#[inline(always)]
fn netns(context: &impl EbpfContext) -> u64 {
    // SAFETY: the helper takes the program's own context.
    unsafe { bpf_get_netns_cookie(context.as_ptr()) }
}

#[inline(always)]
fn leases_on(event: &BindEvent) -> Option<&'static PortLeases> {
    // SAFETY: user space replaces a value whole, and the old one stays valid while a program runs.
    unsafe { LEASES.get(PortKey { netns: event.netns, port: event.port.into() }) }
}

/// The current process's run, if it has one. Returns `None` if the process is not this hook's concern.
#[inline(always)]
fn handled_run(side: Side) -> Option<Option<Run>> {
    let run = Task::current().run();
    let is_hosts = run.is_none_or(|run| run.slot().outside != 0);
    (is_hosts == (side == Side::Host)).then_some(run)
}

/// Fills in the kind of socket, or returns `None` if it takes no TCP or UDP port.
#[inline(always)]
fn describe_socket(event: &mut BindEvent, socket: u64, family: Family) -> Option<()> {
    event.protocol = match field!(socket, sock_protocol)? {
        // Multipath TCP, which Go's listeners use by default, takes TCP ports.
        TCP | 262 => TCP,
        UDP => UDP,
        _ => return None,
    };
    if family == Family::V6 {
        let bit = setting!(offsets.sock_v6only_bit);
        let bits: u8 = read(socket + u64::from(bit / 8))?;
        if bits >> (bit % 8) & 1 == 0 {
            event.flags |= DUAL_STACK;
        }
    }

    Some(())
}

/// Fills in who binds the socket, or returns `None` for a trial bind of the agent's.
#[inline(always)]
fn describe_source(event: &mut BindEvent, socket: u64, run: Option<Run>, leased: bool) -> Option<Source> {
    let Some(run) = run else {
        return (field!(socket, sock_mark) != Some(PROBE_MARK)).then_some(Source::Host(event.port));
    };
    let slot = run.slot();
    (event.owner, event.member) = (slot.owner, slot.member);
    event.flags |= FROM_RUN;
    Some(if leased { Source::RunOnLeasedPort(run.cgroup) } else { Source::Run(run.cgroup) })
}

#[inline(always)]
fn trespasses(event: &BindEvent, port: &PortLeases) -> bool {
    for index in 0..LEASES_PER_PORT {
        if index as u64 >= port.count {
            break;
        }
        let lease = &port.leases[index];
        let own = (lease.owner[0] ^ event.owner[0]) | (lease.owner[1] ^ event.owner[1]) == 0;
        if !own && covers(event, &lease.address) {
            return true;
        }
    }
    false
}

/// Whether the bind would receive traffic sent to the leased address.
#[inline(always)]
fn covers(event: &BindEvent, leased: &Address) -> bool {
    let leased_v4 = leased[0] | leased[1] | (leased[2] ^ MAPPED) == 0;
    match event.address {
        [0, 0, 0, 0] => !leased_v4 || event.flags & DUAL_STACK != 0,
        [0, 0, MAPPED, 0] => leased_v4,
        [a, b, c, d] => (a ^ leased[0]) | (b ^ leased[1]) | (c ^ leased[2]) | (d ^ leased[3]) == 0,
    }
}
