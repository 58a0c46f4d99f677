//! Checks a `config` block against a plugin's schema, converts its values and fills in its defaults.

use std::collections::BTreeSet;

use serde_json::{Map, Value};
use taskward_grpc::schema::{Attribute, BlockMap, Blocks, Spec};

type Result<T> = std::result::Result<T, String>;

/// Returns the value that the plugin expects, or what is wrong, as a clause.
pub fn decode(spec: &Spec, body: &Value) -> Result<Value> {
    decode_body(spec, body, "")
}

/// `prefix` is the names of the enclosing blocks, each with a dot.
fn decode_body(spec: &Spec, written: &Value, prefix: &str) -> Result<Value> {
    if !written.is_object() && !written.is_null() {
        return Err(format!("`{}` must be a block", prefix.trim_end_matches('.')));
    }
    let mut body = Body { written, prefix, known: BTreeSet::new() };
    let decoded = body.read(spec);
    // A misspelt setting explains a missing one, so it is reported first.
    match written.as_object().into_iter().flat_map(Map::keys).find(|key| !body.known.contains(key.as_str())) {
        Some(key) => {
            let near = body
                .known
                .iter()
                .find(|known| key.len() <= known.len() + 2 && strsim::damerau_levenshtein(known, key) <= 2);
            let hint = near.map(|near| format!("; did you mean `{near}`?")).unwrap_or_default();
            Err(format!("there is no setting `{prefix}{key}`{hint}"))
        }
        None => decoded,
    }
}

struct Body<'a> {
    written: &'a Value,
    prefix: &'a str,
    /// The names that the schema has asked for.
    known: BTreeSet<&'a str>,
}

impl<'a> Body<'a> {
    fn read(&mut self, spec: &'a Spec) -> Result<Value> {
        match spec {
            Spec { object: Some(object), .. } => {
                // All are read before any fault is returned, so that every name is known.
                let members: Vec<_> =
                    object.members.iter().map(|(name, spec)| Ok((name.clone(), self.read(spec)?))).collect();
                members.into_iter().collect()
            }
            Spec { array: Some(array), .. } => {
                array.items.iter().map(|spec| self.read(spec)).collect::<Vec<_>>().into_iter().collect()
            }
            Spec { attribute: Some(attribute), .. } => self.attribute(attribute, &attribute.kind),
            Spec { block_attributes: Some(block), .. } => {
                self.attribute(block, &format!("map({})", block.kind))
            }
            Spec { block: Some(block), .. } => {
                let mut blocks = self.blocks(&block.name, &block.body, block.is_required.into(), 1)?;
                Ok(blocks.pop().unwrap_or_default())
            }
            Spec { block_list: Some(blocks), .. } | Spec { block_set: Some(blocks), .. } => {
                let Blocks { name, min, max, body } = &**blocks;
                self.blocks(name, body, *min, *max).map(Value::Array)
            }
            Spec { block_map: Some(map), .. } => {
                let BlockMap { name, labels, body } = &**map;
                labelled(self.take(name), labels.len(), body, &format!("{}{name}.", self.prefix))
            }
            Spec { with_default: Some(both), .. } => {
                let [primary, fallback] = [&both.primary, &both.fallback]
                    .map(|spec| spec.as_ref().map_or(Ok(Value::Null), |spec| self.read(spec)));
                primary.and_then(|value| if value.is_null() { fallback } else { Ok(value) })
            }
            Spec { literal: Some(literal), .. } => taskward_jobspec::evaluate_literal(&literal.expression)
                .map_err(|fault| format!("the plugin's default {:?} is wrong: {fault}", literal.expression)),
            _ => Ok(Value::Null),
        }
    }

