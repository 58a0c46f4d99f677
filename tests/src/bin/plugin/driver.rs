//! The driver `remote`. A task has no process unless its environment has a `SCRIPT`, and ends when the file `exit-ALLOC`
//! holds its code.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;

use taskward_grpc::Code;
use taskward_grpc::driver::*;
use taskward_grpc::schema::{self, Object, Spec};

use crate::server::{Call, Outcome};
use crate::{DIRECTORY, wait_until};

/// The tasks that this process has started or recovered.
static KNOWN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

fn known() -> std::sync::MutexGuard<'static, BTreeSet<String>> {
    KNOWN.lock().expect("a lock")
}

fn exit_file(id: &str) -> Outcome<PathBuf> {
    let file = DIRECTORY.join(format!("exit-{}", id.split('/').next().unwrap_or_default()));
    known().contains(id).then_some(file).ok_or((Code::Unknown, "task not found for given id".into()))
}

fn schema(name: &str, kind: &str, is_required: bool) -> Outcome<Schema> {
    let attribute = Spec {
        attribute: Some(schema::Attribute { name: name.into(), kind: kind.into(), is_required }),
        ..Spec::default()
    };
    Ok(Schema {
        spec: Some(Spec {
            object: Some(Object { members: [(name.into(), attribute)].into() }),
            ..Spec::default()
        }),
    })
}

pub fn answer(call: &mut Call) {
    call.on(PING, |_| Ok(()));
    call.on(PLUGIN_INFO, |()| {
        Ok(PluginInfo {
            kind: PluginInfo::DRIVER,
            api_versions: vec![API_VERSION.into()],
            version: "1".into(),
            name: "remote".into(),
        })
    });
    call.on(CONFIG_SCHEMA, |()| schema("zones", "number", false));
    call.on(SET_CONFIG, |_| Ok(()));
    call.on(TASK_SCHEMA, |()| schema("text", "string", true));
    call.on(CAPABILITIES, |()| Ok(Offer::default()));
    call.on(FINGERPRINT, |()| {
        let attributes = [(
            "driver.remote.disk".into(),
            Attribute { integer: Some(3), unit: "GB".into(), ..Default::default() },
        )]
        .into();
        Ok(Fingerprint { attributes, health: Fingerprint::HEALTHY, ..Default::default() })
    });
    call.on(EVENTS, |()| {
        wait_until(|| !known().is_empty());
        Ok(Event { id: known().first().cloned().unwrap_or_default(), message: "Found a place for it".into() })
    });

    call.on(START, |it| start(it.task.unwrap_or_default()));
    call.on(RECOVER, |it| Ok(_ = known().insert(String::from_utf8_lossy(&it.handle).into())));
    call.on(WAIT, |it| {
        let file = exit_file(&it.id)?;
        wait_until(|| !taskward_tests::read(&file).is_empty());
        Ok(Waited {
            exit: Some(Exit {
                code: taskward_tests::read(&file).parse().map_err(|_| (Code::Internal, "no code".into()))?,
                ..Default::default()
            }),
            error: String::new(),
        })
    });
    call.on(SIGNAL, |it| exit_file(&it.id).map(drop));
    call.on(STOP, |it| {
        Ok(_ = fs::File::create_new(exit_file(&it.id)?)
            .map(|mut file| std::io::Write::write_all(&mut file, b"143")))
    });
    call.on(DESTROY, |it| {
        let _ = fs::remove_file(exit_file(&it.id)?);
        known().remove(&it.id);
        Ok(())
    });
    call.on(STATS, |_| {
        let usage = Usage { cpu: None, memory: Some(MemoryUsage { rss: 4096, ..Default::default() }) };
        Ok(Stats { sample: Some(Sample { usage: Some(usage) }) })
    });
}

fn start(task: Task) -> Outcome<Started> {
    let failed = |error: std::io::Error| (Code::Internal, error.to_string());
    // The configuration is a map of one short name and one short text.
    fs::write(&task.stdout_path, &task.msgpack_config[7..]).map_err(failed)?;
    if let Some(script) = task.env.get("SCRIPT") {
        let mut child = Command::new("/bin/sh")
            .args(["-c", script])
            .env_clear()
            .envs(&task.env)
            .spawn()
            .map_err(failed)?;
        std::thread::spawn(move || child.wait());
    }
    known().insert(task.id.clone());
    Ok(Started { handle: task.id.into(), ..Default::default() })
}
