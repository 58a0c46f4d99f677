//! JSON in which every part remembers where it was written.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::diagnostic::Span;
use crate::limits::STEP;

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub span: Span,
    pub content: Content,
}

#[derive(Clone, Debug)]
pub(crate) enum Content {
    /// The value of one expression.
    Leaf(Value),
    List(Vec<Node>),
    Object(BTreeMap<String, Node>),
}

impl Node {
    pub fn leaf(span: Span, value: impl Into<Value>) -> Node {
        Node { span, content: Content::Leaf(value.into()) }
    }

    pub fn list(span: Span, items: Vec<Node>) -> Node {
        Node { span, content: Content::List(items) }
    }

    pub fn object(span: Span) -> Node {
        Node { span, content: Content::Object(BTreeMap::new()) }
    }

    pub fn get(&self, key: &str) -> Option<&Node> {
        match &self.content {
            Content::Object(fields) => fields.get(key),
            Content::List(items) => items.get(key.parse::<usize>().ok()?),
            Content::Leaf(_) => None,
        }
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Node> {
        self.fields()?.get_mut(key)
    }

    fn fields(&mut self) -> Option<&mut BTreeMap<String, Node>> {
        match &mut self.content {
            Content::Object(fields) => Some(fields),
            _ => None,
        }
    }

    pub fn take(&mut self, key: &str) -> Option<Node> {
        self.fields()?.remove(key)
    }

    pub fn set(&mut self, key: &str, node: Node) {
        if let Some(fields) = self.fields() {
            fields.insert(key.to_owned(), node);
        }
    }

    /// Sets a field that is unset, placing it at this block.
    pub fn default(&mut self, key: &str, value: impl Into<Value>) {
        if self.get(key).is_none() {
            self.set(key, Node::leaf(self.span, value));
        }
    }

    pub fn push(&mut self, key: &str, node: Node) {
        match self.get_mut(key) {
            Some(Node { content: Content::List(items), .. }) => items.push(node),
            _ => self.set(key, Node::list(node.span, vec![node])),
        }
    }

    pub fn items_mut(&mut self, key: &str) -> &mut [Node] {
        match self.get_mut(key) {
            Some(Node { content: Content::List(items), .. }) => items,
            _ => &mut [],
        }
    }

    pub fn take_items(&mut self, key: &str) -> Vec<Node> {
        match self.take(key) {
            Some(Node { content: Content::List(items), .. }) => items,
            _ => Vec::new(),
        }
    }

    pub fn extend(&mut self, key: &str, items: impl IntoIterator<Item = Node>) {
        items.into_iter().for_each(|item| self.push(key, item));
    }

    pub fn value(&self) -> &Value {
        match &self.content {
            Content::Leaf(value) => value,
            _ => &Value::Null,
        }
    }

    /// A string field, which is empty if unset.
    pub fn text(&self, key: &str) -> &str {
        self.get(key).and_then(|field| field.value().as_str()).unwrap_or_default()
    }

    /// The work of copying it.
    pub fn weight(&self) -> usize {
        STEP + match &self.content {
            Content::Leaf(value) => value.to_string().len(),
            Content::List(items) => items.iter().map(Node::weight).sum(),
            Content::Object(fields) => fields.iter().map(|(key, field)| key.len() + field.weight()).sum(),
        }
    }

    pub fn to_json(&self) -> Value {
        match &self.content {
            Content::Leaf(value) => value.clone(),
            Content::List(items) => items.iter().map(Node::to_json).collect(),
            Content::Object(fields) => {
                fields.iter().map(|(key, field)| (key.as_str(), field.to_json())).collect()
            }
        }
    }

    /// The location of the part at a path, or else of its nearest ancestor.
    pub fn locate(&self, path: &[String]) -> Span {
        match path.split_first().and_then(|(step, rest)| Some((self.get(step)?, rest))) {
            Some((child, rest)) => child.locate(rest),
            None => self.span,
        }
    }
}
