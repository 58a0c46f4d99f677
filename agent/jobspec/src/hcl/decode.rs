//! Decoding blocks into JSON, as the schema directs.

use super::dynamic::{self, Instance};
use super::eval::{Evaluator, Scope};
use super::node::Content;
use super::{Node, check_labels, rules};
use crate::diagnostic::{At, Fault, Result, Span};
use crate::functions::Host;
use crate::limits::STEP;
use crate::schema::{Field, JOB, Kind, Presence, Rule, Shape};
use crate::syntax::{Attribute, Block, Body, ExprKind, Name};
use crate::value::Value;

pub(super) fn block(evaluator: &Evaluator, shape: &Shape, block: &Instance) -> Result<Node> {
    let label_bytes: usize = block.labels.iter().map(|label| label.text.len()).sum();
    evaluator.charge((8 + shape.fields.len() * 2) * STEP + label_bytes).at(block.header)?;
    let mut node = Node::object(block.header);
    if let (Some(key), Some(label)) = (shape.label, block.labels.first()) {
        node.set(key, Node::leaf(label.span, label.text.as_str()));
    }
    for Attribute { name, value } in &block.body.attributes {
        let field = field(shape, name, false, block)?;
        let decoded = evaluator.eval_as(value, block.scope, |value| {
            attribute(shape, field, value).map_err(|fault| fault.context(format!("invalid `{}`", name.text)))
        })?;
        if let Some(decoded) = decoded {
            node.set(field.json, Node::leaf(name.span.to(value.span), decoded));
        }
    }
    for child in &block.body.blocks {
        let field = field(shape, dynamic::name_of(child)?, true, block)?;
        dynamic::expand(evaluator, child, block.scope, &mut |child| {
            add_block(evaluator, &mut node, shape, field, child)
        })?;
    }
    for field in shape.json_fields() {
        if field.presence == Presence::Required && node.get(field.json).is_none() {
            let fault = Fault::new(format!("`{}` needs `{}`", block.name.text, field.hcl));
            return Err(fault.at(block.header).help(format!("add `{} = \"...\"`", field.hcl)));
        }
        if let Some(unset) = field.unset() {
            node.default(field.json, unset);
        }
    }
    rules::apply(evaluator, shape.rule, &mut node).at(block.header)?;
    Ok(node)
}

fn field(shape: &Shape, name: &Name, as_block: bool, parent: &Instance) -> Result<&'static Field> {
    let (text, place) = (name.text.as_str(), &parent.name.text);
    let fault = match shape.hcl_field(text) {
        Some(field) if if as_block { field.kind.is_block() } else { field.kind.is_attribute() } => {
            return Ok(field);
        }
        Some(_) if as_block => Fault::new(format!("`{text}` in `{place}` is an attribute, not a block"))
            .help(format!("write `{text} = ...`")),
        Some(_) => Fault::new(format!("`{text}` in `{place}` is a block, not an attribute"))
            .help(format!("write `{text} {{ ... }}`, with no `=`")),
        None => {
            let what = if as_block { "block" } else { "attribute" };
            let fault = Fault::new(format!("unknown {what} `{text}` in `{place}`"));
            let mut homes = Vec::new();
            find_homes(&JOB, "job", text, &mut homes);
            let is_typo =
                shape.hcl_fields().any(|field| text.len() > 3 && strsim::osa_distance(text, field.hcl) == 1);
            if homes.is_empty() || is_typo {
                fault.suggest(text, shape.hcl_fields().map(|field| field.hcl))
            } else {
                homes.sort_unstable();
                homes.dedup();
                fault.help(format!("`{text}` belongs in `{}`", homes.join("` or `")))
            }
        }
    };
    Err(fault.at(name.span))
}

/// Finds the blocks that have a field of this name.
fn find_homes(shape: &Shape, place: &'static str, name: &str, homes: &mut Vec<&'static str>) {
    for field in shape.hcl_fields() {
        if field.hcl == name {
            homes.push(place);
        }
        if let Some(inner) = field.kind.shape() {
            find_homes(inner, field.hcl, name, homes);
        }
    }
}

fn attribute(shape: &Shape, field: &Field, value: &Value) -> Result<Option<serde_json::Value>> {
    let nullable = match (shape.rule, field.kind) {
        (Rule::Constraint | Rule::Affinity, _) => true,
        (_, Kind::Duration) => false,
        _ => field.presence == Presence::Nullable,
    };
    if nullable && value.is_null() { Ok(None) } else { convert(field.kind, value).map(Some) }
}

