//! Resolves the users that tasks run as. Lookups block on the user database.

use std::ffi::CString;
use std::sync::LazyLock;

use nix::unistd::{Gid, Uid, getgrouplist};
use taskward_config::{Accounts, Config};
use taskward_model::environment::Variables;
use taskward_model::job::Task;
use taskward_supervisor::protocol::User;

use crate::capabilities::{DriverCapabilities, Isolation};
use crate::error::{Result, StartError};
use crate::host::Host;

/// The host's account that a task runs as. `None` is root, or a container's own user.
fn name(task: &Task, driver: DriverCapabilities) -> Option<&str> {
    task.user.as_deref().or(driver.default_user).filter(|_| driver.isolation != Isolation::Image)
}

/// The uid and primary gid that own a task's directories.
pub fn owner(task: &Task, driver: DriverCapabilities) -> Option<(u32, u32)> {
    look_up(name(task, driver)?).ok().map(|(user, _)| (user.uid, user.gid))
}

/// Returns the task's user and its environment variables, or fails if the operator does not allow that user.
pub fn resolve(
    host: &Host,
    task: &Task,
    driver: DriverCapabilities,
    rules: &Accounts,
) -> Result<(Option<User>, Variables)> {
    let (user, variables) = name(task, driver).map(look_up).transpose()?.unzip();
    let inherits_all = driver.isolation == Isolation::None;
    let (driver, name) = (task.driver.name(), name(task, driver).unwrap_or("root"));
    let (uid, groups) = user.as_ref().map_or((0, &[0][..]), |user| (user.uid, &user.groups));
    // Any group would let a job borrow the rights of `disk` or `docker`, so it is denied wherever root is.
    if let Some((own, _)) = name.split_once(':')
        && !look_up(own)?.0.groups.contains(&user.as_ref().map_or(0, |user| user.gid))
    {
        let is_root = |denied: &str| look_up(denied).is_ok_and(|(denied, _)| denied.uid == 0);
        if check_name(&host.config, driver, "root", is_root).is_err() || rules.denied_host_uids.contains(0) {
            return Err(StartError::Denied(
                driver.into(),
                format!("run as {own:?} in a group that is not one of its own"),
            ));
        }
    }
    check_name(&host.config, driver, name, |denied| {
        look_up(denied).is_ok_and(|(denied, _)| denied.uid == uid)
    })?;
    if rules.denied_host_uids.contains(uid) {
        return Err(StartError::Denied(driver.into(), format!("run as uid {uid}")));
    }
    if let Some(gid) = groups.iter().find(|&&gid| rules.denied_host_gids.contains(gid)) {
        return Err(StartError::Denied(driver.into(), format!("run as a member of gid {gid}")));
    }
    // Nomad's unit names root as its user, so its tasks always have these. Ours need not, and the agent's own prevail.
    static OF_ROOT: LazyLock<Variables> =
        LazyLock::new(|| look_up("0").map(|(_, variables)| variables).unwrap_or_default());
    let of_root = || {
        let (mut variables, node) = (OF_ROOT.clone(), host.node());
        variables.retain(|name, _| !inherits_all || !node.inherited.contains_key(name));
        variables
    };
    Ok((user, variables.unwrap_or_else(of_root)))
}

pub fn user_name(uid: u32) -> Option<String> {
    Some(nix::unistd::User::from_uid(Uid::from_raw(uid)).ok()??.name)
}

/// Applies `user.denylist`. `is_alias` says whether a name on it is the same user.
pub fn check_name(config: &Config, driver: &str, name: &str, is_alias: impl Fn(&str) -> bool) -> Result<()> {
    let client = &config.client;
    let is_denied = client.user_checked_drivers.iter().any(|checked| checked == driver)
        && client.user_denylist.iter().any(|denied| denied == name || is_alias(denied));
    if is_denied {
        Err(StartError::Denied(driver.into(), format!("run as the user {name:?}")))
    } else {
        Ok(())
    }
}

/// Takes `user` or `user:group`, each a name or a number.
fn look_up(written: &str) -> Result<(User, Variables)> {
    let (name, group) = written.split_once(':').map_or((written, None), |(name, group)| (name, Some(group)));
    let failed = |error| StartError::UserLookup(name.to_owned(), error);
    let found = match (nix::unistd::User::from_name(name).map_err(failed)?, name.parse()) {
        (None, Ok(uid)) => nix::unistd::User::from_uid(Uid::from_raw(uid)).map_err(failed)?,
        (found, _) => found,
    };
    let mut account = found.ok_or_else(|| StartError::UnknownUser(name.to_owned()))?;
    if let Some(group) = group {
        let named = nix::unistd::Group::from_name(group).map_err(failed)?.map(|group| group.gid);
        account.gid = named
            .or(group.parse().ok().map(Gid::from_raw))
            .ok_or_else(|| StartError::UnknownGroup(group.into()))?;
    }
    let c_name = CString::new(account.name.as_str()).map_err(|_| StartError::UnknownUser(name.to_owned()))?;
    let groups = getgrouplist(&c_name, account.gid).map_err(failed)?.iter().map(|gid| gid.as_raw()).collect();
    let home = account.dir.to_string_lossy().into_owned();
    let variables = [("USER", account.name.clone()), ("LOGNAME", account.name), ("HOME", home)];
    let user = User { uid: account.uid.as_raw(), gid: account.gid.as_raw(), groups };
    Ok((user, variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()))
}
