//! Finds out why a task's bind failed, by making the kernel's own checks in their order. All of it blocks.

use std::fs::File;
use std::io::ErrorKind;
use std::net::SocketAddr;

use taskward_causes::FailedBind;
use taskward_model::lifecycle::BindFailure;
use taskward_model::ports::{Endpoint, Protocol, Socket};
use taskward_runtime::context::TaskContext;
use taskward_runtime::netns;

use super::{Scanner, Scope, holders};

/// Also returns the socket that has the port, if that is in the host's network namespace.
pub fn explain(context: &TaskContext, bind: &FailedBind) -> (BindFailure, Option<Socket>) {
    let try_here =
        || holders::own_netns().is_ok_and(|netns| netns == bind.netns).then(|| examine(context, bind));
    let in_group = || {
        let namespace = File::open(netns::namespace(&context.host.layout, context.alloc.state.id)).ok()?;
        netns::enter(&namespace, try_here)?.map(|(failure, _)| (failure, None))
    };
    try_here().or_else(in_group).unwrap_or_else(|| (in_lost_namespace(bind), None))
}

fn examine(context: &TaskContext, bind: &FailedBind) -> (BindFailure, Option<Socket>) {
    let any_port = holders::trial_bind(SocketAddr::new(bind.address.ip(), 0)).map(drop);
    if any_port.is_err_and(|error| error.kind() == ErrorKind::AddrNotAvailable) {
        return (BindFailure::NoSuchAddress, None);
    } else if bind.lacks_privilege {
        return (BindFailure::NoPrivilege, None);
    }
    let port = bind.address.port();
    let scope = Scope { ports: [(port, Vec::new())].into(), suspect: [port].into(), ..Scope::default() };
    let Ok(sockets) = Scanner::new(context.host.tree.clone()).scan(&scope) else {
        return (BindFailure::Unknown, None);
    };
    let protocol = if bind.is_udp { Protocol::Udp } else { Protocol::Tcp };
    let wanted = Endpoint { address: bind.address, dual_stack: bind.dual_stack };
    let rivals =
        sockets.into_iter().filter(|socket| socket.protocol == protocol && socket.endpoint.overlaps(&wanted));
    match rivals.min_by_key(|socket| socket.state) {
        Some(socket) => (BindFailure::Held(socket.holder.clone()), Some(socket)),
        None => (BindFailure::Released, None),
    }
}

/// A container's own namespace has ended with it, so nothing can be tried there.
fn in_lost_namespace(bind: &FailedBind) -> BindFailure {
    match bind.address.ip() {
        _ if bind.lacks_privilege => BindFailure::NoPrivilege,
        ip if ip.is_unspecified() || ip.is_loopback() => BindFailure::Unknown,
        _ => BindFailure::InOwnNetwork,
    }
}
