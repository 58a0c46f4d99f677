//! The differences between two versions of a job, in the shape of Nomad's API.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::time::Span;

/// The fields of a job that say what has become of it. They come back with a job that was read from the API.
#[rustfmt::skip]
const STATE: &[&str] = &[
    "CreateIndex", "JobModifyIndex", "ModifyIndex", "ParentID", "Stable", "Status", "StatusDescription", "Stop",
    "SubmitTime", "Version",
];
/// The fields whose numbers are nanoseconds.
#[rustfmt::skip]
const DURATIONS: &[&str] = &[
    "Delay", "Grace", "HealthyDeadline", "Interval", "KillTimeout", "Max", "MaxDelay", "MaxRunDuration", "Min",
    "MinHealthyTime", "ProgressDeadline", "ShutdownDelay", "Splay", "Stagger", "Timeout", "TTL",
];
/// The blocks of a list are matched by the first of these that they have, and otherwise by their position.
const LABELS: [&str; 4] = ["Name", "Label", "DestPath", "GetterSource"];
/// The objects whose keys are the user's own.
const FREE_FORM: [&str; 4] = ["Config", "Env", "Meta", "CanaryMeta"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Edit {
    #[default]
    None,
    Added,
    Deleted,
    Edited,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Field {
    #[serde(rename = "Type")]
    pub edit: Edit,
    pub name: String,
    pub old: String,
    pub new: String,
}

/// A job, a group, a task or any other block. Groups and tasks are listed even if they have not changed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Diff {
    #[serde(rename = "Type")]
    pub edit: Edit,
    #[serde(rename = "ID", skip_serializing_if = "String::is_empty")]
    pub id: String,
    pub name: String,
    pub fields: Vec<Field>,
    pub objects: Vec<Diff>,
    pub task_groups: Vec<Diff>,
    pub tasks: Vec<Diff>,
    /// For a group in a plan, how many allocations get each kind of update.
    pub updates: BTreeMap<String, u32>,
    /// For a task in a plan, what its change leads to.
    pub annotations: Vec<String>,
}

/// Whether two jobs ask for the same. A field that is null is the same as one that is absent.
pub fn is_same(old: &Value, new: &Value) -> bool {
    keys(old, new).filter(|key| !STATE.contains(key)).all(|key| is_same_value(&old[key], &new[key]))
}

fn is_same_value(old: &Value, new: &Value) -> bool {
    match (old, new) {
        (Value::Object(_), Value::Object(_)) => keys(old, new).all(|key| is_same_value(&old[key], &new[key])),
        (Value::Array(old), Value::Array(new)) => {
            old.len() == new.len() && old.iter().zip(new).all(|(a, b)| is_same_value(a, b))
        }
        _ => old == new,
    }
}

/// Each key of either object, once.
fn keys<'a>(old: &'a Value, new: &'a Value) -> impl Iterator<Item = &'a str> {
    let of = |value: &'a Value| value.as_object().into_iter().flatten().map(|(key, _)| key.as_str());
    of(old).chain(of(new).filter(|key| old.get(key).is_none()))
}

/// Pairs the items of two lists by their labels. The number tells apart those with the same label.
fn pairs<'a>(old: &'a Value, new: &'a Value) -> BTreeMap<(&'a str, usize), [&'a Value; 2]> {
    let mut pairs = BTreeMap::new();
    for (side, list) in [old, new].into_iter().enumerate() {
        let mut seen = BTreeMap::<&str, usize>::new();
        for item in list.as_array().into_iter().flatten() {
            let label = LABELS
                .iter()
                .find_map(|key| item[key].as_str().filter(|it| !it.is_empty()))
                .unwrap_or_default();
            let count = seen.entry(label).or_default();
            pairs.entry((label, *count)).or_insert([&Value::Null; 2])[side] = item;
            *count += 1;
        }
    }
    pairs
}

