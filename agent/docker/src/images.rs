//! Pulls images, and removes those that we pulled once nothing has used them for a while.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE, Engine as _};
use bollard::auth::DockerCredentials;
use bollard::errors::Error as CallError;
use bollard::models::CreateImageInfo;
use bollard::query_parameters::{CreateImageOptions, ImportImageOptions, RemoveImageOptions};
use futures_util::{StreamExt, TryStreamExt};
use taskward_model::ids::AllocId;
use taskward_model::job::docker::{Image, Settings};
use taskward_model::lifecycle::{Awaited, Wait};
use taskward_model::time::Span;
use taskward_runtime::blocking::aside;
use taskward_runtime::records::{read_record, write_record};
use taskward_runtime::task_path::TaskPath;
use taskward_supervisor::layout::Layout;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::io::ReaderStream;

use crate::engine::{Engine, absent_is_none};
use crate::{DockerTask, Error, auth, report_while};

/// The delay before a pull's first progress report. It doubles each time, so as not to flood the task's events.
const FIRST_REPORT: Duration = Duration::from_secs(1);

pub struct Images {
    path: PathBuf,
    state: Mutex<State>,
    /// Held from reading the state to writing it, so that the last write has the last state.
    saving: tokio::sync::Mutex<()>,
    pub released: Notify,
}

#[derive(Default)]
struct State {
    /// The name of each image that we pulled, by id. This is the only field that is stored.
    ours: BTreeMap<String, String>,
    users: HashMap<String, HashSet<AllocId>>,
    /// When each image, by id, was first seen to be unused.
    idle_since: HashMap<String, Instant>,
    removing: Option<String>,
}

