//! Listens on each task's `secrets/api.sock`, and passes the connections on to whoever serves the API.
//!
//! A socket that is never used costs one descriptor, and no wake-up.

use std::collections::HashMap;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use taskward_model::environment::API_SOCKET;
use taskward_model::ids::{AllocId, JobKey, TaskName};
use taskward_model::lifecycle::{Alloc, Stage};
use taskward_runtime::allocdir;
use taskward_runtime::backoff::Backoff;
use taskward_runtime::blocking::{AbortOnDrop, LISTENING, register};
use taskward_runtime::budget::{Budget, Permit};
use taskward_sys::confined::Dir;
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::{SetOnce, mpsc};

static CONNECTIONS: LazyLock<Budget> = LazyLock::new(|| Budget::of_descriptors(1, 1024));

/// A connection, and its share of the node's.
pub type Accepted = (UnixStream, Permit);

pub struct ApiSockets {
    allocs: PathBuf,
    listening: Mutex<HashMap<AllocId, Vec<Listening>>>,
    sender: mpsc::Sender<Accepted>,
    accepted: tokio::sync::Mutex<mpsc::Receiver<Accepted>>,
}

struct Listening {
    task: TaskName,
    is_tried: Arc<SetOnce<()>>,
    _task: AbortOnDrop,
}

impl ApiSockets {
    pub fn new(allocs: PathBuf) -> Self {
        let (sender, accepted) = mpsc::channel(1);
        Self { allocs, listening: Mutex::default(), sender, accepted: accepted.into() }
    }

    /// The next connection to any task's socket.
    pub async fn accept(&self) -> Option<Accepted> {
        self.accepted.lock().await.recv().await
    }

    /// A socket lasts from its task's first run until the task is dead.
    pub(crate) fn update(&self, alloc: &Alloc) {
        let (id, tasks) = (alloc.state.id, &alloc.state.tasks);
        let mut own = self.listening().remove(&id).unwrap_or_default();
        own.retain(|it| tasks.get(&it.task).is_some_and(|task| !task.is_dead()));
        let is_due = |task: &taskward_model::lifecycle::TaskState| {
            alloc.state.stage == Stage::Active && task.has_open_run()
        };
        for (name, _) in tasks.iter().filter(|(_, task)| is_due(task)) {
            if let Err(at) = own.binary_search_by(|it| it.task.cmp(name)) {
                own.reserve_exact(1);
                own.insert(at, self.listen(alloc, name));
            }
        }
        if !own.is_empty() {
            self.listening().insert(id, own);
        }
    }

    /// Returns once the task has its socket, or that has failed. As in Nomad, the task then starts without one.
    pub(crate) async fn ready(&self, alloc: AllocId, task: &TaskName) {
        let find = |own: &Vec<Listening>| Some(Arc::clone(&own.iter().find(|it| it.task == *task)?.is_tried));
        let is_tried = self.listening().get(&alloc).and_then(find);
        if let Some(is_tried) = is_tried {
            is_tried.wait().await;
        }
    }

    fn listen(&self, alloc: &Alloc, task: &TaskName) -> Listening {
        let (allocs, own, id) = (self.allocs.clone(), allocdir::task(alloc.state.id, task), alloc.state.id);
        let bind = move || Dir::trusted(&allocs)?.dir(own)?.dir_or_mount("secrets")?.listen(API_SOCKET);
        let (is_tried, job, sender) = (Arc::new(SetOnce::new()), alloc.family(), self.sender.clone());
        let tried = Arc::clone(&is_tried);
        let work = async move {
            // The futures that are awaited only briefly are boxed, so that an idle socket holds little memory.
            let bound = Box::pin(LISTENING.run(bind)).await;
            let _ = tried.set(());
            drop(tried);
            let Err(error) = async { serve(bound??, &job, &sender).await }.await;
            tracing::warn!(alloc = id.short(), "a task has no API socket: {error:#}");
        };
        Listening { task: task.clone(), is_tried, _task: AbortOnDrop::spawn(work) }
    }

    fn listening(&self) -> MutexGuard<'_, HashMap<AllocId, Vec<Listening>>> {
        self.listening.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn serve(
    listener: UnixListener,
    job: &JobKey,
    sender: &mpsc::Sender<Accepted>,
) -> Result<std::convert::Infallible> {
    listener.set_nonblocking(true)?;
    let listener = register(listener.into(), Interest::READABLE)?;
    loop {
        // A connection stays in the kernel's queue until its job has room for it.
        let mut ready = listener.readable().await?;
        Box::pin(async {
            let permit = CONNECTIONS.take(job).await;
            let flags = rustix::net::SocketFlags::CLOEXEC | rustix::net::SocketFlags::NONBLOCK;
            let accepted = ready.try_io(|listener| Ok(rustix::net::accept_with(listener.get_ref(), flags)?));
            match accepted.map(|socket| UnixStream::from_std(socket?.into())) {
                Ok(Ok(stream)) => _ = sender.send((stream, permit)).await,
                Ok(Err(_)) => Backoff::default().pause().await,
                Err(_would_block) => {}
            }
        })
        .await;
    }
}
