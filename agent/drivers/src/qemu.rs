//! The `qemu` driver: the host's QEMU in a sandbox.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use taskward_config::{Config, Exec as Rules};
use taskward_model::job::{self, Command, DriverConfig, DriverName, NetworkMode, Task};
use taskward_runtime::allocdir;
use taskward_runtime::blocking::aside;
use taskward_runtime::capabilities::DriverCapabilities;
use taskward_runtime::context::TaskContext;
use taskward_runtime::driver::{Delivery, Driver, Fingerprint, Prepared};
use taskward_runtime::error::{Result, StartError};
use taskward_runtime::host::Host;
use taskward_runtime::paths::clean;
use taskward_runtime::staging::Names;
use taskward_supervisor::protocol::{Bind, Launch};
use taskward_sys::On;
use taskward_sys::confined::{Dir, handle_path};

use crate::installed::{self, Installed, Version};
use crate::{process, sandbox};

const PREFIX: &str = "qemu-system-";
/// The sockets have Nomad's names, and lie in the task's directory.
const MONITOR: &str = "qm.sock";
const GUEST_AGENT: &str = "qa.sock";
const MONITOR_TIMEOUT: Duration = Duration::from_secs(2);
/// The guest gets all of the task's `memory`, so the limit has this much more for QEMU itself.
const OVERHEAD_BYTES: u64 = 256 << 20;

pub struct Qemu(Installed);

impl Qemu {
    pub fn new(host: Arc<Host>) -> Self {
        let read = |output: &str| {
            Some(vec![("version", output.split_once("version ")?.1.split([' ', '\n', '(']).next()?.into())])
        };
        Self(Installed::new(host, DriverName::Qemu, Version { find: emulators, flag: "--version", read }))
    }
}

#[async_trait]
impl Driver for Qemu {
    fn name(&self) -> &str {
        DriverName::Qemu.as_str()
    }

    fn capabilities(&self) -> DriverCapabilities {
        sandbox::CAPABILITIES
    }

    fn fingerprint(&self) -> Fingerprint {
        self.0.fingerprint()
    }

    async fn detect(&self) {
        self.0.detect().await;
    }

    async fn monitor(&self) {
        self.0.monitor().await;
    }

    fn admit(&self, task: &Task) -> Result<()> {
        admit(&self.0.host.config, task)?;
        self.0.check()
    }

    async fn mount(&self, context: &TaskContext) -> Result<Vec<Bind>> {
        process::blocking(context, |context| sandbox::mounts(context, image_directory(context)?)).await
    }

    async fn prepare(&self, context: &TaskContext, mounts: Vec<Bind>) -> Result<Prepared> {
        sandbox::prepare(context, launch, mounts).await
    }

    fn stop(&self, context: &TaskContext, _timeout: Duration) -> Option<Delivery> {
        let context =
            config(&context.task).is_ok_and(|qemu| qemu.graceful_shutdown).then(|| context.clone())?;
        Some(Box::pin(async move {
            let pressed = aside(move || press_power_button(&context)).await.flatten();
            pressed
                .inspect_err(|error| tracing::warn!("shut down a guest through its monitor: {error:#}"))
                .is_ok()
        }))
    }
}

/// Values with a reference are checked when the task starts.
pub fn admit(node: &Config, task: &Task) -> Result<()> {
    process::check_enabled(node, DriverName::Qemu)?;
    let qemu = config(task)?;
    let is_known = |text: &&String| !text.contains("${");
    Some(&qemu.emulator).filter(is_known).map_or(Ok(()), |emulator| check_emulator(node, emulator))?;
    Some(&qemu.image_path).filter(is_known).map(|image| allowed_directory(node, task, image)).transpose()?;
    check_args(node, qemu.args.iter().filter(is_known))
}

fn config(task: &Task) -> Result<&job::Qemu> {
    match &task.driver {
        DriverConfig::Qemu(qemu) => Ok(qemu),
        other => Err(StartError::UnknownDriver(other.name().into())),
    }
}

fn deny<T>(what: String) -> Result<T> {
    Err(StartError::Denied(DriverName::Qemu.to_string(), what))
}

fn check_emulator(node: &Config, emulator: &str) -> Result<()> {
    let allowed = &node.qemu.emulators_allowlist;
    match !emulator.contains('/') && (allowed.is_empty() || allowed.iter().any(|it| it == emulator)) {
        true => Ok(()),
        false => deny(format!("use the emulator {emulator:?}; see the plugin's `emulators_allowlist`")),
    }
}

fn check_args<'a>(node: &Config, mut args: impl Iterator<Item = &'a String>) -> Result<()> {
    let allowed = &node.qemu.args_allowlist;
    match args.find(|arg| !allowed.is_empty() && arg.trim_start().starts_with('-') && !allowed.contains(arg))
    {
        Some(flag) => deny(format!("use the flag {flag:?}; see the plugin's `args_allowlist`")),
        None => Ok(()),
    }
}

/// The one of `image_paths` that holds the image, or `None` if the image is among the task's own files and volumes.
fn allowed_directory<'a>(node: &'a Config, task: &Task, image: &str) -> Result<Option<&'a PathBuf>> {
    let path = clean(Path::new("/"), image);
    let mut own = ["/local", "/alloc", "/secrets"]
        .into_iter()
        .chain(task.mounts.iter().map(|mount| &*mount.destination));
    if !image.starts_with('/') || own.any(|directory| path.starts_with(clean(Path::new("/"), directory))) {
        return Ok(None);
    }
    match node.qemu.image_paths.iter().find(|directory| path.starts_with(directory)) {
        None => deny(format!("use the host's file {image:?}; see the plugin's `image_paths`")),
        found => Ok(found),
    }
}

