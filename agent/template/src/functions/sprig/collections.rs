//! Sprig's lists and dictionaries.

use std::rc::Rc;

use super::Sprig;
use super::math::whole;
use crate::arguments::{Argument, Rest};
use crate::fault::{Fault, Result};
use crate::functions::builtin::slice;
use crate::functions::collections::merge;
use crate::go::fmt;
use crate::value::{Key, Map, TEXT_LIST, Text, Value, key, list, map, text, typed_list};

pub(super) fn add(sprig: &mut Sprig<'_>) {
    add_lists(sprig);
    add_dictionaries(sprig);
}

fn add_lists(sprig: &mut Sprig<'_>) {
    type Items = Vec<Value>;
    sprig.add("list tuple", |Rest(items): Rest<Value>| list(items));
    sprig.add("append push mustAppend mustPush", |items: Items, item: Value| {
        list(items.into_iter().chain([item]))
    });
    sprig.add("prepend mustPrepend", |items: Items, item: Value| list([item].into_iter().chain(items)));
    sprig.add("concat", |Rest(lists): Rest<Items>| list(lists.concat()));
    sprig.add("first mustFirst", |items: Items| items.first().cloned().unwrap_or_default());
    sprig.add("last mustLast", |items: Items| items.last().cloned().unwrap_or_default());
    sprig.add("rest mustRest", |items: Items| list(items.into_iter().skip(1)));
    sprig.add("initial mustInitial", |items: Items| list(items.into_iter().rev().skip(1).rev()));
    sprig.add("reverse mustReverse", |items: Items| list(items.into_iter().rev()));
    sprig.add("compact mustCompact", |items: Items| list(items.into_iter().filter(Value::is_true)));
    sprig.add("has mustHas", |item: Value, items: Items| items.contains(&item));
    sprig.add("without mustWithout", |items: Items, Rest(unwanted): Rest<Value>| {
        list(items.into_iter().filter(|it| !unwanted.contains(it)))
    });
    sprig.add("uniq mustUniq", |items: Items| {
        list(items.iter().enumerate().filter(|&(at, it)| !items[..at].contains(it)).map(|(_, it)| it.clone()))
    });
    sprig.add("slice mustSlice", |items: Value, Rest(bounds): Rest<Value>| {
        match Items::read(items.clone())?.is_empty() {
            true => Ok(Value::Nil),
            false => slice(&items, &bounds.iter().map(whole).collect::<Vec<_>>()),
        }
    });
    sprig.add("chunk mustChunk", |size: i64, items: Items| match usize::try_from(size) {
        Ok(size @ 1..) => {
            Ok(typed_list("[][]interface {}", items.chunks(size).map(|chunk| list(chunk.to_vec()))))
        }
        _ => Err(Fault::from("takes a size from 1")),
    });
}

fn add_dictionaries(sprig: &mut Sprig<'_>) {
    type Dictionary = Rc<Map>;
    sprig.add("dict", |Rest(words): Rest<Value>| {
        map(words.chunks(2).map(|pair| (key(fmt::plain(&pair[0])), pair.get(1).cloned().unwrap_or(text("")))))
    });
    sprig.add("get", |all: Dictionary, name: Text| all.get(&Key::Text(name)).unwrap_or(text("")));
    sprig.add("hasKey", |all: Dictionary, name: Text| all.get(&Key::Text(name)).is_some());
    sprig.add("set", |all: Dictionary, name: Text, value: Value| (all.set(Key::Text(name), value), all).1);
    sprig.add("unset", |all: Dictionary, name: Text| {
        all.entries.borrow_mut().remove(&Key::Text(name));
        all
    });
    sprig.add("keys", |Rest(all): Rest<Dictionary>| {
        typed_list(TEXT_LIST, all.iter().flat_map(|it| it.pairs()).map(|(name, _)| name.into()))
    });
    sprig.add("values", |all: Dictionary| list(all.pairs().into_iter().map(|(_, value)| value)));
    sprig.add("pluck", |name: Text, Rest(all): Rest<Dictionary>| {
        list(all.iter().filter_map(|it| it.get(&Key::Text(Rc::clone(&name)))))
    });
    for (name, keeps_named) in [("pick", true), ("omit", false)] {
        sprig.add(name, move |all: Dictionary, Rest(names): Rest<Text>| {
            map(all
                .pairs()
                .into_iter()
                .filter(|(name, _)| matches!(name, Key::Text(name) if names.contains(name)) == keeps_named))
        });
    }
    for (names, overrides) in [("merge mustMerge", false), ("mergeOverwrite mustMergeOverwrite", true)] {
        sprig.add(names, move |to: Dictionary, Rest(others): Rest<Dictionary>| {
            others.iter().fold(to, |to, from| merge(to, from, overrides))
        });
    }
    sprig.add("dig", |Rest(words): Rest<Value>| {
        let [path @ .., default, root] = &words[..] else {
            return Err("takes keys, a default and a map".into());
        };
        let mut found = root.clone();
        for step in path {
            match Dictionary::read(found)?.get(&Key::Text(Text::read(step.clone())?)) {
                Some(inner) => found = inner,
                None => return Ok(default.clone()),
            }
        }
        Result::Ok(found)
    });
}