    fn take(&mut self, name: &'a str) -> &'a Value {
        self.known.insert(name);
        &self.written[name]
    }

    fn attribute(&mut self, attribute: &'a Attribute, kind: &str) -> Result<Value> {
        let (name, prefix) = (&attribute.name, self.prefix);
        match self.take(name) {
            Value::Null if attribute.is_required => Err(format!("`{prefix}{name}` is required")),
            // A value with a reference has no type before the task starts.
            Value::String(text) if text.contains("${") => Ok(text.as_str().into()),
            value => taskward_jobspec::convert(value, if kind.is_empty() { "any" } else { kind })
                .map_err(|fault| format!("`{prefix}{name}` must be of the type {kind}: {fault}")),
        }
    }

    /// `max` is zero for no limit.
    fn blocks(&mut self, name: &'a str, body: &Option<Box<Spec>>, min: u64, max: u64) -> Result<Vec<Value>> {
        let (blocks, path) = (each(self.take(name)), format!("{}{name}", self.prefix));
        match blocks.len() as u64 {
            count if count < min => Err(format!("there must be at least {min} of the block `{path}`")),
            count if count > max && max > 0 => {
                Err(format!("there may be at most {max} of the block `{path}`"))
            }
            _ => blocks.iter().map(|block| labelled(block, 0, body, &format!("{path}."))).collect(),
        }
    }
}

/// A block is written as an object, and a repeated one as a list of them.
fn each(blocks: &Value) -> &[Value] {
    match blocks {
        Value::Null => &[],
        Value::Array(blocks) => blocks,
        block => std::slice::from_ref(block),
    }
}

/// Reads blocks that have so many labels, as maps within maps.
fn labelled(written: &Value, labels: usize, body: &Option<Box<Spec>>, prefix: &str) -> Result<Value> {
    match (labels, each(written)) {
        (0, [block]) => decode_body(body.as_deref().unwrap_or(&Spec::default()), block, prefix),
        (0, _) => Err(format!("there must be one block `{}`", prefix.trim_end_matches('.'))),
        (_, blocks) if blocks.iter().all(Value::is_object) => {
            let entries = blocks.iter().filter_map(Value::as_object).flatten();
            entries
                .map(|(label, inner)| {
                    Ok((label.clone(), labelled(inner, labels - 1, body, &format!("{prefix}{label}."))?))
                })
                .collect()
        }
        _ => Err(format!("`{}` must be a block with a label", prefix.trim_end_matches('.'))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use taskward_grpc::schema::{Block, Literal, Object, WithDefault};

    use super::*;

    fn attribute(name: &str, kind: &str, is_required: bool) -> Spec {
        Spec {
            attribute: Some(Attribute { name: name.into(), kind: kind.into(), is_required }),
            ..Spec::default()
        }
    }

    fn object<const N: usize>(members: [(&str, Spec); N]) -> Spec {
        Spec {
            object: Some(Object { members: members.map(|(name, spec)| (name.into(), spec)).into() }),
            ..Spec::default()
        }
    }

    fn spec() -> Spec {
        let body = || Some(Box::new(object([("on", attribute("on", "bool", false))])));
        let gc = Spec {
            block: Some(Box::new(Block { name: "gc".into(), is_required: false, body: body() })),
            ..Spec::default()
        };
        let literal =
            Spec { literal: Some(Literal { expression: "{ on = true }".into() }), ..Spec::default() };
        let default = WithDefault { primary: Some(gc.into()), fallback: Some(literal.into()) };
        let disks = BlockMap { name: "disk".into(), labels: vec!["name".into()], body: body() };
        object([
            ("image", attribute("image", "string", true)),
            ("ports", attribute("ports", "list(map(number))", false)),
            ("gc", Spec { with_default: Some(default.into()), ..Spec::default() }),
            ("disk", Spec { block_map: Some(disks.into()), ..Spec::default() }),
        ])
    }

    #[test]
    fn values_are_converted_and_defaults_filled_in() {
        assert_eq!(
            decode(&spec(), &json!({"image": 7})),
            Ok(json!({"image": "7", "ports": null, "gc": {"on": true}, "disk": {}}))
        );
        let written =
            json!({"image": "a", "ports": {"http": "80"}, "gc": [{"on": "false"}], "disk": [{"a": [{}]}]});
        let expected =
            json!({"image": "a", "ports": [{"http": 80}], "gc": {"on": false}, "disk": {"a": {"on": null}}});
        assert_eq!(decode(&spec(), &written), Ok(expected));
    }

    #[test]
    fn a_fault_names_its_setting() {
        for (written, expected) in [
            (Value::Null, "`image` is required"),
            (json!({"imgae": "a"}), "no setting `imgae`; did you mean `image`?"),
            (json!({"image": "a", "gc": {"on": "maybe"}}), "`gc.on` must be of the type bool"),
            (json!({"image": "a", "gc": [{}, {}]}), "at most 1 of the block `gc`"),
            (json!({"image": "a", "gc": true}), "`gc` must be a block"),
            (json!({"image": "a", "disk": 1}), "`disk` must be a block with a label"),
        ] {
            let fault = decode(&spec(), &written).unwrap_err();
            assert!(fault.contains(expected), "{fault}");
        }
    }
}
