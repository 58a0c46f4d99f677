//! Calls on a workload that has been told to `answer`.

use std::io::Read;
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use rustix::net::RecvFlags;

use crate::{scaled_timeout, wait_for};

const TIMEOUT: Duration = Duration::from_millis(500);

/// The word that answers at a TCP address, or `None` if nothing does.
pub fn call(address: &str) -> Option<String> {
    let mut stream = TcpStream::connect_timeout(
        &address.parse::<SocketAddr>().expect("an address"),
        scaled_timeout(TIMEOUT),
    )
    .ok()?;
    stream.set_read_timeout(Some(scaled_timeout(TIMEOUT))).expect("set a timeout");
    let mut word = String::new();
    stream.read_to_string(&mut word).ok().filter(|&length| length > 0).map(|_| word)
}

#[track_caller]
pub fn await_answer(address: &str) -> String {
    wait_for(&format!("an answer at {address}"), || call(address))
}

/// The same for UDP, from a socket that the test may keep.
#[track_caller]
pub fn await_datagram(from: &UdpSocket, address: &str) -> String {
    // An earlier call that asked twice may have left an answer.
    while rustix::net::recv(from, &mut [0; 64], RecvFlags::DONTWAIT).is_ok() {}
    from.set_read_timeout(Some(scaled_timeout(TIMEOUT))).expect("set a timeout");
    wait_for(&format!("a datagram from {address}"), || {
        let mut word = [0; 64];
        let (length, _) = from.send_to(b"?", address).and_then(|_| from.recv_from(&mut word)).ok()?;
        Some(String::from_utf8_lossy(&word[..length]).into_owned())
    })
}