/// The whole directory is mounted, since an image may have a backing file beside it.
fn image_directory(context: &TaskContext) -> Result<Option<Bind>> {
    let node = context.host.node();
    let image = context.environment(&node).expand_config(&config(&context.task)?.image_path)?;
    let Some(directory) = allowed_directory(&context.host.config, &context.task, &image)? else {
        return Ok(None);
    };
    Ok(Some(sandbox::bind(directory.canonicalize().on("find", directory)?, directory, false)))
}

fn emulators(node: &Config) -> Result<(PathBuf, Vec<(&'static str, String)>)> {
    let files = installed::directories().into_iter().flat_map(std::fs::read_dir).flatten().flatten();
    let names = files.filter_map(|file| Some(file.file_name().to_str()?.strip_prefix(PREFIX)?.to_owned()));
    let names: Vec<_> = names
        .filter(|name| check_emulator(node, name).is_ok())
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect();
    let program = installed::find(&format!("{PREFIX}{}", names.first().map_or("*", String::as_str)))?;
    Ok((program, vec![("emulators", names.join(","))]))
}

fn launch(context: &TaskContext) -> Result<Launch> {
    let (qemu, node) = (config(&context.task)?, context.host.node());
    let environment = context.environment(&node);
    let expand = |text: &str| environment.expand_config(text);
    let (emulator, accelerator, image) =
        (expand(&qemu.emulator)?, expand(&qemu.accelerator)?, expand(&qemu.image_path)?);
    check_emulator(&context.host.config, &emulator)?;
    let program = installed::find(&format!("{PREFIX}{emulator}"))?.to_string_lossy().into_owned();
    let command = Command { command: program, args: qemu.args.clone(), ..Command::default() };
    let mut launch = sandbox::launch(context, &Rules::default(), (&command, Default::default()))?;
    let given = launch.arguments.split_off(1);
    check_args(&context.host.config, given.iter())?;

    // A doubled comma is a literal one, and a single one would begin another option.
    let literal = |text: &str| text.replace(',', ",,");
    let (machine, interface) = (expand(&qemu.machine_type)?, literal(&expand(&qemu.drive_interface)?));
    let mut options = vec![
        ("-machine", format!("type={machine},accel={accelerator}")),
        ("-name", literal(image.rsplit('/').next().unwrap_or_default())),
        ("-m", format!("{}M", context.task.resources.memory_mb)),
        ("-drive", format!("file={},if={interface},id=image0", literal(&image))),
    ];
    if qemu.graceful_shutdown {
        options.push(("-monitor", format!("unix:/{MONITOR},server=on,wait=off")));
    }
    if qemu.guest_agent {
        options.push(("-chardev", format!("socket,path=/{GUEST_AGENT},server=on,wait=off,id=qga0")));
        options.extend(
            ["virtio-serial", "virtserialport,chardev=qga0,name=org.qemu.guest_agent.0"]
                .map(|it| ("-device", it.into())),
        );
    }
    let (has_kvm, cores) = (accelerator.split(':').any(|it| it == "kvm"), context.task.resources.cores);
    if has_kvm && cores > 0 && !given.iter().any(|arg| arg == "-smp") {
        options.push(("-smp", cores.to_string()));
    }
    let network = user_network(context, qemu);
    if !network.is_empty() {
        options.push(("-netdev", format!("user,id=user.0,{}", network.join(","))));
        options.push(("-device", "virtio-net,netdev=user.0".into()));
    }

    launch.arguments.extend(options.into_iter().flat_map(|(flag, value)| [flag.into(), value]));
    launch.arguments.extend(["-nographic".into()].into_iter().chain(given));
    launch.limits.memory_max = launch.limits.memory_max.map(|bytes| bytes + OVERHEAD_BYTES);
    launch.sandbox.iter_mut().for_each(|sandbox| sandbox.has_kvm = has_kvm);
    Ok(launch)
}

/// The options of QEMU's user-mode network: the group's resolvers, and the ports to forward to the guest.
fn user_network(context: &TaskContext, qemu: &job::Qemu) -> Vec<String> {
    let mut options = Vec::new();
    for (request, port) in context
        .alloc
        .ports()
        .filter(|(request, _)| request.task.as_ref().is_none_or(|task| *task == context.name))
    {
        let Some(guest) = qemu.port_map.get(&request.label) else { continue };
        let outer =
            request.to.filter(|_| context.network_mode() != NetworkMode::Host).unwrap_or(port.address.port());
        options.extend(["udp", "tcp"].map(|protocol| format!("hostfwd={protocol}::{outer}-:{guest}")));
    }
    let dns = Names::of_group(context, context.address()).dns.unwrap_or_default();
    options.extend(dns.servers.first().map(|server| format!("dns={server}")));
    options.extend(dns.searches.iter().map(|domain| format!("dnssearch={domain}")));
    options
}

/// This blocks. The task could put a link in the socket's place, so none is followed.
fn press_power_button(context: &TaskContext) -> anyhow::Result<()> {
    let task_dir = Dir::trusted(&context.host.layout.allocs())?
        .dir(allocdir::task(context.alloc.state.id, &context.name))?;
    let mut monitor = UnixStream::connect(handle_path(task_dir.entry(MONITOR.as_ref())?.as_fd()))?;
    monitor.set_read_timeout(Some(MONITOR_TIMEOUT))?;
    monitor.write_all(b"system_powerdown\n")?;
    // QEMU drops what it has not read when its client hangs up, so we wait for it to hang up.
    monitor.shutdown(std::net::Shutdown::Write)?;
    Ok(monitor.take(1 << 16).read_to_end(&mut Vec::new()).map(drop)?)
}
