//! A standalone node's variables, in one file that only root can read.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, ensure};
use taskward_nomad::messages::workloads::Variable;
use taskward_runtime::clock;
use taskward_runtime::records::{read_record, write_record};
use tokio::sync::watch;

/// Nomad's limit on the size of one variable.
const MAX_BYTES: usize = 64 << 10;
const MAX_PATH: usize = 128;
/// The limit on all variables together, since each change rewrites the whole file.
const MAX_TOTAL_BYTES: usize = 16 << 20;

/// Variables by namespace and path.
pub type Table = BTreeMap<(String, String), Variable>;

pub struct Variables {
    path: PathBuf,
    /// The variables as they are on disk. A change is published only after it is written.
    pub stored: watch::Sender<Arc<Table>>,
    writing: Mutex<()>,
}

impl Variables {
    pub fn load(path: PathBuf) -> Result<Self> {
        let all: Vec<Variable> = read_record(&path)?;
        // One that was stored without an index must not pass for a new one.
        let all = all.into_iter().map(|it| Variable { modify_index: it.modify_index.or(Some(1)), ..it });
        let table = all.map(|variable| ((variable.namespace.clone(), variable.path.clone()), variable));
        Ok(Self { stored: watch::Sender::new(Arc::new(table.collect())), path, writing: Mutex::new(()) })
    }

    pub fn list(&self, namespace: &str, prefix: &str) -> Vec<Variable> {
        let stored = self.stored.borrow();
        let found = stored.values().filter(|variable| {
            ["*", &variable.namespace].contains(&namespace) && variable.path.starts_with(prefix)
        });
        found.map(|variable| Variable { items: BTreeMap::new(), ..variable.clone() }).collect()
    }

    pub fn get(&self, namespace: &str, path: &str) -> Option<Variable> {
        self.stored.borrow().get(&(namespace.into(), path.into())).cloned()
    }

    /// Stores a variable, or removes it if it has no items, and returns it with its indexes and times. This blocks.
    ///
    /// `index` is the node's. If `expected` is not the variable's modify index, or 0 for a new one, nothing changes, and
    /// the inner error holds the variable as it is.
    pub fn set(
        &self,
        mut variable: Variable,
        index: u64,
        expected: Option<u64>,
    ) -> Result<Result<Variable, Variable>> {
        let _turn = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        let before = Arc::clone(&self.stored.borrow());
        let (mut table, key) = (Table::clone(&before), (variable.namespace.clone(), variable.path.clone()));
        let (old, now) = (before.get(&key).cloned().unwrap_or_default(), clock::now().wall);
        let last = old.modify_index.unwrap_or(0);
        if expected.is_some_and(|expected| expected != last) {
            return Ok(Err(old));
        }
        (variable.modify_index, variable.modify_time) = (Some(index.max(last + 1)), Some(now));
        (variable.create_index, variable.create_time) =
            (old.create_index.or(variable.modify_index), old.create_time.or(Some(now)));
        if variable.items.is_empty() {
            table.remove(&key)
        } else {
            table.insert(key, variable.clone())
        };
        let text = serde_json::to_string(&table.values().collect::<Vec<_>>())?;
        ensure!(
            text.len() <= MAX_TOTAL_BYTES,
            "the variables would come to more than {} MiB",
            MAX_TOTAL_BYTES >> 20
        );
        write_record(&self.path, &text)?;
        self.stored.send_replace(Arc::new(table));
        Ok(Ok(variable))
    }
}

pub fn check(Variable { path, items, .. }: &Variable) -> Result<()> {
    let is_path = (1..=MAX_PATH).contains(&path.len())
        && path.chars().all(|c| c.is_ascii_alphanumeric() || "-_~/".contains(c));
    ensure!(is_path, "a variable's path has up to {MAX_PATH} letters, digits and `-_~/`, unlike {path:?}");
    ensure!(!items.is_empty(), "a variable needs at least one item");
    let bytes: usize = items.iter().map(|(key, value)| key.len() + value.len()).sum();
    ensure!(bytes <= MAX_BYTES, "a variable holds up to {} KiB", MAX_BYTES >> 10);
    Ok(())
}