fn convert(kind: Kind, value: &Value) -> Result<serde_json::Value> {
    Ok(match (kind, value) {
        (Kind::Any, _) => value.to_json()?,
        (Kind::List(_), Value::Null(_)) => serde_json::Value::Null,
        (Kind::Bool, _) => value.to_bool()?.into(),
        (Kind::Int(min, max), _) => {
            let whole = value.to_number()?.to_i128().ok_or_else(|| value.expected("a whole number"))?;
            let number = serde_json::Number::from_i128(whole).filter(|_| (min..=max).contains(&whole));
            number.ok_or_else(|| value.expected(&format!("a number from {min} to {max}")))?.into()
        }
        (Kind::Duration, Value::Number(_)) => value.to_int()?.into(),
        (Kind::Duration, _) => {
            let help = "write a duration such as \"30s\", \"5m\" or \"1h30m\"";
            let text = value.to_text().map_err(|_| value.expected("a duration").help(help))?;
            crate::parse_duration(&text).map_err(|error| Fault::new(error.to_string()).help(help))?.into()
        }
        (Kind::List(item), _) => {
            value.as_seq()?.items.iter().map(|value| convert(*item, value)).collect::<Result<_>>()?
        }
        (Kind::Map(item, _), _) => {
            let entry = |key: &str, value| {
                convert(*item, value).map_err(|fault| fault.context(format!("in `{key}`")))
            };
            value
                .as_dict()?
                .entries
                .iter()
                .map(|(key, value)| Ok((&**key, entry(key, value)?)))
                .collect::<Result<_>>()?
        }
        (Kind::Str | Kind::Bytes | Kind::Block(_) | Kind::Blocks(_) | Kind::Keyed(_), _) => {
            (*value.to_text()?).into()
        }
    })
}

fn add_block(
    evaluator: &Evaluator,
    parent: &mut Node,
    shape: &Shape,
    field: &Field,
    child: &Instance,
) -> Result<()> {
    let labelled = field.kind.shape().is_some_and(|shape| shape.label.is_some());
    check_labels(child.name, child.labels.len(), labelled, child.header)?;
    let node = match (field.kind.shape(), field.kind) {
        (Some(shape), _) => block(evaluator, shape, child)?,
        (None, Kind::Map(item, _)) => {
            let mut map = free_form(evaluator, *item, child.body, child.header, child.scope)?;
            // A null unsets a key of the `config` itself, but stays in a block within it.
            if let (Kind::Any, Content::Object(fields)) = (item, &mut map.content) {
                fields.retain(|_, field| !matches!(field.content, Content::Leaf(serde_json::Value::Null)));
            }
            map
        }
        (None, _) => return Err(Fault::new(format!("`{}` is not a block", field.hcl)).at(child.header)),
    };
    let twice =
        || Fault::new(format!("`{}` is given twice", field.hcl)).at(child.header).help("merge the two");
    let replaces = || evaluator.warn(twice().context("only the last counts"));
    match (field.kind, child.labels.first()) {
        (Kind::Blocks(_), _) => parent.push(field.json, node),
        (Kind::Keyed(_), Some(label)) => {
            let mut by_label = parent.take(field.json).unwrap_or_else(|| Node::object(child.header));
            if by_label.get(&label.text).is_some() {
                replaces();
            }
            by_label.set(&label.text, node);
            parent.set(field.json, by_label);
        }
        _ if parent.get(field.json).is_none() => parent.set(field.json, node),
        // A group's `vault` is the only single block that Nomad allows to repeat.
        _ if shape.rule == Rule::Group && field.shorthand => {
            replaces();
            parent.set(field.json, node);
        }
        _ => return Err(twice()),
    }
    Ok(())
}

/// A block with free keys, such as `config` or `env`.
///
/// With no schema to say which keys are blocks, Nomad makes a list of objects of every nested block,
/// and of every object written in place, but not of one that comes from a variable or a function.
fn free_form(evaluator: &Evaluator, item: Kind, body: &Body, header: Span, scope: Scope) -> Result<Node> {
    evaluator.charge(8 * STEP).at(header)?;
    let mut node = Node::object(header);
    for Attribute { name, value: expr } in &body.attributes {
        evaluator.charge(name.text.len()).at(name.span)?;
        let value = evaluator.eval_as(expr, scope, |value| {
            convert(item, value).map_err(|fault| fault.context(format!("invalid `{}`", name.text)))
        })?;
        let in_place = matches!(expr.kind, ExprKind::Object(_));
        node.set(
            &name.text,
            Node::leaf(name.span.to(expr.span), if in_place { vec![value].into() } else { value }),
        );
    }
    for child in &body.blocks {
        if let Some(Node { content: Content::Leaf(_), span }) = node.get(&child.name.text) {
            evaluator.warn(Fault::new("ignored: a block of the same name replaces this").at(*span));
        }
        node.push(&child.name.text, nested_free_form(evaluator, item, child, scope)?);
    }
    Ok(node)
}

fn nested_free_form(evaluator: &Evaluator, item: Kind, block: &Block, scope: Scope) -> Result<Node> {
    let header = block.header();
    if !matches!(item, Kind::Any) {
        let help = match block.name.text.as_str() {
            "dynamic" => "in a job, group or task, build a map instead: `env = { for k, v in ... : k => v }`",
            _ => "write `name = value`",
        };
        return Err(Fault::new("only attributes can go here").at(header).help(help));
    }
    if block.name.text == "dynamic" {
        let warning =
            Fault::new("Nomad does not expand `dynamic` here, and passes it on as a key named `dynamic`");
        evaluator.warn(warning.at(header).help("build a list instead: `name = [for item in ... : { ... }]`"));
    }
    let mut node = free_form(evaluator, item, &block.body, header, scope)?;
    for label in block.labels.iter().rev() {
        evaluator.charge(8 * STEP + label.text.len()).at(header)?;
        let inner = std::mem::replace(&mut node, Node::object(header));
        node.push(&label.text, inner);
    }
    evaluator.charge(block.name.text.len()).at(header)?;
    Ok(node)
}
