//! The node's certificates, which are read again when their files change and on SIGHUP.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use taskward_config::Config;
use taskward_nomad::{Acceptor, Tls, TlsFiles};
use taskward_runtime::blocking::aside;
use taskward_runtime::records::Stamps;
use tokio::signal::unix::Signal;
use tokio::sync::watch;
use tokio::time::timeout;

const POLL: Duration = Duration::from_secs(5);

/// A `tls` block, with what was read from its files.
#[derive(Default)]
struct Loaded {
    settings: Option<taskward_config::Tls>,
    rpc: Option<Tls>,
    http: Option<Acceptor>,
}

pub struct Certificates {
    settings: Option<taskward_config::Tls>,
    region: String,
    config_paths: Vec<PathBuf>,
    /// The files as they were when they were last tried.
    stamps: Stamps,
    pub rpc: watch::Sender<Option<Tls>>,
    pub http: watch::Sender<Option<Acceptor>>,
}

fn stamps(settings: Option<&taskward_config::Tls>) -> Stamps {
    Stamps::of(
        &settings
            .into_iter()
            .flat_map(|tls| [&tls.ca_file, &tls.cert_file, &tls.key_file])
            .cloned()
            .collect::<Vec<_>>(),
    )
}

fn load(settings: Option<taskward_config::Tls>, region: &str) -> Result<Loaded> {
    let Some(tls) = &settings else { return Ok(Loaded::default()) };
    let files = TlsFiles {
        authority: tls.ca_file.clone(),
        certificate: tls.cert_file.clone(),
        key: tls.key_file.clone(),
        verify_server_name: tls.verify_server_hostname,
        only_tls13: tls.only_tls13,
    };
    let http = tls.http.then(|| Acceptor::load(&files, tls.verify_https_client)).transpose()?;
    Ok(Loaded { http, rpc: tls.rpc.then(|| Tls::load(files, region)).transpose()?, settings })
}

impl Certificates {
    /// This blocks.
    pub fn load(config: &Config, config_paths: &[PathBuf]) -> Result<Self> {
        let stamps = stamps(config.tls.as_ref());
        let Loaded { settings, rpc, http } = load(config.tls.clone(), &config.region)?;
        Ok(Self {
            settings,
            region: config.region.clone(),
            config_paths: config_paths.into(),
            stamps,
            rpc: watch::Sender::new(rpc),
            http: watch::Sender::new(http),
        })
    }

    /// `apply` is given each configuration that SIGHUP has read, and may block.
    pub async fn keep_current(
        mut self,
        mut hangups: Signal,
        apply: impl Fn(&Config) + Clone + Send + 'static,
    ) {
        loop {
            let is_asked =
                timeout(if self.settings.is_some() { POLL } else { Duration::MAX }, hangups.recv())
                    .await
                    .is_ok();
            match if is_asked {
                self.read_configuration(apply.clone()).await
            } else {
                self.read_files().await
            } {
                Ok(None | Some(Loaded { settings: None, .. })) => {}
                Ok(Some(Loaded { settings, rpc, http })) => {
                    tracing::info!("reloaded the TLS settings and certificates");
                    self.settings = settings;
                    self.http.send_replace(http);
                    // Only SIGHUP starts the session anew, since that ends its users' streams.
                    self.rpc.send_if_modified(|current| {
                        *current = rpc;
                        is_asked
                    });
                }
                Err(error) => tracing::error!("keeping the earlier settings: {error:#}"),
            }
        }
    }

    async fn read_files(&mut self) -> Result<Option<Loaded>> {
        let (settings, region) = (self.settings.clone(), self.region.clone());
        let found = aside({
            let settings = settings.clone();
            move || stamps(settings.as_ref())
        })
        .await?;
        if std::mem::replace(&mut self.stamps, found.clone()) == found {
            return Ok(None);
        }
        aside(move || load(settings, &region)).await?.map(Some)
    }

    async fn read_configuration(&self, apply: impl Fn(&Config) + Send + 'static) -> Result<Option<Loaded>> {
        let (paths, before, region) = (self.config_paths.clone(), self.settings.clone(), self.region.clone());
        let read = move || {
            let config = taskward_config::load(&paths)?.config;
            apply(&config);
            let after = config.tls;
            let [rpc, http] = [|tls: &taskward_config::Tls| tls.rpc, |tls: &taskward_config::Tls| tls.http]
                .map(|is_on| [&before, &after].map(|tls| tls.as_ref().is_some_and(is_on)));
            ensure!(rpc != [true, false], "turning TLS off takes a restart");
            // These two decide who may use the API.
            let verifies = [&before, &after]
                .map(|tls| tls.as_ref().is_some_and(|tls| tls.http && tls.verify_https_client));
            ensure!(
                http[0] == http[1] && verifies[0] == verifies[1],
                "a change of `tls.http` or `verify_https_client` takes a restart"
            );
            load(after, &region).map(Some)
        };
        aside(read).await?
    }
}