impl Edit {
    fn of(old: &Value, new: &Value) -> Self {
        match (old.is_null(), new.is_null()) {
            (true, false) => Self::Added,
            (false, true) => Self::Deleted,
            _ => Self::Edited,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Level {
    Job,
    Group,
    Block,
    FreeForm,
}

impl Diff {
    /// `old` is null for a new job.
    pub fn between(old: &Value, new: &Value) -> Self {
        Self { id: new["ID"].as_str().unwrap_or_default().into(), ..Self::of("", [old, new], Level::Job) }
    }

    fn of(name: &str, [old, new]: [&Value; 2], level: Level) -> Self {
        let mut diff = Self { name: name.into(), edit: Edit::of(old, new), ..Self::default() };
        for key in keys(old, new).filter(|key| level != Level::Job || !STATE.contains(key)) {
            let (old, new) = (&old[key], &new[key]);
            let parts = |level| {
                pairs(old, new).into_iter().map(|((name, _), pair)| Self::of(name, pair, level)).collect()
            };
            match (level, key) {
                (Level::Job, "TaskGroups") => diff.task_groups = parts(Level::Group),
                (Level::Group, "Tasks") => diff.tasks = parts(Level::Block),
                (Level::FreeForm, _) => diff.add(key, [old, new], level),
                _ => diff.add(
                    key,
                    [old, new],
                    if FREE_FORM.contains(&key) { Level::FreeForm } else { Level::Block },
                ),
            }
        }
        let are_parts_same = diff.task_groups.iter().chain(&diff.tasks).all(|part| part.edit == Edit::None);
        if diff.edit == Edit::Edited && diff.fields.is_empty() && diff.objects.is_empty() && are_parts_same {
            diff.edit = Edit::None;
        }
        diff
    }

    fn add(&mut self, name: &str, [old, new]: [&Value; 2], level: Level) {
        let both_are = |kind: fn(&Value) -> bool| [old, new].iter().all(|it| it.is_null() || kind(it));
        if is_same_value(old, new) {
            return;
        }
        if both_are(Value::is_object) {
            self.objects.extend(Some(Self::of(name, [old, new], level)).filter(|it| it.edit != Edit::None));
        } else if both_are(Value::is_array) && !pairs(old, new).is_empty() {
            let before = (self.fields.len(), self.objects.len());
            for ((label, number), pair) in pairs(old, new) {
                self.add(
                    &if label.is_empty() { format!("{name}[{number}]") } else { format!("{name}[{label}]") },
                    pair,
                    level,
                );
            }
            if before == (self.fields.len(), self.objects.len()) {
                let [old, new] = ["its order", "another order"].map(str::to_owned);
                self.fields.push(Field { edit: Edit::Edited, name: name.into(), old, new });
            }
        } else {
            let edit = Edit::of(old, new);
            let [old, new] = [old, new].map(|value| match (value, value.as_u64()) {
                (Value::Null, _) => String::new(),
                (Value::String(text), _) => text.clone(),
                (_, Some(nanos)) if level != Level::FreeForm && DURATIONS.contains(&name) => {
                    Span(Duration::from_nanos(nanos)).to_string()
                }
                _ => value.to_string(),
            });
            // A block that comes or goes has many fields that nobody wrote.
            let is_filler = self.edit != Edit::Edited
                && level != Level::FreeForm
                && [&old, &new].iter().all(|it| matches!(it.as_str(), "" | "0" | "0s" | "false"));
            self.fields.extend((!is_filler).then(|| Field { edit, name: name.into(), old, new }));
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn job(task: Value) -> Value {
        json!({"ID": "j", "TaskGroups": [{"Name": "g", "Tasks": [{"Name": "other"}, task]}]})
    }

    #[test]
    fn only_what_changed_is_listed_and_blocks_are_matched_by_label() {
        let template = |path: &str| json!({"DestPath": path, "Once": false});
        let old = job(
            json!({"Name": "t", "KillTimeout": 5_000_000_000_u64, "Templates": [template("b")], "Config": {"args": ["x", "y"]}}),
        );
        let new = job(
            json!({"Name": "t", "KillTimeout": 90_000_000_000_u64, "Templates": [template("a"), template("b")], "Config": {"args": ["x", ""]}}),
        );

        let diff = Diff::between(&old, &new);

        let [other, task] = &diff.task_groups[0].tasks[..] else { panic!("{diff:#?}") };
        assert_eq!([diff.edit, other.edit, task.edit], [Edit::Edited, Edit::None, Edit::Edited]);
        let fields = |diff: &Diff| {
            diff.fields.iter().map(|it| format!("{} {}>{}", it.name, it.old, it.new)).collect::<Vec<_>>()
        };
        assert_eq!(fields(task), ["KillTimeout 5s>1m30s"]);
        let objects: BTreeMap<_, _> = task.objects.iter().map(|it| (&*it.name, fields(it))).collect();
        assert_eq!(
            objects,
            [("Config", vec!["args[1] y>".to_owned()]), ("Templates[a]", vec!["DestPath >a".to_owned()])]
                .into()
        );
    }

    #[test]
    fn nulls_and_state_are_no_change_but_an_empty_list_is_one() {
        let (plain, mut fetched) =
            (job(json!({"Name": "t", "Config": {}})), job(json!({"Name": "t", "Config": {}, "User": null})));
        fetched["Version"] = 3.into();
        let emptied = job(json!({"Name": "t", "Config": {"entrypoint": []}}));

        assert_eq!((is_same(&plain, &fetched), Diff::between(&plain, &fetched).edit), (true, Edit::None));
        assert_eq!((is_same(&plain, &emptied), Diff::between(&plain, &emptied).edit), (false, Edit::Edited));
    }
}
