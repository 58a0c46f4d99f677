//! A real registry that asks for a password, in a node's network namespace.

use std::net::TcpStream;
use std::path::PathBuf;

use serde_json::json;

use crate::{Engine, Missing, Node, Running, names, program, wait_until, write};

/// [`Registry::PASSWORD`], by bcrypt.
const HASH: &str = "$2a$04$a.23RXi4d05BNVz4AwmsrelsZgZT8qNnWo/eodjXYrzg8FXAi3cuG";

pub struct Registry {
    storage: PathBuf,
    _server: Running,
}

impl Registry {
    pub const ADDRESS: &str = "127.0.0.1:5000";
    pub const USER: &str = "puller";
    /// Wherever it stands in a text, the two alphabets of Base64 spell it differently.
    pub const PASSWORD: &str = "pas???word>>>";

    /// The Docker CLI's `config.json` for it.
    pub fn credentials() -> String {
        json!({"auths": {Self::ADDRESS: {"auth": "cHVsbGVyOnBhcz8/P3dvcmQ+Pj4="}}}).to_string()
    }

    pub fn start(node: &Node) -> Result<Self, Missing> {
        let server = std::env::var_os("TASKWARD_REGISTRY")
            .map(PathBuf::from)
            .map_or_else(|| program("docker-registry"), Ok)?;
        let (storage, passwords, config) =
            (node.path("registry"), node.path("htpasswd"), node.path("registry.yml"));
        write(&passwords, &format!("{}:{HASH}\n", Self::USER));
        let settings = json!({
            "version": "0.1", "storage": {"filesystem": {"rootdirectory": storage}}, "http": {"addr": Self::ADDRESS},
            "auth": {"htpasswd": {"realm": "test", "path": passwords}},
        });
        write(&config, &settings.to_string());
        write(node.path("docker/config.json"), &Self::credentials());
        let _server = node.spawn(node.outsider(&server).arg("serve").arg(config));
        wait_until("the registry to listen", || TcpStream::connect(Self::ADDRESS).is_ok());
        Ok(Self { storage, _server })
    }

    /// Makes an image with one layer of its own, which only the registry has afterwards. Returns its name.
    #[track_caller]
    pub fn publish(&self, engine: &Engine<'_>, name: &str) -> String {
        let name = format!("{}/{name}", Self::ADDRESS);
        engine.import_distinct(&name);
        engine.docker(&["push", &name]);
        engine.docker(&["rmi", &name]);
        name
    }

    /// The file of the largest layer that it has.
    pub fn layer(&self) -> PathBuf {
        let within = |directory: PathBuf| names(&directory).into_iter().map(move |name| directory.join(name));
        let blobs = within(self.storage.join("docker/registry/v2/blobs/sha256"))
            .flat_map(within)
            .map(|blob| blob.join("data"));
        blobs.max_by_key(|blob| blob.metadata().map_or(0, |meta| meta.len())).expect("a layer")
    }
}