impl Images {
    /// Without the record no image is known as ours, and so none is removed.
    pub fn load(layout: &Layout) -> Self {
        let path = layout.pulled_images();
        let ours = read_record(&path).unwrap_or_default();
        Self {
            path,
            state: Mutex::new(State { ours, ..State::default() }),
            saving: Default::default(),
            released: Notify::new(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Protects the named image from removal until the allocation ends. Returns its id if it is present.
    pub async fn hold(&self, engine: &Engine, alloc: AllocId, name: &str) -> Result<Option<String>, Error> {
        self.state().users.entry(name.into()).or_default().insert(alloc);
        while self.state().removing.as_deref() == Some(name) {
            sleep(Duration::from_millis(50)).await;
        }
        Ok(inspect(engine, name).await?.and_then(|image| image.id))
    }

    pub fn release(&self, alloc: AllocId) {
        self.state().users.retain(|_, users| !(users.remove(&alloc) && users.is_empty()));
        self.released.notify_one();
    }

    /// Records that we pulled the named image, unless the image that had the name `before` was not ours.
    pub async fn adopt(&self, engine: &Engine, name: &str, before: Option<String>) -> Result<(), Error> {
        let id = inspect(engine, name).await?.and_then(|image| image.id);
        let was_ours = before.is_none_or(|before| self.state().ours.contains_key(&before));
        if id.filter(|_| was_ours).is_some_and(|id| self.state().ours.insert(id, name.into()).is_none()) {
            self.save().await;
        }
        Ok(())
    }

    async fn save(&self) {
        let _turn = self.saving.lock().await;
        let (path, text) = (self.path.clone(), serde_json::to_string(&self.state().ours).unwrap_or_default());
        if let Ok(Err(error)) = spawn_blocking(move || write_record(&path, &text)).await {
            tracing::warn!("{error}; after a restart, images that were pulled may never be removed");
        }
    }

    /// Removes the images that are due for removal, and returns when the next one will be due.
    pub async fn collect(&self, engine: &Engine, delay: Duration) -> Option<Instant> {
        let ours = self.state().ours.clone();
        for (id, name) in ours {
            if !self.begin_removal(&id, &name, delay) {
                continue;
            }
            let removed = remove(engine, &id, &name).await;
            self.state().removing = None;
            match removed {
                Ok(()) => {
                    self.state().ours.remove(&id);
                    self.state().idle_since.remove(&id);
                    self.save().await;
                }
                // A container still uses the image, possibly one that an earlier agent started.
                Err(_) => _ = self.state().idle_since.insert(id, Instant::now() + Duration::from_secs(1)),
            }
        }
        self.state().idle_since.values().min().map(|since| *since + delay)
    }

    fn begin_removal(&self, id: &str, name: &str, delay: Duration) -> bool {
        let mut state = self.state();
        if state.users.contains_key(name) {
            state.idle_since.remove(id);
        } else if *state.idle_since.entry(id.into()).or_insert_with(Instant::now) + delay <= Instant::now() {
            state.removing = Some(name.into());
        }
        state.removing.is_some()
    }
}

async fn inspect(engine: &Engine, name: &str) -> Result<Option<bollard::models::ImageInspect>, Error> {
    absent_is_none(engine.call("inspect the image", async |docker| docker.inspect_image(name).await).await)
}

/// Removes only our own tag, and never forces. The Engine deletes the image once it has no other tag.
async fn remove(engine: &Engine, id: &str, name: &str) -> Result<(), Error> {
    let Some(image) = inspect(engine, id).await? else { return Ok(()) };
    let target = match inspect(engine, name).await?.and_then(|named| named.id) {
        Some(named) if named == id => name,
        _ if image.repo_tags.unwrap_or_default().is_empty() => id,
        _ => return Ok(()),
    };
    let remove =
        async |docker: bollard::Docker| docker.remove_image(target, None::<RemoveImageOptions>, None).await;
    absent_is_none(engine.call("remove the image", remove).await).map(drop)
}

/// As in Nomad, `latest` is pulled at every start, and any other name only if it is missing.
pub async fn ensure(context: &DockerTask, settings: &Settings) -> Result<(), Error> {
    let (docker, image) = (&context.docker, &settings.image);
    let name = image.to_string();
    loop {
        let before = report_while(
            context,
            "look for the image",
            docker.images.hold(&docker.engine, context.alloc.state.id, &name),
        )
        .await?;
        if before.is_some() && !settings.force_pull && !image.is_latest() {
            return Ok(());
        }
        if let Some(file) = &settings.load {
            load(context, settings, file).await?;
            return docker.images.adopt(&docker.engine, &name, before).await;
        }
        let mut progress = Progress {
            context,
            image,
            time_limit: settings.image_pull_timeout.unwrap_or(context.host.config.docker.image_pull_timeout),
            layers: HashMap::new(),
        };
        progress.report().await;
        let credentials = credentials(context, settings).await?;
        let pull = async |client: bollard::Docker| progress.pull(client, credentials).await;
        match docker.engine.try_once("", pull).await {
            Some(Ok(())) => return docker.images.adopt(&docker.engine, &name, before).await,
            Some(Err(Error::Refused { status: 404, message, .. })) => {
                return Err(Error::Fatal(format!("pull the image {image}: {message}")));
            }
            Some(Err(Error::Refused { message, .. })) => return Err(Error::Pull(image.clone(), message)),
            Some(Err(other)) => return Err(other),
            None => {}
        }
    }
}

async fn load(context: &DockerTask, settings: &Settings, file: &str) -> Result<(), Error> {
    let (engine, image, task) = (&context.docker.engine, &settings.image, context.context.clone());
    let (path, failed) =
        (format!("local/{file}"), |cause| format!("load the image {image} from {file:?}: {cause}"));
    let time_limit = settings.image_pull_timeout.unwrap_or(context.host.config.docker.image_pull_timeout);
    context
        .report_wait(Some(Wait {
            subject: Awaited::Image,
            text: format!("Loading image {image}"),
            time_limit,
        }))
        .await;

    let opened = aside(move || TaskPath::new(&task, &path)?.open()).await.flatten();
    let archive = ReaderStream::new(tokio::fs::File::from_std(
        opened.map_err(|error| Error::Fatal(failed(format!("{error:#}"))))?,
    ));
    let send = async |client: bollard::Docker| {
        client
            .import_image_stream(ImportImageOptions::default(), archive, None)
            .try_for_each(async |_| Ok(()))
            .await
    };
    engine
        .try_once(&failed("the Engine says".into()), send)
        .await
        .ok_or_else(|| Error::Retryable(failed("the Engine did not answer".into())))??;
    inspect(engine, &image.to_string())
        .await?
        .map(drop)
        .ok_or_else(|| Error::Fatal(failed("the file holds no such image".into())))
}

async fn credentials(context: &DockerTask, settings: &Settings) -> Result<Option<DockerCredentials>, Error> {
    let (host, wanted) = (Arc::clone(&context.host), settings.clone());
    match aside(move || auth::find(&host.config.docker, &wanted)).await.flatten() {
        Err(error) if settings.auth_soft_fail => {
            tracing::warn!("pulling {} without credentials: {error:#}", settings.image);
            Ok(None)
        }
        other => other.map_err(|error| Error::Credentials(settings.image.clone(), error)),
    }
}

struct Progress<'a> {
    context: &'a DockerTask,
    image: &'a Image,
    /// The lifecycle keeps this deadline, and drops the pull when it has passed.
    time_limit: Duration,
    /// For each layer, the bytes so far and whether it is complete.
    layers: HashMap<String, (i64, bool)>,
}

impl Progress<'_> {
    async fn pull(
        &mut self,
        client: bollard::Docker,
        credentials: Option<DockerCredentials>,
    ) -> Result<(), CallError> {
        let options = CreateImageOptions {
            from_image: Some(self.image.repository.clone()),
            tag: Some(self.image.version.clone()),
            ..Default::default()
        };
        // The Engine wants the URL-safe alphabet, and the library would send the standard one.
        let header =
            credentials.and_then(|it| BASE64_URL_SAFE.encode(serde_json::to_vec(&it).ok()?).parse().ok());
        let client = self.context.docker.engine.amending(client, move |mut request| {
            header
                .clone()
                .into_iter()
                .for_each(|value| _ = request.headers_mut().insert("X-Registry-Auth", value));
            request
        });
        let (mut news, silence) = (
            client.create_image(Some(options), None, None).boxed(),
            self.context.host.config.docker.pull_activity_timeout,
        );
        let (mut interval, mut reported, mut heard) = (FIRST_REPORT, Instant::now(), Instant::now());
        loop {
            match timeout(FIRST_REPORT, news.next()).await {
                Ok(None) => return Ok(()),
                Ok(Some(item)) => {
                    self.note(item?);
                    heard = Instant::now();
                }
                Err(_) if heard.elapsed() > silence => {
                    return Err(CallError::DockerStreamError {
                        error: format!("nothing has arrived for {}", Span(silence)),
                    });
                }
                Err(_) => {}
            }
            if reported.elapsed() >= interval && !self.layers.is_empty() {
                (interval, reported) = (interval * 2, Instant::now());
                self.report().await;
            }
        }
    }

    fn note(&mut self, news: CreateImageInfo) {
        let (Some(id), Some(status)) = (news.id, news.status) else { return };
        let bytes = news.progress_detail.and_then(|detail| detail.current).unwrap_or(0);
        match &*status {
            "Pulling fs layer" | "Waiting" | "Downloading" => self.layers.entry(id).or_default().0 = bytes,
            "Pull complete" | "Already exists" => self.layers.entry(id).or_default().1 = true,
            _ => {}
        }
    }

    async fn report(&self) {
        let mut text = format!("Downloading image {}", self.image);
        if !self.layers.is_empty() {
            let (bytes, done) = self
                .layers
                .values()
                .fold((0, 0), |(bytes, done), layer| (bytes + layer.0, done + usize::from(layer.1)));
            text += &format!(
                ": {done} of {} layers, {:.1} MiB so far",
                self.layers.len(),
                bytes as f64 / f64::from(1 << 20)
            );
        }
        self.context
            .report_wait(Some(Wait { subject: Awaited::Image, text, time_limit: self.time_limit }))
            .await;
    }
}
