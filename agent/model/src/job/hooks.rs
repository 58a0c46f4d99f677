//! The parts of a task that hooks provide, and that can change while it runs: templates, tokens and identities.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::cursor::Cursor;
use super::support::{check_rest, only_default, refuse};
use super::{Signal, Task};

/// The identity with which a task logs in to Consul. The servers add it to a task with a `consul` block.
pub const CONSUL_IDENTITY: &str = "consul_default";

/// Identifies one of a task's hooks. The numbers are positions in the task's lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum HookId {
    Identity(usize),
    VaultToken,
    ConsulToken,
    Secret(usize),
    Template(usize),
}

#[derive(Clone, Debug, PartialEq)]
pub enum OnChange {
    Nothing,
    Restart,
    Signal(Signal),
    Script(Script),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Script {
    /// The command line, starting with `argv[0]`.
    pub command: Vec<String>,
    pub timeout: Duration,
    pub fail_on_error: bool,
    /// It also runs once when the task first starts.
    pub runs_at_first_start: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Template {
    pub source: Source,
    pub destination: String,
    pub on_change: OnChange,
    pub splay: Duration,
    pub once: bool,
    pub mode: u32,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub delimiters: (String, String),
    pub is_env: bool,
    pub error_on_missing_key: bool,
    /// The minimum and maximum of `wait`: how long the inputs must be quiet before a new rendering, and the limit on
    /// that. The node's configuration fills in what the job leaves out.
    pub wait: (Option<Duration>, Option<Duration>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Text(String),
    File(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Vault {
    pub role: Option<String>,
    pub policies: Vec<String>,
    pub namespace: Option<String>,
    pub in_env: bool,
    pub in_file: bool,
    pub renews: bool,
    pub on_change: OnChange,
}

/// Values that `${secret.<name>.<key>}` refers to. They are read once, before the task first starts.
#[derive(Clone, Debug, PartialEq)]
pub struct Secret {
    pub name: String,
    pub path: String,
    pub provider: SecretProvider,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SecretProvider {
    Nomad { namespace: Option<String> },
    Vault { is_versioned: bool },
}

/// A workload identity. Only those that the task is given access to are listed.
#[derive(Clone, Debug, PartialEq)]
pub struct Identity {
    /// `None` is the default identity.
    pub name: Option<String>,
    pub in_env: bool,
    /// Relative to the task's directory.
    pub file: Option<String>,
    pub on_change: OnChange,
}

impl Task {
    pub fn hooks(&self) -> impl Iterator<Item = HookId> + use<> {
        let identities = (0..self.identities.len()).map(HookId::Identity);
        let token = self.vault.as_ref().map(|_| HookId::VaultToken);
        let consul = self.has_consul_identity.then_some(HookId::ConsulToken);
        identities
            .chain(token)
            .chain(consul)
            .chain((0..self.secrets.len()).map(HookId::Secret))
            .chain((0..self.templates.len()).map(HookId::Template))
    }

    /// The change mode for a hook's output, and its splay.
    pub fn on_change(&self, hook_id: HookId) -> Option<(&OnChange, Duration)> {
        match hook_id {
            HookId::Identity(index) => Some((&self.identities.get(index)?.on_change, Duration::ZERO)),
            HookId::VaultToken => Some((&self.vault.as_ref()?.on_change, Duration::ZERO)),
            HookId::ConsulToken | HookId::Secret(_) => Some((&OnChange::Nothing, Duration::ZERO)),
            HookId::Template(index) => {
                self.templates.get(index).map(|template| (&template.on_change, template.splay))
            }
        }
    }

    pub fn describe(&self, hook_id: HookId) -> String {
        match hook_id {
            HookId::Template(index) if let Some(template) = self.templates.get(index) => {
                format!("the template {:?}", template.destination)
            }
            HookId::Template(_) => "a template".into(),
            HookId::Secret(index) => {
                format!("the secret {:?}", self.secrets.get(index).map_or("", |secret| &secret.name))
            }
            HookId::VaultToken => "the Vault token".into(),
            HookId::ConsulToken => "the Consul token".into(),
            HookId::Identity(_) => "the identity token".into(),
        }
    }
}

fn on_change(block: &Cursor<'_>, default: &str) -> OnChange {
    let (mode, script) = (block.at("ChangeMode"), block.at("ChangeScript"));
    let read = match mode.text().as_deref().unwrap_or(default) {
        "noop" => Some(OnChange::Nothing),
        "restart" => Some(OnChange::Restart),
        "signal" => Signal::named(&block.at("ChangeSignal").text().unwrap_or("SIGHUP".into()).to_uppercase())
            .map(OnChange::Signal)
            .or_else(|| mode.invalid("this needs a `change_signal` like \"SIGHUP\"")),
        "script" => script
            .at("Command")
            .text()
            .or_else(|| mode.invalid("this needs a `change_script` with a command"))
            .map(|command| {
                OnChange::Script(Script {
                    command: [vec![command], script.at("Args").texts()].concat(),
                    timeout: script
                        .at("Timeout")
                        .duration("timeout")
                        .filter(|time| !time.is_zero())
                        .unwrap_or(Duration::from_secs(5)),
                    fail_on_error: script.at("FailOnError").is_set(),
                    runs_at_first_start: script.at("RunOnFirstRender").is_set(),
                })
            }),
        other => mode.invalid(format!(
            "{other:?} is not a `change_mode`; use \"noop\", \"restart\", \"signal\" or \"script\""
        )),
    };
    read.unwrap_or(OnChange::Nothing)
}

pub(super) fn templates(list: &Cursor<'_>) -> Vec<Template> {
    let templates: Vec<_> = list.items().iter().map(template).collect();
    for (index, (block, template)) in list.items().iter().zip(&templates).enumerate() {
        if templates[..index].iter().any(|earlier| earlier.destination == template.destination) {
            block.invalid::<()>(format!("another template has the destination {:?}", template.destination));
        }
    }
    templates
}

fn template(block: &Cursor<'_>) -> Template {
    #[rustfmt::skip]
    check_rest(block, &[
        "SourcePath", "DestPath", "EmbeddedTmpl", "ChangeMode", "ChangeSignal", "ChangeScript", "Once", "Splay",
        "Perms", "Uid", "Gid", "LeftDelim", "RightDelim", "Envvars", "Wait", "ErrMissingKey",
        // Nomad no longer reads this field.
        "VaultGrace",
    ]);
    let source = (block.at("EmbeddedTmpl").text().map(Source::Text))
        .or_else(|| block.at("SourcePath").text().map(Source::File))
        .or_else(|| block.invalid("a template needs `data` or a `source`"));
    let mode = block.at("Perms").text().and_then(|text| match u32::from_str_radix(&text, 8) {
        Ok(mode @ ..=0o777) => Some(mode),
        Ok(_) => {
            refuse(&block.at("Perms"), "`perms` with a set-id or sticky bit");
            None
        }
        Err(_) => block.at("Perms").invalid(format!("`perms` must be octal, like \"644\", not {text:?}")),
    });
    // An id of -1 leaves the owner unchanged.
    let id = |key, name| u32::try_from(block.at(key).number(name, -1..=i64::from(i32::MAX))?).ok();
    let delimiter = |key, default: &str| block.at(key).text().unwrap_or_else(|| default.into());
    let (least, most) =
        (block.at("Wait").at("Min").duration("min"), block.at("Wait").at("Max").duration("max"));

    let template = Template {
        source: source.unwrap_or(Source::Text(String::new())),
        destination: (block.at("DestPath").text())
            .or_else(|| block.invalid("a template needs a `destination`"))
            .unwrap_or_default(),
        on_change: on_change(block, "restart"),
        splay: block.at("Splay").duration("splay").unwrap_or(Duration::from_secs(5)),
        once: block.at("Once").is_set(),
        mode: mode.unwrap_or(0o644),
        uid: id("Uid", "uid"),
        gid: id("Gid", "gid"),
        delimiters: (delimiter("LeftDelim", "{{"), delimiter("RightDelim", "}}")),
        is_env: block.at("Envvars").is_set(),
        error_on_missing_key: block.at("ErrMissingKey").is_set(),
        wait: (least, most),
    };
    if template.is_env && matches!(template.on_change, OnChange::Signal(_)) {
        block.invalid::<()>("a signal cannot change a task's environment; use `change_mode = \"restart\"`");
    }
    template
}

pub(super) fn vault(block: &Cursor<'_>) -> Option<Vault> {
    #[rustfmt::skip]
    check_rest(block, &[
        "Role", "Policies", "Namespace", "Cluster", "Env", "DisableFile", "ChangeMode", "ChangeSignal",
        "AllowTokenExpiration",
    ]);
    only_default(&block.at("Cluster"), "a second Vault cluster");
    block.is_set().then(|| Vault {
        role: block.at("Role").text(),
        policies: block.at("Policies").texts(),
        namespace: block.at("Namespace").text(),
        in_env: block.at("Env").value != false,
        in_file: !block.at("DisableFile").is_set(),
        renews: !block.at("AllowTokenExpiration").is_set(),
        on_change: on_change(block, "restart"),
    })
}

pub(super) fn secrets(task: &Cursor<'_>) -> Vec<Secret> {
    let read = |block: &Cursor<'_>| {
        check_rest(block, &["Name", "Provider", "Path", "Config"]);
        let required = |key: &str| {
            block
                .at(key)
                .text()
                .or_else(|| block.invalid(format!("a secret needs a `{}`", key.to_lowercase())))
        };
        let config = block.at("Config");
        let provider = match &*required("Provider")? {
            "nomad" => {
                config.check_keys("the `nomad` provider", &["namespace"]);
                SecretProvider::Nomad { namespace: config.at("namespace").text() }
            }
            "vault" if !task.at("Vault").is_set() => {
                return block.invalid("this secret needs a `vault` block in its task");
            }
            "vault" => {
                config.check_keys("the `vault` provider", &["engine"]);
                SecretProvider::Vault { is_versioned: config.at("engine").value == "kv_v2" }
            }
            other => {
                refuse(&block.at("Provider"), &format!("the secret provider {other:?}, which is a plugin"));
                return None;
            }
        };
        Some(Secret { name: required("Name")?, path: required("Path")?, provider })
    };
    task.at("Secrets").items().iter().filter_map(read).collect()
}

pub(super) fn has_consul_identity(task: &Cursor<'_>) -> bool {
    task.at("Identities")
        .items()
        .iter()
        .any(|block| block.at("Name").text().as_deref() == Some(CONSUL_IDENTITY))
}

/// Reads a task's identities. Their audiences and TTLs matter only to the servers, which sign them.
pub(super) fn identities(task: &Cursor<'_>) -> Vec<Identity> {
    let read = |block: Cursor<'_>| {
        let name = block.at("Name").text().filter(|name| name != "default");
        let usual =
            name.as_ref().map_or("secrets/nomad_token".into(), |name| format!("secrets/nomad_{name}.jwt"));
        let file = block.at("File").is_set().then(|| block.at("Filepath").text().unwrap_or(usual));
        let in_env = block.at("Env").is_set();
        (in_env || file.is_some()).then(|| Identity {
            name,
            in_env,
            file,
            on_change: on_change(&block, "noop"),
        })
    };
    [task.at("Identity")].into_iter().chain(task.at("Identities").items()).filter_map(read).collect()
}
