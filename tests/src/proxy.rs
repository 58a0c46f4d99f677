//! The network between a node and a real server, which a test can cut or corrupt.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;

use crate::{Cluster, wait_until};

/// Edits a yamux frame on its way to the node, and returns whether it did.
type Edit = Box<dyn FnMut(&mut Vec<u8>) -> bool + Send>;

#[derive(Default)]
struct State {
    /// Connections are numbered from 1, and those up to this one are cut.
    cut_up_to: usize,
    connections: usize,
    is_over: bool,
    edit: Option<Edit>,
}

#[derive(Default)]
struct Shared(Mutex<State>, Condvar);

/// Listens in the network namespace of the thread that starts it.
pub struct Proxy(Arc<Shared>);

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// As with lost packets, a cut gives neither side any sign, and what was sent arrives afterwards.
    fn pass(&self, connection: usize) -> MutexGuard<'_, State> {
        self.1
            .wait_while(self.state(), |state| connection <= state.cut_up_to)
            .unwrap_or_else(PoisonError::into_inner)
    }
}

impl Proxy {
    pub const PORT: u16 = 6647;

    /// Starts one server and the node's agent, which knows no other way to it. Both get `config`.
    pub fn between(cluster: &Cluster, config: &str) -> Self {
        let (listener, shared) =
            (TcpListener::bind(("127.0.0.1", Self::PORT)).expect("listen"), Arc::<Shared>::default());
        let proxy = Self(Arc::clone(&shared));
        thread::spawn(move || {
            for node in listener.incoming().flatten().take_while(|_| !shared.state().is_over) {
                let Ok(server) = TcpStream::connect(("127.0.0.1", Cluster::rpc_port(0))) else { continue };
                let ends = Arc::new([node, server]);
                shared.state().connections += 1;
                let (number, theirs, other) =
                    (shared.state().connections, Arc::clone(&ends), Arc::clone(&shared));

                thread::spawn(move || upstream(&theirs[0], &theirs[1], &other, number));
                let shared = Arc::clone(&shared);
                thread::spawn(move || {
                    let _ = downstream(&ends[0], &ends[1], &shared, number);
                    drop(shared.pass(number));
                    let _ = ends[0].shutdown(Shutdown::Both);
                    // The server is left to finish what it was sent.
                    let _ = io::copy(&mut &ends[1], &mut io::sink());
                });
            }
        });
        cluster.start_servers(1, &format!("advertise {{ rpc = \"127.0.0.1:{}\" }}\n{config}", Self::PORT));
        cluster.configure(&format!("{}{config}", Cluster::client_config(Self::PORT)));
        cluster.start_agent();
        proxy
    }

    pub fn cut(&self) {
        self.0.state().cut_up_to = usize::MAX;
    }

    /// New connections still get through.
    pub fn cut_present(&self) {
        let mut state = self.0.state();
        state.cut_up_to = state.connections;
    }

    pub fn heal(&self) {
        self.0.state().cut_up_to = 0;
        self.0.1.notify_all();
    }

    /// Offers each frame to `edit` until it has taken one. A frame left shorter than it claims to be
    /// is the last of its connection.
    pub fn edit_once(&self, edit: impl FnMut(&mut Vec<u8>) -> bool + Send + 'static) {
        self.0.state().edit = Some(Box::new(edit));
    }

    #[track_caller]
    pub fn await_edit(&self) {
        wait_until("a frame to be edited", || self.0.state().edit.is_none());
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.0.state().is_over = true;
        self.heal();
        // Wakes the listener.
        let _ = TcpStream::connect(("127.0.0.1", Self::PORT));
    }
}

fn upstream(mut node: &TcpStream, mut server: &TcpStream, shared: &Shared, number: usize) -> io::Result<()> {
    server.set_nodelay(true)?;
    // Read even during a cut, since the node takes back what is unread when it gives up.
    let (sender, pieces) = mpsc::sync_channel(1024);
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut buffer = [0; 16 * 1024];
            while let Ok(count @ 1..) = node.read(&mut buffer)
                && sender.send(buffer[..count].to_vec()).is_ok()
            {}
        });
        pieces.into_iter().try_for_each(|piece| {
            drop(shared.pass(number));
            server.write_all(&piece)
        })
    })
}

fn downstream(
    mut node: &TcpStream,
    mut server: &TcpStream,
    shared: &Shared,
    number: usize,
) -> io::Result<()> {
    node.set_nodelay(true)?;
    let length = |frame: &[u8]| match frame {
        [_, 0, _, _, _, _, _, _, a, b, c, d, ..] => 12 + u32::from_be_bytes([*a, *b, *c, *d]) as usize,
        _ => 12,
    };
    loop {
        let mut frame = vec![0; 12];
        server.read_exact(&mut frame)?;
        frame.resize(length(&frame), 0);
        server.read_exact(&mut frame[12..])?;
        shared.pass(number).edit.take_if(|edit| edit(&mut frame));
        node.write_all(&frame)?;
        if frame.len() < length(&frame) {
            return Ok(());
        }
    }
}
