//! The steps that use sockets. A request reads `tcp|udp ADDRESS:PORT [reuseaddr] [reuseport] [v6only]`.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};

use socket2::{Domain, Socket, Type};

use crate::{parse, split};

/// The open sockets, oldest first.
#[derive(Default)]
pub struct Sockets(Vec<Socket>);

impl Sockets {
    pub fn step(&mut self, verb: &str, rest: &str) -> io::Result<()> {
        match verb {
            "bind" => self.0.push(bind(rest)?),
            "listen" => self.0.last().expect("a bound socket").listen(16)?,
            "serve" => self.0.push(serve(rest)?),
            "serve-leases" => {
                for (_, address) in std::env::vars().filter(|(name, _)| name.starts_with("NOMAD_ADDR_")) {
                    self.0.push(serve(&format!("tcp {address}"))?);
                }
            }
            // Answers every connection or datagram with a word, in the background.
            "answer" => {
                let (word, request) = split(rest);
                let (socket, word) = (serve(request)?, word.to_owned());
                std::thread::spawn(move || answer(socket, &word));
            }
            // These two take a port without a call to bind.
            "connect" => self.0.push(TcpStream::connect(parse::<SocketAddr>(rest))?.into()),
            "listen-unbound" => {
                self.0.push(Socket::new(Domain::IPV4, Type::STREAM, None)?);
                self.step("listen", "")?;
            }
            "accept" => self.0.push(self.0.first().expect("a listener").accept()?.0),
            // Newest first, so an accepted connection is the side left in TIME_WAIT.
            "close" => self.0.drain(..).rev().for_each(drop),
            "flood" => {
                let (count, request) = split(rest);
                (0..parse(count)).for_each(|_: u32| drop(bind(request)));
            }
            _ => panic!("unknown step {verb:?}"),
        }
        Ok(())
    }
}

pub fn bind(request: &str) -> io::Result<Socket> {
    let words: Vec<&str> = request.split(' ').collect();
    let [protocol, address, options @ ..] = &words[..] else { panic!("{request:?} names no address") };
    let address: SocketAddr = parse(address);
    let kind = if *protocol == "udp" { Type::DGRAM } else { Type::STREAM };
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    socket.set_reuse_address(options.contains(&"reuseaddr"))?;
    socket.set_reuse_port(options.contains(&"reuseport"))?;
    if address.is_ipv6() {
        socket.set_only_v6(options.contains(&"v6only"))?;
    }
    socket.bind(&address.into())?;
    Ok(socket)
}

fn serve(request: &str) -> io::Result<Socket> {
    let socket = bind(request)?;
    if request.starts_with("tcp") {
        socket.listen(16)?;
    }
    Ok(socket)
}

fn answer(socket: Socket, word: &str) -> io::Result<()> {
    if socket.r#type()? == Type::STREAM {
        return TcpListener::from(socket)
            .incoming()
            .try_for_each(|stream| stream?.write_all(word.as_bytes()));
    }
    let socket = UdpSocket::from(socket);
    loop {
        socket.send_to(word.as_bytes(), socket.recv_from(&mut [0])?.1)?;
    }
}

/// Each call tries a random port from `LOW HIGH`. The latest hundred are kept.
pub fn grabber(range: &str) -> impl FnMut() -> bool + use<> {
    let (low, high) = split(range);
    let range = parse::<u16>(low)..=parse(high);
    let mut held = VecDeque::new();
    move || {
        let Ok(socket) = serve(&format!("tcp 0.0.0.0:{}", fastrand::u16(range.clone()))) else {
            return false;
        };
        held.push_front(socket);
        held.truncate(100);
        true
    }
}
