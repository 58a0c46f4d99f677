//! Expanding `dynamic` blocks.

use super::eval::{Binding, Evaluator, Scope};
use super::{check_labels, only};
use crate::diagnostic::{At, Fault, Result, Span};
use crate::functions::Host;
use crate::limits::STEP;
use crate::syntax::{Block, Body, Name};
use crate::value::{Entries, Value};

/// A block as it was written, or one of those that a `dynamic` block makes.
pub(super) struct Instance<'a> {
    pub name: &'a Name,
    pub labels: Vec<Name>,
    pub header: Span,
    pub body: &'a Body,
    pub scope: Scope<'a>,
}

impl<'a> Instance<'a> {
    pub fn of(block: &'a Block, scope: Scope<'a>) -> Instance<'a> {
        Instance {
            name: &block.name,
            labels: block.labels.clone(),
            header: block.header(),
            body: &block.body,
            scope,
        }
    }
}

/// The kind of block that this is, or makes.
pub(super) fn name_of(block: &Block) -> Result<&Name> {
    if block.name.text != "dynamic" {
        return Ok(&block.name);
    }
    check_labels(&block.name, block.labels.len(), true, block.header())?;
    Ok(block.labels.first().unwrap_or(&block.name))
}

/// Visits each block that this one stands for.
pub(super) fn expand(
    evaluator: &Evaluator,
    block: &Block,
    scope: Scope,
    visit: &mut dyn FnMut(&Instance) -> Result<()>,
) -> Result<()> {
    if block.name.text != "dynamic" {
        return visit(&Instance::of(block, scope));
    }
    let (name, header, body) = (name_of(block)?, block.header(), &block.body);
    only(body, &["for_each", "iterator", "labels"], &["content"], "`dynamic`")?;
    let (Some(for_each), [content]) = (body.attribute("for_each"), body.blocks.as_slice()) else {
        return Err(Fault::new("a `dynamic` block needs `for_each` and one `content` block").at(header));
    };
    check_labels(&content.name, content.labels.len(), false, content.header())?;
    let iterator = match body.attribute("iterator") {
        Some(iterator) => iterator.value.keyword().ok_or_else(|| {
            Fault::new("`iterator` must be a name").at(iterator.value.span).help("write it with no quotes")
        })?,
        None => &name.text,
    };

    let pairs = evaluator.eval(&for_each.value, scope)?.pairs().at(for_each.value.span)?;
    evaluator.charge(pairs.len() * STEP).at(header)?;
    for (key, value) in pairs {
        let value = Value::object(Entries::from([("key".into(), key), ("value".into(), value)]));
        let binding = Binding { name: iterator, value, outer: scope };
        let labels = match body.attribute("labels") {
            Some(labels) => evaluator.eval_as(&labels.value, Some(&binding), |list| {
                let label =
                    |item: &Value| Ok(Name { text: item.to_text()?.to_string(), span: labels.value.span });
                list.as_seq()?.items.iter().map(label).collect()
            })?,
            None => Vec::new(),
        };
        visit(&Instance { name, labels, header, body: &content.body, scope: Some(&binding) })?;
    }
    Ok(())
}
