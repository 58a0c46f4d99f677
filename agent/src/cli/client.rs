//! The command line's side of `api.sock`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use axum::body::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use taskward_model::ids::{AllocId, JobKey, TaskName};
use taskward_supervisor::layout::with_socket_path;
use taskward_supervisor::logs::Stream;

use crate::api::types::{Accepted, Failure, JobReport};

#[derive(Clone)]
pub struct Client {
    data_dir: PathBuf,
}

/// The agent understood, and said no.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.error)]
pub struct Refused(pub Failure);

pub fn encoded(text: &str) -> impl std::fmt::Display {
    utf8_percent_encode(text, NON_ALPHANUMERIC)
}

impl Client {
    pub fn new(data_dir: &Path) -> Self {
        Self { data_dir: data_dir.to_owned() }
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        json(self.request(Method::GET, path, Vec::new()).await?).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: &serde_json::Value) -> Result<T> {
        json(self.request(Method::POST, path, serde_json::to_vec(body)?).await?).await
    }

    pub async fn delete<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        json(self.request(Method::DELETE, path, Vec::new()).await?).await
    }

    pub async fn submit(&self, job: &serde_json::Value) -> Result<Accepted> {
        self.post("/v1/jobs", &serde_json::json!({ "Job": job })).await
    }

    /// Answers as soon as the agent's index is above `seen`, or after a short wait.
    pub async fn report(&self, job: &JobKey, seen: u64) -> Result<JobReport> {
        let path = job_path(job, "").replacen("/v1/", "/v1/taskward/", 1);
        self.get(&format!("{path}&index={seen}&wait=250ms")).await
    }

    pub async fn stop(&self, job: &JobKey) -> Result<Accepted> {
        self.delete(&job_path(job, "")).await
    }

    /// Calls `take` with each piece of output, until it ends or `take` returns `false`.
    pub async fn logs(
        &self,
        alloc: AllocId,
        task: &TaskName,
        stream: Stream,
        follow: bool,
        take: impl FnMut(&[u8]) -> bool,
    ) -> Result<()> {
        let path = format!(
            "/v1/client/fs/logs/{alloc}?task={}&type={stream}&follow={follow}&plain=true",
            encoded(&task.0)
        );
        self.stream(&path, take).await
    }

    /// The same, for any body.
    pub async fn stream(&self, path: &str, mut take: impl FnMut(&[u8]) -> bool) -> Result<()> {
        let mut body = self.request(Method::GET, path, Vec::new()).await?.into_body();
        while let Some(frame) = body.frame().await {
            if frame
                .context("the agent went away in the middle of its answer")?
                .data_ref()
                .is_some_and(|data| !take(data))
            {
                break;
            }
        }
        Ok(())
    }

    async fn request(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Response<Incoming>> {
        self.send(Request::builder().method(method).uri(path), body).await
    }

    /// The request may ask for an upgrade.
    pub async fn send(
        &self,
        request: hyper::http::request::Builder,
        body: Vec<u8>,
    ) -> Result<Response<Incoming>> {
        let stream = self.connect()?;
        stream.set_nonblocking(true)?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(tokio::net::UnixStream::from_std(stream)?))
                .await?;
        tokio::spawn(connection.with_upgrades());
        let request = request
            .header("Host", "localhost")
            .header("Content-Type", "application/json")
            .body(Full::new(Bytes::from(body)))?;
        let response =
            sender.send_request(request).await.context("the agent went away before it answered")?;
        if response.status().is_success() || response.status() == hyper::StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let status = response.status();
        let body = response.into_body().collect().await?.to_bytes();
        Err(match serde_json::from_slice(&body) {
            Ok(failure) => Refused(failure).into(),
            Err(_) => anyhow!("the agent answered {status}: {}", String::from_utf8_lossy(&body)),
        })
    }

    fn connect(&self) -> Result<std::os::unix::net::UnixStream> {
        let socket = self.data_dir.join("api.sock");
        match with_socket_path("connect to", &socket, |path| std::os::unix::net::UnixStream::connect(path)) {
            Err(error) if error.is(Errno::NOENT) || error.is(Errno::CONNREFUSED) => bail!(
                "no agent is running in {}; start one with `systemctl start taskward` or `taskward agent`, or name its --data-dir",
                self.data_dir.display()
            ),
            Err(error) if error.is(Errno::ACCESS) => {
                bail!(
                    "{} is for root and taskward.api_group. Run:\n\n    {}\n",
                    socket.display(),
                    super::as_root()
                )
            }
            other => Ok(other?),
        }
    }
}

pub fn job_path(job: &JobKey, suffix: &str) -> String {
    format!("/v1/job/{}{suffix}?namespace={}", encoded(&job.id.0), encoded(&job.namespace.0))
}

async fn json<T: DeserializeOwned>(response: Response<Incoming>) -> Result<T> {
    let body =
        response.into_body().collect().await.context("the agent went away before it answered")?.to_bytes();
    serde_json::from_slice(&body).context("read the agent's answer")
}
