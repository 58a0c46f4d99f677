//! The command line's side of `api.sock`.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Method, Response, StatusCode, Upgraded, header};
use serde::de::DeserializeOwned;
use taskward_model::ids::JobKey;
use taskward_operations::types::{Accepted, Failure, JobReport};
use taskward_supervisor::layout::SocketPath;

#[derive(Clone)]
pub struct Client {
    data_dir: PathBuf,
}

/// The agent understood the request and refused it.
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

    /// Answers as soon as the agent's index is above `seen`, or after a short wait.
    pub async fn report(&self, job: &JobKey, seen: u64) -> Result<JobReport> {
        let path = job_path(job, "").replacen("/v1/", "/v1/taskward/", 1);
        self.get(&format!("{path}&index={seen}&wait=250ms")).await
    }

    pub async fn stop(&self, job: &JobKey) -> Result<Accepted> {
        self.delete(&job_path(job, "")).await
    }

    /// Calls `take` with each piece of the answer's body, until it ends or `take` returns `false`.
    pub async fn stream(&self, path: &str, mut take: impl FnMut(&[u8]) -> bool) -> Result<()> {
        let mut response = self.request(Method::GET, path, Vec::new()).await?;
        while let Some(data) =
            response.chunk().await.map_err(|_| anyhow!("the agent went away in the middle of its answer"))?
        {
            if !take(&data) {
                break;
            }
        }
        Ok(())
    }

    /// Posts the body, and switches the connection to `protocol`.
    pub async fn upgrade(&self, path: &str, protocol: &str, body: Vec<u8>) -> Result<Upgraded> {
        let headers = [(header::CONNECTION, "upgrade".parse()?), (header::UPGRADE, protocol.parse()?)];
        let response = self.send(Method::POST, path, headers.into_iter().collect(), body).await?;
        response.upgrade().await.context("switch protocols")
    }

    async fn request(&self, method: Method, path: &str, body: Vec<u8>) -> Result<Response> {
        self.send(method, path, Default::default(), body).await
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        headers: header::HeaderMap,
        body: Vec<u8>,
    ) -> Result<Response> {
        // A URL's parser would drop such a part, and so name another route.
        let is_dots = |part: &str| matches!(part, "%2E" | "%2E%2E");
        ensure!(!path.split(['/', '?']).any(is_dots), "\".\" and \"..\" cannot be used as names");
        let socket = SocketPath::new(&self.data_dir.join("api.sock"))
            .map_err(|error| self.explain(io::Error::from(error).into()))?;
        let client = reqwest::Client::builder().unix_socket(socket.path()).tls_certs_only([]).build()?;
        let request = client.request(method, format!("http://localhost{path}")).headers(headers).body(body);
        let response = request.send().await.map_err(|error| self.explain(error.into()))?;
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let body = response.bytes().await?;
        Err(match serde_json::from_slice(&body) {
            Ok(failure) => Refused(failure).into(),
            Err(_) => anyhow!("the agent answered {status}: {}", String::from_utf8_lossy(&body)),
        })
    }

    /// Says why there was no answer.
    fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let (directory, socket) = (self.data_dir.display(), self.data_dir.join("api.sock"));
        match error.chain().find_map(|cause| cause.downcast_ref::<io::Error>()).map(io::Error::kind) {
            Some(ErrorKind::NotFound | ErrorKind::ConnectionRefused) => anyhow!(
                "no agent is running in {directory}; start one with `systemctl start taskward` or `taskward agent`, or name its --data-dir"
            ),
            Some(ErrorKind::PermissionDenied) => {
                anyhow!(
                    "{} is for root and taskward.api_group. Run:\n\n    {}\n",
                    socket.display(),
                    super::as_root()
                )
            }
            _ if error.downcast_ref().is_none_or(reqwest::Error::is_connect) => {
                anyhow!("connect to {}: {}", socket.display(), error.root_cause())
            }
            _ => anyhow!("the agent went away before it answered: {}", error.root_cause()),
        }
    }
}

pub fn job_path(job: &JobKey, suffix: &str) -> String {
    format!("/v1/job/{}{suffix}?namespace={}", encoded(&job.id.0), encoded(&job.namespace.0))
}

async fn json<T: DeserializeOwned>(response: Response) -> Result<T> {
    let body = response.bytes().await.context("the agent went away before it answered")?;
    serde_json::from_slice(&body).context("read the agent's answer")
}
